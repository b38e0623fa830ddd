"""Splits a Dockerfile into instructions, as far as the builder needs to find bases and reuse steps.

buildah still parses and validates the file.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from agentenv.errors import ImageError
from agentenv.utils.text import escape_controls

_MAX_DOCKERFILE_LENGTH = 1 << 20
_ESCAPE_DIRECTIVE_PATTERN = re.compile(
    r"(?:#[ \t]*(?:syntax|check)[ \t]*=.*\n)*#[ \t]*escape[ \t]*=[ \t]*`", re.IGNORECASE
)
_WORD_PATTERN = re.compile(r"""(?:[^\s"'\\]|\\.|"(?:[^"\\]|\\.)*+"|'[^']*+')++""")
_HEREDOC_PATTERN = re.compile(r"""\d*<<(-?)(["']?)([^<"'\s]+)\2""")
_FROM_PATTERN = re.compile(r"((?:--\S+\s+)*)(\S+)((?:\s+AS\s+(\S+))?)\s*", re.IGNORECASE)
_COPY_SOURCE_PATTERN = re.compile(r"(?:--\S+\s+)*?--from=([^\s\"']+)\s")
_VARIABLE_PATTERN = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_HEREDOC_KEYWORDS = ("RUN", "COPY", "ADD")


class Instruction(NamedTuple):
    keyword: str  # In upper case.
    arguments: str  # With continuation lines joined.
    source: str  # The original lines, including any here-documents.
    comments: str = ""  # The lines before it, which may be parser directives.
    line_number: int = 0
    has_heredoc: bool = False


def read_dockerfile(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_DOCKERFILE_LENGTH + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise ImageError(escape_controls(f"{path} cannot be read: {error}")) from None
    if len(text) > _MAX_DOCKERFILE_LENGTH:
        raise ImageError(
            f"{path}: a Dockerfile may have at most {_MAX_DOCKERFILE_LENGTH:,} characters"
        )
    return text


def _is_blank_or_comment(line: str) -> bool:
    return line.strip()[:1] in ("", "#")


def _find_heredoc_end(lines: list[str], position: int, heredoc: re.Match[str]) -> int:
    """Return the position after the line that ends `heredoc`, whose body starts at `position`."""
    strips_tabs, _, delimiter = heredoc.groups()
    for index in range(position, len(lines)):
        if (lines[index].lstrip("\t") if strips_tabs else lines[index]) == delimiter:
            return index + 1
    return position  # Without a terminator it is ordinary text, as in `$((1 <<2 ))`.


def parse_instructions(text: str) -> Iterator[Instruction]:
    escape = "`" if _ESCAPE_DIRECTIVE_PATTERN.match(text) else "\\"
    lines = text.split("\n")
    end = 0
    for start, line in enumerate(lines):
        if start < end or _is_blank_or_comment(line):
            continue
        comments = "".join(f"{comment}\n" for comment in lines[end:start])
        parts = []
        for index in range(start, len(lines)):
            end = index + 1
            if not _is_blank_or_comment(part := lines[index].rstrip()):
                parts.append(part.removesuffix(escape))
                if not part.endswith(escape):
                    break
        keyword, arguments, *_ = *"".join(parts).split(maxsplit=1), "", ""
        command_end = end
        if keyword.upper() in _HEREDOC_KEYWORDS:
            words = _WORD_PATTERN.findall(arguments)
            for heredoc in filter(None, map(_HEREDOC_PATTERN.fullmatch, words)):
                end = _find_heredoc_end(lines, end, heredoc)
        source = "\n".join(lines[start:end])
        yield Instruction(
            keyword.upper(), arguments, source, comments, start + 1, end > command_end
        )


def _expand_variables(text: str, values: dict[str, str]) -> str:
    """Replace each `$NAME` and `${NAME}` that is in `values`."""
    return _VARIABLE_PATTERN.sub(lambda match: values.get(match[1] or match[2], match[0]), text)


def replace_bases(
    instructions: Iterable[Instruction], get_replacement: Callable[[str], str]
) -> Iterator[Instruction]:
    """Replace the name in each FROM and `COPY --from` that refers to an image, not to a stage."""
    stage_names = {"scratch"}
    global_arguments: dict[str, str] = {}
    is_in_stage = False
    for instruction in instructions:
        is_in_stage |= instruction.keyword == "FROM"
        if instruction.keyword == "ARG" and not is_in_stage:
            for word in _WORD_PATTERN.findall(instruction.arguments):
                name, has_default, value = word.partition("=")
                if has_default:
                    global_arguments[name] = _expand_variables(value.strip("\"'"), global_arguments)
        if instruction.keyword == "FROM" and (
            match := _FROM_PATTERN.fullmatch(instruction.arguments)
        ):
            flags, base_name, stage_clause, stage_name = match.groups("")
            base_name = _expand_variables(base_name.strip("\"'"), global_arguments)
            if base_name.lower() not in stage_names and "$" not in base_name:
                arguments = f"{flags}{get_replacement(base_name)}{stage_clause}"
                instruction = instruction._replace(arguments=arguments, source=f"FROM {arguments}")
            stage_names.add(stage_name.lower())
        elif instruction.keyword == "COPY" and (
            match := _COPY_SOURCE_PATTERN.match(instruction.arguments)
        ):
            name = match[1]
            if not (name.lower() in stage_names or name.isdigit() or "$" in name):
                old_flag, new_flag = f"--from={name}", f"--from={get_replacement(name)}"
                instruction = instruction._replace(
                    arguments=instruction.arguments.replace(old_flag, new_flag, 1),
                    source=instruction.source.replace(old_flag, new_flag, 1),
                )
        yield instruction


def _assign_arguments(instruction: Instruction, values: Mapping[str, str], escape: str) -> str:
    """Return the text of an ARG instruction whose defaults are `values`."""
    words = []
    for word in _WORD_PATTERN.findall(instruction.arguments):
        if (value := values.get(name := word.partition("=")[0])) is None:
            words.append(word)
        elif "\n" in value or "\r" in value:
            raise ImageError(f"the build argument {name} cannot contain a line break")
        else:
            quoted = "".join(
                escape * (character in f'"${escape}') + character for character in value
            )
            words.append(f'{name}="{quoted}"')
    return f"ARG {' '.join(words)}"


def apply_build_options(text: str, arguments: Mapping[str, str], target: str | None) -> str:
    """Return the Dockerfile that is equivalent to `--build-arg` and `--target`.

    The cache of images and of steps depends only on a Dockerfile's text, so it then covers both.
    """
    escape = "`" if _ESCAPE_DIRECTIVE_PATTERN.match(text) else "\\"
    texts, is_in_target = [], False
    for instruction in parse_instructions(text):
        if instruction.keyword == "FROM":
            if is_in_target:
                break
            match = _FROM_PATTERN.fullmatch(instruction.arguments)
            is_in_target = bool(target and match and (match[4] or "").lower() == target.lower())
        is_argument = instruction.keyword == "ARG"
        source = _assign_arguments(instruction, arguments, escape) if is_argument else None
        texts.append(f"{instruction.comments}{source or instruction.source}\n")
    if target and not is_in_target:
        raise ImageError(f"the Dockerfile has no stage named {target!r:.80}")
    return "".join(texts)

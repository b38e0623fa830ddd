"""Compose's variable interpolation, and the `.env` file that supplies default variables."""

import re
from collections.abc import Mapping

_TOKEN_PATTERN = re.compile(r"\$\$|\$([A-Za-z_]\w*)|\$\{", re.ASCII)
_EXPRESSION_PATTERN = re.compile(r"([A-Za-z_]\w*)(?:(:?)([-+?])(.*))?", re.ASCII | re.DOTALL)
_ASSIGNMENT_PATTERN = re.compile(
    r"""[ \t]*(?:(?:export[ \t]+)?(?P<name>[\w.-]+)[ \t]*(?:[=:][ \t]*(?:
        "(?P<double>(?:\\.|[^"\\])*+)" | '(?P<single>(?:\\.|[^'\\])*+)' | (?!["'])(?P<plain>[^\n]*?)
    ))?)?(?:(?<![^\s"'])\#[^\n]*|[ \t]+\#[^\n]*|[ \t]*)(?:\n|\Z)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\", "$": "$$"}
_MAX_NESTING_DEPTH = 32
_MAX_RESULT_LENGTH = 1 << 20


def _find_closing_brace(text: str, start: int) -> int:
    depth = 1
    for index in range(start, len(text)):
        depth += (text[index] == "{") - (text[index] == "}")
        if depth == 0:
            return index
        if depth > _MAX_NESTING_DEPTH:
            raise ValueError(f"variables may be nested at most {_MAX_NESTING_DEPTH} deep")
    raise ValueError("`${` has no closing brace. Write `$$` for a literal `$`")


class Interpolator:
    """Expands variables. Each method raises ValueError for invalid text.

    Attributes:
        unset_names: The variables that had no value and no default, and so became empty.
    """

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.variables = dict(variables)
        self.unset_names: set[str] = set()

    def expand(self, text: str) -> str:
        parts, position, length = [], 0, 0
        while match := _TOKEN_PATTERN.search(text, position):
            parts.append(text[position : match.start()])
            position = match.end()
            if match[0] == "${":
                end = _find_closing_brace(text, position)
                parts.append(self._evaluate(text[position:end]))
                position = end + 1
            else:
                parts.append(self._evaluate(match[1]) if match[1] else "$")
            if (length := length + len(parts[-1])) > _MAX_RESULT_LENGTH:
                raise ValueError(f"variables may expand to at most {_MAX_RESULT_LENGTH:,} bytes")
        return "".join(parts) + text[position:]

    def _evaluate(self, expression: str) -> str:
        if not (match := _EXPRESSION_PATTERN.fullmatch(expression)):
            raise ValueError(
                f"`${{{expression:.80}}}` is not a valid variable. Write `$$` for a literal `$`"
            )
        name, colon, operator, operand = match.groups()
        value = self.variables.get(name)
        is_set = bool(value) if colon else value is not None
        if operator == "+":
            return self.expand(operand) if is_set else ""
        if is_set:
            return value or ""
        if operator == "-":
            return self.expand(operand)
        if operator == "?":
            raise ValueError(f"the variable {name} is required: {self.expand(operand) or 'set it'}")
        self.unset_names.add(name)
        return ""

    def add_defaults(self, env_file_text: str) -> None:
        """Add the variables of a `.env` file, except those that were given."""
        given_names, position = set(self.variables), 0
        while position < len(env_file_text):
            if not (match := _ASSIGNMENT_PATTERN.match(env_file_text, position)):
                line_number = env_file_text.count("\n", 0, position) + 1
                raise ValueError(f"line {line_number}: expected NAME=value")
            position = match.end()
            if (value := self._decode_value(match)) is not None and match[
                "name"
            ] not in given_names:
                self.variables[match["name"]] = value

    def _decode_value(self, assignment: re.Match[str]) -> str | None:
        if assignment["single"] is not None:
            return assignment["single"].replace("\\'", "'")
        if assignment["double"] is not None:
            return self.expand(
                re.sub(
                    r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), assignment["double"]
                )
            )
        return assignment["plain"] and self.expand(assignment["plain"])

"""Builds the shell code that takes a new bash to a dumped state."""

import re
import time
from collections.abc import Iterable, Iterator

from agentenv_guest.tasks.bash_state.model import Dump, ShellState

# Text up to an unquoted delimiter. Before 5.1, bash prints newlines in values literally.
_QUOTED = rb"""\$'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|'[^']*+'|\\."""
_STATEMENT = re.compile(rb"((?:%b|[^\n])++)\n" % _QUOTED, re.DOTALL)
_ARRAY_ELEMENT = re.compile(rb"(?:%b|[^ ])++" % _QUOTED, re.DOTALL)
_DECLARATION = re.compile(rb"declare -(\S+) (\w+)(=.*)?", re.DOTALL)
_SESSION_FUNCTION = re.compile(
    rb"^_done \(\) \n\{ \n.*?^\}\n(?:declare -f\w+ _done\n)?", re.MULTILINE | re.DOTALL
)
_FUNCTION_ATTRIBUTES = re.compile(rb"^declare -f\w+ (\S+)$", re.MULTILINE)
# Bash computes their values, unless they have been unset.
_SPECIAL_VARIABLE = re.compile(
    rb"BASH(OPTS|PID|_(ALIASES|ARG[CV]|ARGV0|CMDS|COMMAND|LINENO|MONOSECONDS|SOURCE|SUBSHELL"
    rb"|VERSINFO))|DIRSTACK|EPOCH(REALTIME|SECONDS)|E?UID|FUNCNAME|GROUPS|HISTCMD|LINENO"
    rb"|PIPESTATUS|PPID|S?RANDOM|SECONDS|SHELLOPTS|_"
)
_MAX_RESTORED_HITS = 10_000

Variables = dict[bytes, tuple[bytes, bytes]]  # The flags, and "=value" or nothing, by name.


def quote_word(word: bytes) -> bytes:
    return b"'" + word.replace(b"'", rb"'\''") + b"'"


def _format_builtin(command: bytes, words: Iterable[bytes]) -> bytes:
    return b" ".join((rb"\builtin", command, *map(quote_word, words)))


def _parse_variables(dump: Dump) -> Variables:
    matches = map(_DECLARATION.fullmatch, _STATEMENT.findall(dump.variables))
    return {match[2]: (match[1].strip(b"-"), match[3] or b"") for match in matches if match}


def _declare_variable(name: bytes, flags: bytes, value: bytes) -> Iterator[bytes]:
    if b"n" in flags:
        yield rb"\builtin declare -%b %b%b" % (flags, name, value)
        return
    kind = b"A" if b"A" in flags else b"a" if b"a" in flags else b"-"
    yield rb"\builtin declare -%b %b" % (kind, name)
    if value and kind == b"A":  # Keys with the same hash are listed in reverse insertion order.
        value = b"=(%b)" % b" ".join(reversed(_ARRAY_ELEMENT.findall(value[2:-1])))
    if value:
        yield name + value
    if attributes := flags.replace(kind, b""):  # Some would convert the value that is assigned.
        yield rb"\builtin declare -%b %b" % (attributes, name)


def _restore_variables(
    variables: Variables, initial_variables: Variables, dynamic_names: set[bytes]
) -> Iterator[bytes]:
    for name, declaration in initial_variables.items():
        if name not in dynamic_names and variables.get(name) != declaration:
            yield rb"\builtin unset -v " + name
    for name, (flags, value) in variables.items():
        if name in dynamic_names:
            for flag in {*flags} & {*b"rx"} - {*initial_variables.get(name, (b"",))[0]}:
                yield rb"\builtin declare -%c %b" % (flag, name)
        elif initial_variables.get(name) != (flags, value):
            yield from _declare_variable(name, flags, value)


def _restore_hash_table(hash_table: bytes) -> Iterator[bytes]:
    *fields, listing = hash_table.split(b"\0")
    names, paths = fields[: len(fields) // 2], fields[len(fields) // 2 :]
    rows = [row.strip().partition(b"\t") for row in listing.splitlines()[1:]]
    hits_by_path = {path: int(hits) for hits, _, path in rows if hits.isdigit()}
    order = {path: index for index, path in enumerate(hits_by_path)}
    entries = sorted(zip(names, paths, strict=True), key=lambda entry: -order.get(entry[1], 0))
    for name, path in entries:
        yield _format_builtin(b"hash -p", (path, b"--", name))
        if hit_count := min(hits_by_path.get(path, 0), _MAX_RESTORED_HITS):
            # Each lookup counts as a hit, even if it fails because the path is relative.
            yield _format_builtin(b"hash -t --", [name] * hit_count) + b" &>/dev/null||:"


def _restore_options(command: bytes, options: bytes, current_options: bytes) -> Iterator[bytes]:
    enabled, current = set(options.split(b":")), set(current_options.split(b":"))
    for flag, names in ((b" -u", current - enabled), (b" -s", enabled - current)):
        if names - {b""}:
            yield _format_builtin(command + flag, sorted(names - {b""}))


def build_restore_code(state: ShellState, dump: Dump, initial_dump: Dump) -> tuple[bytes, bytes]:
    """Return the code for a bash that has `initial_dump` and the right working directory.

    Returns:
        A script, which returns a nonzero status at its first error, and a list of commands that
        must follow it at the top level, because they would affect the rest of the script.
    """
    variables, initial_variables = _parse_variables(dump), _parse_variables(initial_dump)
    dynamic_names = set(filter(_SPECIAL_VARIABLE.fullmatch, variables))
    dynamic_names -= {
        name for name in (b"RANDOM", b"SECONDS") if b"i" not in variables.get(name, (b"",))[0]
    }
    dynamic_names |= {b"_", b"PIPESTATUS"}
    final_statements: list[bytes] = []
    if prompt_command := variables.pop(b"PROMPT_COMMAND", None):
        final_statements += _declare_variable(b"PROMPT_COMMAND", *prompt_command)
    statements = [rb"\builtin shopt -s extglob", rb"\builtin trap - RTMAX"]
    statements += (
        _format_builtin(b"pushd -n --", [path]) + b" >/dev/null"
        for path in dump.directory_stack[:0:-1]
    )
    initial_functions = set(_FUNCTION_ATTRIBUTES.findall(initial_dump.functions)) - {b"_done"}
    statements.append(_format_builtin(b"unset -f", initial_functions))
    functions = _SESSION_FUNCTION.sub(b"", dump.functions, 1)
    if b"\ndeclare () " in dump.functions:
        functions = _FUNCTION_ATTRIBUTES.sub(rb"\\builtin \g<0>", functions)
    statements.append(_format_builtin(b"eval", [functions]))
    statements.append(rb"\builtin shopt -u extglob")
    if dump.shell_name != initial_dump.shell_name:
        statements.append(b"BASH_ARGV0=" + quote_word(dump.shell_name))
    if b"SECONDS" in dynamic_names:
        statements.append(b"SECONDS=%d" % (int(time.time()) - state.seconds_origin))
    if state.random_statement:
        statements.append(state.random_statement)
    # `cd` has changed these two.
    initial_variables |= dict.fromkeys((b"PWD", b"OLDPWD"), (b"?", b""))
    statements += _restore_variables(variables, initial_variables, dynamic_names)
    statements += _restore_hash_table(state.hash_table)
    # `declare -p` shows the values that these had when they were last read.
    statements.append(rb'''\builtin : "${DIRSTACK[@]}" "${BASH_CMDS[@]}"''')
    statements.append(_format_builtin(b"set --", dump.arguments))
    for setting in _STATEMENT.findall(dump.settings):
        is_trap = setting.startswith(b"trap ")
        (final_statements if is_trap else statements).append(rb"\builtin " + setting)
    # With allexport, errexit or xtrace, the statements above would have other effects.
    final_statements += _restore_options(b"shopt -o", dump.set_options, initial_dump.set_options)
    final_statements += _restore_options(b"shopt", dump.shopt_options, initial_dump.shopt_options)
    final_statements.sort(key=lambda statement: statement.endswith(b" DEBUG"))
    script = b"".join(statement + b"||\\builtin return\n" for statement in statements)
    return script, b"&&".join(final_statements or [rb"\builtin :"])

"""Proves from the text of a command that it leaves most of the shell's state unchanged."""

import enum
import re

from agentenv_guest.tasks.bash_state.model import Dump

_MAX_ANALYZED_LENGTH = 4096
_STATELESS_BUILTINS = frozenset({":", "echo", "false", "true"})
_STATEFUL_WORDS = frozenset(
    """. alias bg bind break builtin caller case cd command compgen complete compopt continue coproc
    declare dirs disown do done elif else enable esac eval exec exit export fc fg fi for function
    getopts hash help history if in jobs kill let local logout mapfile popd printf pushd read
    readarray readonly return select set shift shopt source suspend test then time times trap type
    typeset ulimit umask unalias unset until wait while""".split()  # noqa: SIM905
)
# Strings in which nothing is expanded, and duplications of the standard streams.
_INERT_TEXT = re.compile(r"""'[^']*'|"[^"$`\\]*"|>&[12](?![^\s;|&])""")
_SEPARATOR = re.compile(r"&&|[;|\n]")
# A literal command name, and arguments without expansions, jobs, comments or here-documents.
_SIMPLE_COMMAND = re.compile(
    r"""[ \t]*(?:([\w./:+-]+)(?:[ \t](?:[^$`\\(){}&#!'"<]|<(?!<))*)?)?""", re.ASCII
)


class Effect(enum.IntEnum):
    """The most that a command can change, besides the exit code."""

    NONE = 0
    VOLATILE = 1  # It starts processes, which changes the last pid and the hash table.
    ANY = 2


def has_hooks(dump: Dump) -> bool:
    """Return whether a command can make the shell run code other than the command's own."""
    traps = dump.settings.count(b"\ntrap -- ") - dump.settings.count(b"' EXIT\n")
    return (
        traps > 1  # One is the session's, for interrupts.
        or b" PROMPT_COMMAND=" in dump.variables
        or b"xtrace" in dump.set_options
        or b"autocd" in dump.shopt_options
    )


def classify_command(command: str, dump: Dump) -> Effect:
    """Return the effect of `command` on a shell that has the state `dump` and no hooks."""
    if len(command) > _MAX_ANALYZED_LENGTH:
        return Effect.ANY
    effect = Effect.VOLATILE if "|" in command else Effect.NONE
    for text in _SEPARATOR.split(_INERT_TEXT.sub("=", command)):
        if (match := _SIMPLE_COMMAND.fullmatch(text)) is None or match[1] in _STATEFUL_WORDS:
            return Effect.ANY
        if name := match[1]:
            encoded_name = name.encode()
            if encoded_name + b" () " in dump.functions or b" %b=" % encoded_name in dump.settings:
                return Effect.ANY
            if name not in _STATELESS_BUILTINS:
                effect = Effect.VOLATILE
    return effect

"""Converts keystrokes to DevTools key events for a US keyboard layout."""

import re
import string
from typing import Any, NamedTuple

from agentenv_guest.tasks.browser.devtools import BrowserCommandError, Message


class _KeyDefinition(NamedTuple):
    code: str  # The physical key, which a page sees as `event.code`.
    virtual_key_code: int  # The protocol takes Windows codes on every operating system.
    shifted_key: str  # The key's value while Shift is held.


_NAMED_KEYS = {
    "Backspace": 8, "Tab": 9, "Enter": 13, "Escape": 27, "Space": 32, "PageUp": 33, "PageDown": 34,
    "End": 35, "Home": 36, "ArrowLeft": 37, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40,
    "Delete": 46,
}  # fmt: skip
_PUNCTUATION_KEYS = {
    ";:": ("Semicolon", 186), "=+": ("Equal", 187), ",<": ("Comma", 188), "-_": ("Minus", 189),
    ".>": ("Period", 190), "/?": ("Slash", 191), "`~": ("Backquote", 192),
    "[{": ("BracketLeft", 219), "\\|": ("Backslash", 220), "]}": ("BracketRight", 221),
    "'\"": ("Quote", 222),
}  # fmt: skip
# The code and virtual key code of each key, by its unshifted and shifted characters.
_CHARACTER_KEYS = (
    _PUNCTUATION_KEYS
    | {f"{digit}{sign}": (f"Digit{digit}", 48 + digit) for digit, sign in enumerate(")!@#$%^&*(")}
    | {letter.lower() + letter: (f"Key{letter}", ord(letter)) for letter in string.ascii_uppercase}
)
_KEY_DEFINITIONS = {
    name: _KeyDefinition(name, virtual_key_code, name)
    for name, virtual_key_code in _NAMED_KEYS.items()
} | {
    character: _KeyDefinition(code, virtual_key_code, characters[1])
    for characters, (code, virtual_key_code) in _CHARACTER_KEYS.items()
    for character in characters
}
_CANONICAL_NAMES = {name.lower(): name for name in _NAMED_KEYS} | {"\n": "Enter", " ": "Space"}
_NAMED_KEY_TEXT = dict.fromkeys(_NAMED_KEYS, "") | {"Enter": "\r", "Space": " "}
_SHIFT_BIT = 8
_MODIFIER_BITS = {"alt": 1, "control": 2, "ctrl": 2, "meta": 4, "shift": _SHIFT_BIT}


def create_key_events(name: str, modifiers: int = 0) -> list[Message]:
    """Return the key-down and key-up events for a character or a named key."""
    name = _CANONICAL_NAMES.get(name.lower(), name)
    key = _KEY_DEFINITIONS.get(name, _KeyDefinition("", 0, name))
    name = key.shifted_key if modifiers & _SHIFT_BIT else name
    event: dict[str, Any] = {
        "key": " " if name == "Space" else name,
        "code": key.code,
        "windowsVirtualKeyCode": key.virtual_key_code,
        "modifiers": modifiers,
    }
    text = "" if modifiers & ~_SHIFT_BIT else _NAMED_KEY_TEXT.get(name, name)
    key_down = {"type": "keyDown", "text": text} if text else {"type": "rawKeyDown"}
    return [event | key_down, event | {"type": "keyUp"}]


def parse_combination(combination: str) -> list[Message]:
    """Return the events for a combination such as `Control+a`, or raise BrowserCommandError."""
    *modifiers, name = re.split(r"\+(?=.)", combination)
    is_key = (len(name) == 1 and name.isprintable()) or name.lower() in _CANONICAL_NAMES
    if not (is_key and all(modifier.lower() in _MODIFIER_BITS for modifier in modifiers)):
        raise BrowserCommandError(
            f"a key is a character or one of {', '.join(_NAMED_KEYS)}, as in Control+a"
        )
    modifier_mask = sum({_MODIFIER_BITS[modifier.lower()] for modifier in modifiers})
    return create_key_events(name, modifier_mask)

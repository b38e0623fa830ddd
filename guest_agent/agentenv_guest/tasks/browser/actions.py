"""Parses the text of a browser action, and performs it with DevTools commands."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urljoin, urlsplit

from agentenv_guest.tasks.base import MAX_ACTION_LENGTH
from agentenv_guest.tasks.browser import keyboard
from agentenv_guest.tasks.browser.devtools import BrowserCommandError
from agentenv_guest.tasks.browser.tabs import TabManager

_USAGE = (
    "click REF, click X Y, type REF TEXT, select REF TEXT, press KEY, scroll DY, goto URL, back "
    "and noop"
)
_MAX_KEYSTROKES = 200  # Longer text is inserted at once, like a paste.


class BrowserActions:
    def __init__(self, tabs: TabManager) -> None:
        self._tabs = tabs
        self._mouse_position = (tabs.viewport_size[0] / 2, tabs.viewport_size[1] / 2)
        self.base_url = ""  # For resolving relative URLs.

    def perform_action(self, action: str, disabled_actions: tuple[str, ...]) -> None:
        """Perform `action`, or raise BrowserCommandError with the reason to show the agent."""
        if len(action) > MAX_ACTION_LENGTH:
            raise BrowserCommandError(f"an action may have {MAX_ACTION_LENGTH:,} characters")
        for name, pattern, handler in _ACTION_TABLE:
            if match := pattern.fullmatch(action.lstrip()):
                if name in disabled_actions:
                    raise BrowserCommandError(f"this task has no {name}")
                handler(self, *match.groups(""))
                return
        raise BrowserCommandError(f"{action[:80]!r} is none of: {_USAGE}")

    def _dispatch_events(self, method: str, events: list[dict[str, Any]]) -> None:
        """Send the input events, and wait only for the reply to the last one."""
        for event in events[:-1]:
            self._tabs.post_command(method, **event)
        self._tabs.call(method, **events[-1])

    def click_point(self, x: str | float, y: str | float) -> None:
        x, y = float(x), float(y)
        width, height = self._tabs.viewport_size
        if not (0 <= x < width and 0 <= y < height):
            raise BrowserCommandError(f"{x:g} {y:g} is outside the {width} by {height} viewport")
        self._mouse_position = (x, y)
        button = {"x": x, "y": y, "button": "left", "clickCount": 1}
        events = [
            {"type": "mouseMoved", "x": x, "y": y},
            {"type": "mousePressed", "buttons": 1, **button},
            {"type": "mouseReleased", **button},
        ]
        self._dispatch_events("Input.dispatchMouseEvent", events)

    def click_element(self, ref: str) -> None:
        match self._tabs.call_page_function("getClickPoint", int(ref)):
            case [int() | float() as x, int() | float() as y]:
                self.click_point(x, y)

    def type_text(self, ref: str, text: str) -> None:
        if self._tabs.call_page_function("prepareTyping", int(ref), text):
            return  # The element is a date input, and its value has been set directly.
        if len(text) > _MAX_KEYSTROKES or not text.replace("\n", "").isprintable():
            self._tabs.call("Input.insertText", text=text.encode(errors="replace").decode())
        else:
            keys = text or ["Delete"]
            events = [event for key in keys for event in keyboard.create_key_events(key)]
            self._dispatch_events("Input.dispatchKeyEvent", events)

    def select_option(self, ref: str, text: str) -> None:
        self._tabs.call_page_function("selectOption", int(ref), text)

    def press_keys(self, combination: str) -> None:
        self._dispatch_events("Input.dispatchKeyEvent", keyboard.parse_combination(combination))

    def scroll_by(self, distance: str) -> None:
        self._tabs.call_page_function("scrollAtPoint", *self._mouse_position, float(distance))

    def navigate_to(self, address: str) -> None:
        try:
            url = urljoin(self.base_url, address.rstrip())
            is_http = urlsplit(url).scheme in ("http", "https")
        except ValueError:
            is_http = False
        if not is_http:
            raise BrowserCommandError("goto takes an http or https address")
        self._tabs.call("Page.navigate", url=url)

    def navigate_back(self) -> None:
        tabs = self._tabs
        history = tabs.call("Page.getNavigationHistory")
        earlier_entries = history["entries"][: history["currentIndex"]]
        if earlier_entries and earlier_entries[-1]["url"] != "about:blank":
            tabs.expect_navigation()
            tabs.call("Page.navigateToHistoryEntry", entryId=earlier_entries[-1]["id"])
        elif len(tabs.open_tabs) > 1:
            tabs.close_active_tab()
            tabs.add_note("the tab has closed")
        else:
            raise BrowserCommandError("there is no earlier page")

    def do_nothing(self) -> None:
        """Handle `noop`, which only takes a new observation."""


_NUMBER = r"(-?\d{1,6}(?:\.\d{1,20})?)"
_REF = r"\[?(\d{1,9})\]?"
_FLAGS = re.DOTALL | re.ASCII
# Each action's name, its syntax, and the method that receives the pattern's groups.
_ACTION_TABLE: list[tuple[str, re.Pattern[str], Callable[..., None]]] = [
    ("click", re.compile(rf"click +{_NUMBER} +{_NUMBER}\s*", _FLAGS), BrowserActions.click_point),
    ("click", re.compile(rf"click +{_REF}\s*", _FLAGS), BrowserActions.click_element),
    ("type", re.compile(rf"type +{_REF}(?: (.*))?", _FLAGS), BrowserActions.type_text),
    ("select", re.compile(rf"select +{_REF} (.*)", _FLAGS), BrowserActions.select_option),
    ("press", re.compile(r"press +(\S+)\s*", _FLAGS), BrowserActions.press_keys),
    ("scroll", re.compile(rf"scroll +{_NUMBER}\s*", _FLAGS), BrowserActions.scroll_by),
    ("goto", re.compile(r"goto +(\S.*)", _FLAGS), BrowserActions.navigate_to),
    ("back", re.compile(r"back\s*", _FLAGS), BrowserActions.navigate_back),
    ("noop", re.compile(r"noop\s*", _FLAGS), BrowserActions.do_nothing),
]

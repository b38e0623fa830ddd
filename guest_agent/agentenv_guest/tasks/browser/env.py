"""WebBrowser-v0: text actions drive a page in Chromium."""

import base64
import contextlib
import io
import json
import os
import time
from collections.abc import Callable
from typing import Any

from PIL import Image, PngImagePlugin

from agentenv_guest.runtime import cancellation
from agentenv_guest.tasks.base import (
    MAX_TEXT_LENGTH,
    BrokenTaskError,
    EpisodeResult,
    Observation,
    TaskEnv,
    require_text,
)
from agentenv_guest.tasks.browser import chromium
from agentenv_guest.tasks.browser.actions import BrowserActions
from agentenv_guest.tasks.browser.devtools import (
    BrowserCommandError,
    BrowserExitedError,
    DevToolsTimeout,
    PageClosedError,
)
from agentenv_guest.tasks.browser.tabs import TabManager
from agentenv_guest.tasks.container.capture import read_log_tail
from agentenv_guest.tasks.container.runtime import ContainerRuntime
from agentenv_guest.tasks.container.usage import SIGKILL_EXIT_CODE
from agentenv_guest.tasks.fields import ImageField, ObservationField, TextField
from agentenv_guest.tasks.spec import TaskEnvSpec

_MAX_READ_ATTEMPTS = 4  # Per observation, for a page that keeps navigating.
_MAX_START_ATTEMPTS = 3
_BROWSER_ERRORS = (DevToolsTimeout, PageClosedError, BrowserCommandError)
# The JavaScript expression for each key of `config.success`.
_CONDITION_TEMPLATES = {
    "url": "new RegExp({}).test(location.href)",
    "text": "document.body.innerText.includes({})",
    "selector": "document.querySelector({})",
    "script": "(0, eval)({})",
}


def _format_condition(key: str, value: str) -> str:
    return _CONDITION_TEMPLATES[key].format(json.dumps(value))


class WebBrowserEnv(TaskEnv):
    disabled_actions: tuple[str, ...] = ()
    ignored_element_ids: tuple[str, ...] = ()  # Omitted from the observation's text.
    tabs: TabManager

    def __init__(self, env_spec: TaskEnvSpec, runtime: ContainerRuntime) -> None:
        text, settings = TextField(MAX_TEXT_LENGTH), env_spec.settings
        fields: dict[str, ObservationField] = {"goal": text}
        self._screenshot_field: ImageField | None = None
        if settings["screenshot"]:
            fields["screenshot"] = self._screenshot_field = ImageField(*settings["screenshot_size"])
        super().__init__(env_spec, runtime, fields | {"text": text, "url": text})
        self.goal = ""
        self._grading_script = self.build_grading_script()
        self._launch_browser()  # Before the first reset, so that admission measures its memory.

    def build_grading_script(self) -> str:
        """Return the JavaScript expression whose value `parse_grading_result` receives."""
        conditions = [_format_condition(key, value) for key, value in self.settings["success"]]
        return f"!!({' && '.join(conditions) or 'false'})"

    def parse_grading_result(self, value: Any) -> EpisodeResult | None:
        """Return the episode's result, or None if the episode continues."""
        return EpisodeResult(1.0) if value is True else None

    def get_launch_options(self) -> tuple[list[str], str]:
        """Return extra Chromium flags, and a script to run in every page."""
        return [], ""

    def _set_timeout(self, timeout: float) -> None:
        self.tabs.devtools.deadline = time.monotonic() + timeout

    @cancellation.open_scope(is_cancellable=False)  # It would leave `tabs` without a browser.
    def _launch_browser(self) -> None:
        container = self.replace_container()
        self._log_fd = container.create_log_file()
        try:
            if self.settings["site"]:
                chromium.serve_site(container, self.settings["site"])
            self.tabs = chromium.launch_browser(
                container, self.settings, self._log_fd, *self.get_launch_options()
            )
            self.tabs.settle_timeout = max(self.tabs.settle_timeout, self.settings["timeout"] / 10)
            self._set_timeout(self.settings["start_timeout"])
            self.tabs.enable_auto_attach()
            self.tabs.replace_context()
        except (OSError, *_BROWSER_ERRORS) as error:
            message = f"Chromium did not start: {error!r}\n{read_log_tail(self._log_fd)}"
            raise BrokenTaskError(self.task, message) from None
        self.actions = BrowserActions(self.tabs)

    def clear_browser_state(self) -> None:
        """Remove what the previous episode left. A browser error causes a relaunch."""
        self.tabs.replace_context()

    def open_start_page(self) -> None:
        """Load the episode's first page, and set `goal`."""
        self.goal = self.settings["goal"]
        if self.settings["start_url"]:
            self.load_page(self.settings["start_url"])
            self._check_success_conditions()

    def _check_success_conditions(self) -> None:
        """Raise ValueError for a condition with a syntax error, which could never be met."""
        for key, value in self.settings["success"]:
            script = (
                f"try {{ {_format_condition(key, value)}; '' }}"
                " catch (e) { e.name == 'SyntaxError' ? `${e}` : '' }"
            )
            if syntax_error := self.tabs.evaluate(script):
                raise ValueError(f"success.{key} is malformed: {syntax_error}")

    def load_page(self, url: str) -> None:
        self.actions.base_url = chromium.SITE_URL
        self.actions.navigate_to(url)
        self.tabs.wait_until_settled()

    def start_episode(self) -> Observation:
        try:
            self.container.network.clear_traffic()
            self._set_timeout(self.settings["timeout"])
            with cancellation.open_scope(is_cancellable=False):  # It would leak a context.
                self.clear_browser_state()
            self.tabs.clear_clipboard()
            self.actions = BrowserActions(self.tabs)
        except _BROWSER_ERRORS:
            self._launch_browser()
        # On a loaded host, the first tab of a new Chromium occasionally crashes.
        for _ in range(_MAX_START_ATTEMPTS):
            self.tabs.notes.clear()
            observation, _ = self._run_and_observe(self.open_start_page, self.settings["timeout"])
            if not self._has_crashed:
                return observation
        raise BrokenTaskError(
            self.task,
            f"its start page crashed {_MAX_START_ATTEMPTS} times: {observation['text'][:200]}",
        )

    def apply_action(self, action: Any) -> tuple[Observation, EpisodeResult | None]:
        text = require_text(action)
        observation, grading_value = self._run_and_observe(
            lambda: self.actions.perform_action(text, self.disabled_actions),
            min(self.settings["timeout"], self.clock.get_remaining_seconds()),
        )
        return observation, self.parse_grading_result(grading_value)

    def _run_and_observe(
        self, operation: Callable[[], None], timeout: float
    ) -> tuple[Observation, Any]:
        """Run `operation` and return the result of `_observe_page`, even if the page fails."""
        self._set_timeout(timeout)
        self.tabs.reset_activity()
        self._has_crashed = False
        try:
            try:
                operation()
            except BrowserCommandError as error:
                self.tabs.add_note(f"error: {error}")
            return self._observe_page()
        except (DevToolsTimeout, PageClosedError) as error:
            self._has_crashed = isinstance(error, PageClosedError)
            failure = "has crashed" if self._has_crashed else "did not answer in time"
            limit_notes = self.container.describe_reached_limits(SIGKILL_EXIT_CODE, "")
            notes = [*self.tabs.notes, f"the page {failure}", *limit_notes]
            if not limit_notes and self._has_browser_exited():
                # The agent did not cause this, so exit and let the host recover the episode.
                print(f"Chromium has exited.\n{read_log_tail(self._log_fd)}", flush=True)
                os._exit(1)
        return self._recover_page(notes)

    def stop_programs(self) -> None:
        self.tabs.reset_activity()
        self._recover_page([])

    def _recover_page(self, notes: list[str]) -> tuple[Observation, Any]:
        """Escalate until `_observe_page` works: stop the page, replace the tab, relaunch."""
        for recover in (self._interrupt_page, self._replace_tab, self._launch_browser):
            try:
                self._set_timeout(self.tabs.settle_timeout)
                recover()
                self.tabs.notes = list(notes)
                return self._observe_page()
            except _BROWSER_ERRORS as error:
                last_error = error
        message = f"a relaunched Chromium did not load about:blank\n{read_log_tail(self._log_fd)}"
        raise RuntimeError(message) from last_error

    def _has_browser_exited(self) -> bool:
        self._set_timeout(self.tabs.settle_timeout)
        try:
            self.tabs.devtools.call(None, "Browser.getVersion")
        except _BROWSER_ERRORS as error:
            return isinstance(error, BrowserExitedError)
        return False

    def _interrupt_page(self) -> None:
        self.tabs.post_command("Page.stopLoading")
        self.tabs.call("Runtime.terminateExecution")
        self.tabs.active_tab.is_loading = False

    def _replace_tab(self) -> None:
        if self.tabs.open_tabs:
            self.tabs.close_active_tab()
        if not self.tabs.open_tabs:
            self.tabs.open_blank_tab()

    def _observe_page(self) -> tuple[Observation, Any]:
        """Return the observation, and the value of the grading script."""
        tabs = self.tabs
        script = (
            f"[location.href, __agentenv.describePage({json.dumps(self.ignored_element_ids)}),"
            f" (() => {{ try {{ return {self._grading_script} }} catch {{}} }})()]"
        )
        url, text, grading_value = self.actions.base_url, "", None
        tabs.wait_until_settled()
        for _ in range(_MAX_READ_ATTEMPTS):
            if tabs.devtools.deadline < time.monotonic() + tabs.settle_timeout:
                self._set_timeout(tabs.settle_timeout)
            with contextlib.suppress(BrowserCommandError):  # The page may have just navigated.
                match tabs.evaluate(script):
                    case [str(url), str(text), grading_value]:
                        pass
            if not tabs.wait_until_settled():
                break
        if url.startswith("chrome-error:"):
            history = tabs.call("Page.getNavigationHistory")
            url = history["entries"][history["currentIndex"]]["url"]
        self.actions.base_url = url
        observation: Observation = {"goal": self.goal, "url": url}
        if self._screenshot_field:
            observation["screenshot"] = self._take_screenshot(self._screenshot_field)
        observation["text"] = "".join(f"[{note}]\n" for note in tabs.notes) + text
        tabs.notes.clear()
        os.ftruncate(self._log_fd, 0)
        return observation, grading_value

    def _take_screenshot(self, size: ImageField) -> bytes:
        try:
            reply = self.tabs.call("Page.captureScreenshot", format="png", optimizeForSpeed=True)
        except BrowserCommandError as error:
            self.tabs.add_note(f"there is no screenshot: {error}")
            return size.create_blank_value()
        png_file = io.BytesIO(base64.b64decode(reply["data"]))
        image: Image.Image = PngImagePlugin.PngImageFile(png_file)
        if image.size != size:
            image = image.crop((0, 0, *size))
        return (image if image.mode == "RGB" else image.convert("RGB")).tobytes()

"""Tracks a browser's tabs, their navigations and requests, and events to report to the agent."""

import contextlib
import json
import time
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from agentenv_guest.network.proxy_forwarder import REFUSAL_REASON_PREFIX
from agentenv_guest.tasks.browser.devtools import (
    BrowserCommandError,
    DevToolsClient,
    Message,
    PageClosedError,
)

_PAGE_SCRIPT = resources.files(__package__).joinpath("page.js").read_text()
_MAX_TABS = 8
_MAX_NOTES = 10
_MAX_NOTE_LENGTH = 500


def describe_http_error(status: int, reason: str) -> str:
    """Return the reason phrase of the proxy's refusal, and only the status of any other error.

    DevTools reports nothing else that identifies the proxy, and a marker header would change the
    response that a shell's observation shows. The result is only displayed.
    """
    return reason if reason.startswith(REFUSAL_REASON_PREFIX) else f"HTTP {status}"


@dataclass
class Tab:
    target_id: str  # Also the id of its main frame.
    session_id: str
    is_loading: bool = False
    has_crashed: bool = False
    document_request_ids: set[str] = field(default_factory=set)  # Of the main frame.


class TabManager:
    """Sends commands to the active tab, and updates every tab's state from DevTools events.

    Attributes:
        open_tabs: The tabs in the order of opening. The last one is the active tab.
        notes: Messages to put at the top of the next observation's text.
        settle_timeout: Seconds to wait for an event that may never arrive: the start of an
            expected navigation, or the end of a request.
    """

    def __init__(
        self,
        read_fd: int,
        write_fd: int,
        viewport_size: tuple[int, int],
        init_script: str,
        revision: int,
    ) -> None:
        self._init_script = f"{init_script}{_PAGE_SCRIPT}({revision});"
        self.devtools = DevToolsClient(read_fd, write_fd, self._on_event)
        self.viewport_size = viewport_size
        self.open_tabs: list[Tab] = []
        self.notes: list[str] = []
        self.settle_timeout = 2.0
        self._context_id: str | None = None
        self._navigation_deadline = 0.0  # Nonzero while an expected navigation has not started.
        self._pending_request_ids: set[str] = set()
        self._activity_count = 0  # Navigation, request and tab events since `reset_activity`.

    def add_note(self, text: str) -> None:
        if len(self.notes) < _MAX_NOTES:
            self.notes.append(" ".join(text.split())[:_MAX_NOTE_LENGTH])

    def enable_auto_attach(self) -> None:
        self.devtools.call(
            None, "Target.setAutoAttach", autoAttach=True, waitForDebuggerOnStart=True, flatten=True
        )

    def replace_context(self) -> None:
        """Open a blank tab in a new browser context, with no cookies, storage or history."""
        devtools, old_context_id = self.devtools, self._context_id
        self.open_tabs.clear()
        self._context_id = devtools.call(None, "Target.createBrowserContext")["browserContextId"]
        devtools.post_command(
            None,
            "Browser.setDownloadBehavior",
            behavior="deny",
            eventsEnabled=True,
            browserContextId=self._context_id,
        )
        if old_context_id:
            devtools.post_command(
                None, "Target.disposeBrowserContext", browserContextId=old_context_id
            )
        self.open_blank_tab()

    def open_blank_tab(self) -> None:
        devtools, notes = self.devtools, list(self.notes)
        devtools.call(
            None, "Target.createTarget", url="about:blank", browserContextId=self._context_id
        )
        devtools.wait_until(lambda: self.open_tabs, devtools.deadline)
        # Until the renderer has replied once, a page could load before page.js is installed.
        self.evaluate("0")
        self.notes = notes

    def _close_tab(self, tab: Tab) -> None:
        self.devtools.post_command(None, "Target.closeTarget", targetId=tab.target_id)

    def close_active_tab(self) -> None:
        self._close_tab(self.open_tabs.pop())

    @property
    def active_tab(self) -> Tab:
        if not self.open_tabs or self.open_tabs[-1].has_crashed:
            raise PageClosedError
        return self.open_tabs[-1]

    def post_command(self, method: str, **params: Any) -> None:
        self.devtools.post_command(self.active_tab.session_id, method, **params)

    def call(self, method: str, **params: Any) -> Message:
        tab = self.active_tab
        command_id = self.devtools.submit_command(tab.session_id, method, **params)
        return self.devtools.wait_for_reply(
            command_id, is_aborted=lambda: tab.has_crashed or tab not in self.open_tabs
        )

    def evaluate(self, expression: str) -> Any:
        """Return the value of a JavaScript expression. Raise BrowserCommandError if it throws."""
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        result = reply["result"]
        if "exceptionDetails" in reply:
            description = str(result.get("description", result.get("value")))
            raise BrowserCommandError(description.partition("\n")[0])
        return result.get("value")

    def call_page_function(self, name: str, *arguments: Any) -> Any:
        """Call a function that page.js exports, and add the notes that it leaves."""
        call = f"__agentenv.{name}(...{json.dumps(arguments)})"
        match self.evaluate(f"[{call}, __agentenv.takeNotes()]"):
            case [value, list(notes)]:
                for note in notes:
                    self.add_note(str(note))
                return value
        return None

    def clear_clipboard(self) -> None:
        """Clear the clipboard, which is shared by all browser contexts."""
        self.call("Runtime.evaluate", expression="__agentenv.clearClipboard()", userGesture=True)

    def reset_activity(self) -> None:
        self._pending_request_ids.clear()
        self._activity_count = 0

    def expect_navigation(self) -> None:
        self._navigation_deadline = time.monotonic() + self.settle_timeout
        self._activity_count += 1

    def wait_until_settled(self) -> bool:
        """Wait for the action's navigations and requests. Return whether there were any."""
        devtools = self.devtools
        if not (self._activity_count or self.active_tab.is_loading):
            return False
        devtools.wait_until(lambda: not self._navigation_deadline, self._navigation_deadline)
        self._navigation_deadline = 0.0
        if not devtools.wait_until(lambda: not self.active_tab.is_loading, devtools.deadline):
            self.add_note("the page did not finish loading in time, and was stopped")
            self.post_command("Page.stopLoading")
            self.active_tab.is_loading = False
        request_deadline = min(time.monotonic() + self.settle_timeout, devtools.deadline)
        devtools.wait_until(lambda: not self._pending_request_ids, request_deadline)
        self.reset_activity()
        return True

    def _attach_target(self, target: Message, session_id: str) -> None:
        """Configure a new target if it is a page in the current context, and resume it."""
        post = self.devtools.post_command
        if target["type"] == "page" and target.get("browserContextId") == self._context_id:
            width, height = self.viewport_size
            metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
            for domain in ("Page", "Inspector"):
                post(session_id, f"{domain}.enable")
            post(session_id, "Network.enable", maxTotalBufferSize=1, maxResourceBufferSize=1)
            post(session_id, "Emulation.setDeviceMetricsOverride", **metrics)
            post(session_id, "Emulation.setFocusEmulationEnabled", enabled=True)
            post(session_id, "Page.setInterceptFileChooserDialog", enabled=True, cancel=True)
            script = {"source": self._init_script, "runImmediately": True}
            post(session_id, "Page.addScriptToEvaluateOnNewDocument", **script)
            if self.open_tabs:
                self.add_note("a new tab has opened, and is in front")
                self.expect_navigation()
            self.open_tabs.append(Tab(target["targetId"], session_id))
            if len(self.open_tabs) > _MAX_TABS:
                self._close_tab(self.open_tabs.pop(0))
        post(session_id, "Runtime.runIfWaitingForDebugger")

    def _on_event(self, event: Message) -> None:
        method, params = event["method"], event.get("params", {})
        if method == "Target.attachedToTarget":
            self._attach_target(params["targetInfo"], params["sessionId"])
        elif method == "Browser.downloadWillBegin":
            self.add_note(f"a download was refused: {params['suggestedFilename']}")
        elif method == "Target.detachedFromTarget":
            session_id = params["sessionId"]
            if self.open_tabs and self.open_tabs[-1].session_id == session_id:
                self.add_note("the tab has closed")
                self._activity_count += 1
            self.open_tabs = [tab for tab in self.open_tabs if tab.session_id != session_id]
        with contextlib.suppress(StopIteration):
            tab = next(tab for tab in self.open_tabs if tab.session_id == event.get("sessionId"))
            self._on_tab_event(tab, method, params)

    def _on_tab_event(self, tab: Tab, method: str, params: Message) -> None:
        is_main_frame = params.get("frameId") == tab.target_id
        match method:
            case "Page.javascriptDialogOpening":
                self.add_note(f"a dialog ({params['type']}) was accepted: {params['message']}")
                reply = {"accept": True, "promptText": params.get("defaultPrompt", "")}
                self.devtools.post_command(tab.session_id, "Page.handleJavaScriptDialog", **reply)
            case "Page.windowOpen":
                self.expect_navigation()
            case "Page.frameRequestedNavigation" if is_main_frame:
                self.expect_navigation()
            case "Page.frameStartedLoading" | "Page.frameStoppedLoading" if is_main_frame:
                tab.is_loading = method == "Page.frameStartedLoading"
                self._navigation_deadline = 0.0
                self._activity_count += 1
            case "Page.navigatedWithinDocument" if is_main_frame:
                self._navigation_deadline = 0.0
            case "Page.fileChooserOpened":
                self.add_note("a file chooser was refused")
            case "Inspector.targetCrashed":
                tab.has_crashed = True
            case "Network.requestWillBeSent" if params.get("type") == "Document" and is_main_frame:
                tab.document_request_ids = {params["requestId"]}
            case "Network.requestWillBeSent" if params.get("type") in ("XHR", "Fetch", "Document"):
                self._pending_request_ids.add(params["requestId"])
                self._activity_count += 1
            case "Network.responseReceived" if params["requestId"] in tab.document_request_ids:
                status, reason = params["response"]["status"], params["response"]["statusText"]
                if status >= 400:
                    self.add_note(f"the page did not load: {describe_http_error(status, reason)}")
            case "Network.loadingFinished" | "Network.loadingFailed":
                self._pending_request_ids.discard(params["requestId"])
                is_failure = "errorText" in params and not params.get("canceled")
                if is_failure and params["requestId"] in tab.document_request_ids:
                    self.add_note(f"the page did not load: {params['errorText']}")

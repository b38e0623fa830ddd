"""MiniWoB-v0: runs the pages of the `miniwob` package, initialized as that package does."""

import time
from typing import Any

from agentenv_guest.tasks.base import BrokenTaskError, EpisodeResult
from agentenv_guest.tasks.browser.devtools import BrowserCommandError, PageClosedError
from agentenv_guest.tasks.browser.env import WebBrowserEnv

_MAX_TIMER_MILLISECONDS = 2**31 - 1  # Replaces a page's own episode limit of 10 s of wall time.
_READY_POLL_INTERVAL = 0.01
# Without the frame rate limit, a script's animation loop would use a whole CPU core.
_THROTTLE_ANIMATION_SCRIPT = """
window.requestAnimationFrame = (draw) => setTimeout(() => draw(performance.now()), 16);
window.cancelAnimationFrame = (timer) => clearTimeout(timer);
"""


class MiniWobEnv(WebBrowserEnv):
    # Either action could reload the page, which would generate a different problem.
    disabled_actions = ("goto", "back")
    ignored_element_ids = ("reward-display", "sync-task-cover", "click-canvas")

    def build_grading_script(self) -> str:
        return "window.__episode && [WOB_DONE_GLOBAL, WOB_RAW_REWARD_GLOBAL, WOB_REWARD_REASON]"

    def parse_grading_result(self, value: Any) -> EpisodeResult | None:
        match value:
            case [False, *_]:
                return None
            case [True, int() | float() as reward, reason]:
                return EpisodeResult(float(reward), str(reason or "the page gave less than 1"))
        return EpisodeResult(0.0, "the task's page is gone")

    def get_launch_options(self) -> tuple[list[str], str]:
        flags = ["--no-zygote"]  # One renderer process serves every episode.
        if not self.settings["screenshot"]:
            return flags, ""
        # A screenshot then does not wait for the next frame. WebBrowser-v0 keeps the limit,
        # because a CSS animation on an arbitrary site could use a whole CPU core.
        return [*flags, "--disable-frame-rate-limit"], _THROTTLE_ANIMATION_SCRIPT

    def clear_browser_state(self) -> None:
        """Close extra tabs. The pages use no storage, so a reload resets the rest."""
        while len(self.tabs.open_tabs) > 1:
            self.tabs.close_active_tab()
        if self.tabs.active_tab.is_loading:
            raise PageClosedError

    def open_start_page(self) -> None:
        tabs, devtools = self.tabs, self.tabs.devtools
        self.load_page(self.task.details["page"])
        try:
            tabs.evaluate(
                f"core.EPISODE_MAX_TIME = {_MAX_TIMER_MILLISECONDS}; Math.seedrandom({self.seed});"
                "core.setDataMode('train'); core.startEpisodeReal(); window.__episode = true"
            )
            while not tabs.evaluate("WOB_TASK_READY"):
                devtools.wait_until(lambda: False, time.monotonic() + _READY_POLL_INTERVAL)
            goal = tabs.evaluate("core.getUtterance()")
        except BrowserCommandError as error:
            raise BrokenTaskError(self.task, f"its page did not start: {error}") from None
        self.goal = goal["utterance"] if isinstance(goal, dict) else goal

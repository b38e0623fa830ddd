"""Tests of WebBrowser-v0 with a real Chromium."""

import contextlib
import re
from types import SimpleNamespace

import psutil
import pytest

import agentenv
from agentenv.backends.processes import read_stat
from support.helpers import (
    TIMEOUT_SCALE,
    assert_no_leaks,
    kill_process,
    require_backend,
    wait_until,
)
from support.tasks import BACKENDS, SCENARIOS_DIRECTORY, require_programs, run_host_server

pytestmark = pytest.mark.timeout(120 * TIMEOUT_SCALE)
FORM_PAGE = """<!doctype html><title>Form</title><p id="result"></p>
<form name="title" onclick=""><input name="id"><input name="childNodes"></form>
<label>Day <input type="date"></label> <input type="file" name="upload">
<script>onkeydown = (e) => result.append(`<${e.key} ${e.code} ${e.keyCode}>`)</script>
"""
CONTROLS_PAGE = """<!doctype html><title>Controls</title><p id="result"></p>
<input type="checkbox" id="hidden" style="display: none"><label for="hidden">styled</label>
<input type="radio" id="moved" style="position: fixed; left: -999px">
<label for="moved">moved</label>
<svg width="60" height="20"><a href="#svg"><text y="15">drawn</text></a></svg>
<img usemap="#map" width="60" height="20"
 src="data:image/svg+xml,<svg xmlns='http://www.w3.org/2000/svg'/>">
<map name="map"><area alt="region" coords="40,0,60,20" href="#area"></map>
<span onpointerup="result.textContent = 'released'">pointer</span>
<div style="position: relative"><button onclick="result.textContent = 'reached'">below</button>
<div style="position: absolute; inset: 0">Cookies</div></div>
"""
LOGIN_ACTIONS = ["type 1 demo", "type 2 opensesame", "select 3 Europe", "click 4"]
HOME_PAGE = """<!doctype html><title>Home</title><body style="margin: 0">
<div id="banner" style="height: 40px; background: rgb(10, 200, 30)"></div>
<p id="result"></p><p hidden>never shown</p>
<a href="other.html">link</a> <a href="other.html" target="_blank">tab</a>
<button onclick="result.textContent = confirm('Sure?')">ask</button>
<button onclick="for (;;);">spin</button> <button onclick="for (;;) alert(1)">alerts</button>
<button onclick="fetch('other.html').then(r => result.textContent = r.status)">fetch</button>
<button onclick="localStorage.n = result.textContent = +(localStorage.n ?? 0) + 1">count</button>
<a href="other.html" download>save</a>
<form action="other.html"><input name="q" value="old"></form>
<iframe srcdoc="<button onclick='this.textContent = `pressed`'>inner</button>"></iframe>
<div style="height: 2000px"></div>
<script>banner.addEventListener("click", (e) => result.textContent = `at ${e.x},${e.y}`)</script>
"""


@pytest.fixture(scope="module", autouse=True)
def require_dependencies():
    require_backend("sandbox")
    require_programs("chromium-headless-shell")


@pytest.fixture(scope="module")
def testbed(tmp_path_factory):
    """Yield the env that this module's tests share, with an allowed and a blocked server."""
    site = tmp_path_factory.mktemp("site")
    (site / "index.html").write_text(HOME_PAGE)
    (site / "other.html").write_text(
        "<title>Other</title><button onclick='window.close()'>x</button>"
        "<a href='/' target='_blank'>home</a>"
    )
    (site / "form.html").write_text(FORM_PAGE)
    (site / "controls.html").write_text(CONTROLS_PAGE)
    (site / "indented.html").write_text(f"\n{' ' * 200}<p>row</p>" * 1000)
    (site / "long.html").write_text(f"<p>{'word ' * 200}</p>" * 200)
    (site / ".env").write_text("a secret")
    with assert_no_leaks(), run_host_server() as allowed, run_host_server() as blocked:
        config = {"site": site, "timeout": 2, "viewport_size": [400, 300]}
        config["allowed_domains"] = [allowed.address]
        with agentenv.make("WebBrowser-v0", backend="sandbox", config=config) as env:
            yield SimpleNamespace(env=env, allowed_server=allowed, blocked_server=blocked)


@pytest.fixture
def env(testbed):
    testbed.env.reset(seed=0)
    return testbed.env


def step_action(env, action):
    """Step `action`, assert that the episode continues, and return the observation."""
    observation, reward, terminated, truncated, info = env.step(action)
    assert (reward, terminated, truncated, info) == (0, False, False, {})
    return observation


def find_ref(env, name):
    (ref,) = re.findall(rf'\[(\d+)\] \w+ "{name}"', step_action(env, "noop")["text"])
    return ref


def click_element(env, name):
    return step_action(env, f"click {find_ref(env, name)}")


def press_keys(env, *keys):
    for key in keys:
        step_action(env, f"press {key}")


def test_observation_has_page_text_and_screenshot(env):
    observation = step_action(env, "click 25 15")
    assert observation in env.observation_space and observation["url"] == "http://localhost/"
    assert observation["screenshot"].shape == (300, 400, 3)
    assert observation["screenshot"][5, 5].tolist() == [10, 200, 30]
    assert "at 25,15" in observation["text"] and "never shown" not in observation["text"]
    assert step_action(env, "scroll 100")["screenshot"][5, 5].tolist() != [10, 200, 30]
    assert (
        "pressed" in click_element(env, "inner")["text"]
        and "\n200\n" in click_element(env, "fetch")["text"]
    )


def test_every_clickable_control_has_a_ref(env):
    step_action(env, "goto controls.html")
    assert 'checkbox "styled" checked' in click_element(env, "styled")["text"]
    text = click_element(env, "moved")["text"]
    assert 'radio "moved" checked' in text and "covered" not in text
    assert click_element(env, "drawn")["url"].endswith("#svg")
    observation = click_element(env, "region")
    assert observation["url"].endswith("#area") and "covered" not in observation["text"]
    assert "released" in click_element(env, "pointer")["text"]


def test_click_on_covered_element_has_a_note(env):
    step_action(env, "goto controls.html")
    text = click_element(env, "below")["text"]
    assert 'is covered, so the click went to <div> "Cookies"]' in text and "reached" not in text


def test_event_listener_makes_element_clickable_in_every_tab(env):
    assert 'clickable "banner"' in step_action(env, "noop")["text"]
    click_element(env, "link")
    assert 'clickable "banner"' in click_element(env, "home")["text"]


def test_typing_and_navigation(env):
    ref = find_ref(env, "q")
    assert 'value="größe 🙂!"' in step_action(env, f"type {ref} größe 🙂!")["text"]
    press_keys(env, "Control+a", "a", "b", "Backspace")
    assert step_action(env, "press Enter")["url"] == "http://localhost/other.html?q=a"
    assert step_action(env, "back")["url"] == "http://localhost/"
    assert click_element(env, "link")["text"].startswith("Other")
    assert step_action(env, "goto /")["text"].startswith("Home")


def test_form_accepts_keys_and_dates_when_field_names_shadow_properties(env):
    assert step_action(env, "goto form.html")["text"].startswith("Form\n")
    step_action(env, f"type {find_ref(env, 'id')} a.!")
    text = step_action(env, "press Shift+b")["text"]
    assert "<a KeyA 65><. Period 190><! Digit1 49><B KeyB 66>" in text and 'value="a.!B"' in text
    day_ref = find_ref(env, "Day")
    assert 'value="2024-02-03"' in step_action(env, f"type {day_ref} 2024-02-03")["text"]
    for _ in range(2):
        assert 'value="2025-04-05"' in step_action(env, f"type {day_ref} 04/05/2025")["text"]
    assert (
        "file chooser was refused"
        in click_element(env, "upload")["text"] + step_action(env, "noop")["text"]
    )


def test_reset_clears_clipboard(env):
    click_element(env, "q")
    press_keys(env, "Control+a", "Control+x", "Control+v")
    assert 'value="oldold"' in step_action(env, "press Control+v")["text"]
    env.reset()
    click_element(env, "q")
    press_keys(env, "Control+a", "Delete")
    assert '"q" value=""' in step_action(env, "press Control+v")["text"]


def test_only_rendered_text_counts_toward_length_limit(env):
    assert step_action(env, "goto indented.html")["text"].split("\n") == ["row"] * 1000
    text, _, marker = step_action(env, "goto long.html")["text"].rpartition("\n")
    assert (len(text), marker) == (100_000, "[... cut ...]")


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        pytest.param("type 1 " + "x" * 2**20, "may have 1,048,576 characters", id="too long"),
        ("", "is none of"),
        ("click here", "is none of"),
        ("click 9999", "no element 9999"),
        ("click 400 5", "outside"),
        ("type 1 text", "takes no text"),
        ("select 1 x", "no list"),
        ("press Banana", "a key is"),
        ("back", "no earlier page"),
        ("goto javascript:result.textContent=1", "http or https"),
        ("goto file:///etc/passwd", "http or https"),
        ("goto http://[", "http or https"),
        ("goto /.env", "HTTP 404"),
        ("goto http://localhost:1234/", "did not load"),
        ("goto https://other.test/", "did not load"),
        ("goto http://other.test/", "refuses other.test"),
    ],
)
def test_invalid_action_is_reported_in_observation(env, action, expected):
    assert expected in step_action(env, action)["text"].partition("\n")[0]


def test_dialogs_tabs_and_downloads_are_reported_in_observation(env):
    text = click_element(env, "ask")["text"]
    assert text.startswith("[a dialog (confirm) was accepted: Sure?]") and "\ntrue\n" in text
    assert click_element(env, "tab")["text"].startswith(
        "[a new tab has opened, and is in front]\nOther"
    )
    assert step_action(env, "back")["text"].startswith("[the tab has closed]\nHome")
    click_element(env, "tab")
    text = click_element(env, "x")["text"] + step_action(env, "noop")["text"]
    assert "the tab has closed" in text and "Home" in text
    assert (
        "download was refused"
        in click_element(env, "save")["text"] + step_action(env, "noop")["text"]
    )


@pytest.mark.parametrize("button", ["spin", "alerts"])
def test_hanging_page_times_out_and_env_stays_usable(env, button):
    assert "did not answer in time" in click_element(env, button)["text"]
    assert "Home" in step_action(env, "goto http://localhost/")["text"]


def test_hanging_server_times_out_and_env_stays_usable(env, testbed):
    assert "in time" in step_action(env, f"goto {testbed.allowed_server.url}/hang")["text"]
    assert "from the host" in step_action(env, f"goto {testbed.allowed_server.url}")["text"]


def test_page_reaches_only_allowed_hosts(env, testbed):
    allowed, blocked = testbed.allowed_server, testbed.blocked_server
    allowed.pages["/leaky"] = f"""<img src="{blocked.url}/image"><img src="/image"><script>
        for (const host of ["{blocked.address}", location.host]) new WebSocket(`ws://${{host}}/socket`);
        fetch("{blocked.url}/fetch", {{mode: "no-cors"}})</script>"""
    step_action(env, f"goto {allowed.url}/leaky")
    while not {"/image", "/socket"} <= set(allowed.requests):
        step_action(env, "noop")
    assert (
        "refuses 127.0.0.1"
        in step_action(env, f"goto {allowed.url}/redirect?{blocked.url}")["text"]
    )
    assert not blocked.requests


def test_env_survives_crashes_and_reset_leaves_no_state_or_zombies(env):
    def list_descendants():
        return psutil.Process(env.status().pid).children(recursive=True)

    def kill_processes_with_flag(flag):
        for process in list_descendants():
            with contextlib.suppress(psutil.NoSuchProcess):  # It exited with its parent.
                if flag in " ".join(process.cmdline()):
                    process.kill()

    def has_zombies():
        stats = [read_stat(process.pid) for process in list_descendants()]
        return any(stat.state == b"Z" for stat in stats if stat)

    for _ in range(3):
        assert "\n1\n" in click_element(env, "count")["text"]
        kill_processes_with_flag("--no-sandbox")
        assert "\n2\n" in click_element(env, "count")["text"]
        kill_processes_with_flag("--type=renderer")
        assert "has crashed" in step_action(env, "noop")["text"]
        kill_processes_with_flag("--no-sandbox")
        env.reset()
    assert len(list_descendants()) < 12
    wait_until(lambda: not has_zombies())


@pytest.mark.parametrize("backend", BACKENDS)
def test_login_task_is_solved_in_fork_of_running_browser(backend):
    require_backend(backend)
    options = {"start_timeout": 60 * TIMEOUT_SCALE, "config": {"timeout": 30 * TIMEOUT_SCALE}}
    with agentenv.make(SCENARIOS_DIRECTORY / "login.toml", backend=backend, **options) as env:
        assert "Sign in as demo" in env.reset(seed=0)[0]["goal"]
        for action in LOGIN_ACTIONS[:-1]:
            step_action(env, action)
        with env.fork(1) as forks:
            observations, reward, terminated, _, info = forks.step(LOGIN_ACTIONS[-1:])
        assert reward == 1 and terminated and info["success"], observations["text"]
        assert "Not signed in" in step_action(env, "goto account.html")["text"]


def test_killed_browser_guest_is_recovered_exactly():
    with agentenv.make(SCENARIOS_DIRECTORY / "login.toml", backend="sandbox") as env:
        env.reset(seed=0)
        for action in LOGIN_ACTIONS[:-1]:
            step_action(env, action)
        kill_process(env.status().pid)
        assert env.step(LOGIN_ACTIONS[-1])[1] == 1 and env.status().restarts == 1


def test_headed_browser_solves_login_task():
    require_programs("chromium", "Xvfb")
    # print() must not open the print preview, which would block the page.
    success = {"text": "Signed in as demo (Europe)", "script": "print(), true"}
    config = {"headless": False, "success": success}
    with agentenv.make(SCENARIOS_DIRECTORY / "login.toml", backend="sandbox", config=config) as env:
        env.reset()
        assert [env.step(action)[1] for action in LOGIN_ACTIONS] == [0, 0, 0, 1]


def test_malformed_success_condition_raises():
    config = {"success": {"selector": "a[["}}
    with (
        agentenv.make(SCENARIOS_DIRECTORY / "login.toml", backend="sandbox", config=config) as env,
        pytest.raises(agentenv.EnvError, match=r"success\.selector is malformed"),
    ):
        env.reset()


def test_fork_is_refused_if_its_browsers_would_not_fit(env, monkeypatch):
    monkeypatch.setattr("agentenv.scheduler.admission.get_available_memory", lambda: 40 << 20)
    with pytest.raises(agentenv.CapacityError, match=r"4 envs need \(as measured"):
        env.fork(4)

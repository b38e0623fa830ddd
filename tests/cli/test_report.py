"""Tests of `agentenv report`. The page is loaded in a real Chromium."""

import base64
import io
import json
import os
import shutil
import time
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from agentenv import evaluate
from agentenv.cli.commands import main
from agentenv.metrics import records
from agentenv.report.bounded import BinnedSeries, BoundedCounter
from agentenv.report.clock import RunClock
from agentenv.report.episodes import EpisodeSummary
from agentenv.report.timeline import LoadTimeline
from agentenv.vector import save_file
from support.helpers import get_local_backend, make_vec, require_backend, wait_until
from support.tasks import SCENARIOS_DIRECTORY, require_programs, skip_missing_dependency

pytest.importorskip("matplotlib")
pytest.importorskip("jinja2")

BASE_TIME = 1_800_000_000
CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
]


def find_program(name):
    return shutil.which(name) or skip_missing_dependency(f"the program {name}")


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = find_program("chromium")
    driver_path = find_program("chromedriver")
    for flag in CHROMIUM_FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as chrome:
        yield chrome


def write_engine_directory(run_directory, name="a", start_time=0, description=(), **streams):
    """Write one engine's records, with times relative to `BASE_TIME`.

    The first record of each stream has its own segment, so that a test can prune it.
    """
    directory = run_directory / "records" / name
    directory.mkdir(parents=True)
    defaults = {"format": 1, "started": BASE_TIME + start_time, "versions": {}, "environments": []}
    (directory / "run.json").write_text(json.dumps(defaults | dict(description)))
    for stream_name, stream_records in streams.items():
        timestamped_records = [
            record | {"time": BASE_TIME + record.get("time", start_time + 1)}
            for record in stream_records
        ]
        writer = records.StreamWriter(directory, stream_name, segment_bytes=1)
        writer.write(records.encode_records(timestamped_records[:1]))
        writer.write(records.encode_records(timestamped_records[1:]))
    return directory


def create_episode(reward=1, **fields):
    return {"environment": "e", "return": reward, "length": 4, "outcome": "terminated"} | fields


def write_trajectories(run_directory, episodes):
    """Write `episodes`, followed by a partial line."""
    (run_directory / "trajectories").mkdir()
    defaults = {"environment": "e", "episode": 0}
    content = "".join(json.dumps(defaults | episode) + "\n" for episode in episodes)
    (run_directory / "trajectories/1.jsonl").write_text(content + '{"environment": "partial')


def write_evaluation(run_directory, environment_id, task_names, failure_reason):
    statistics = dict.fromkeys(["success_rate", "success_interval", "return", "steps"])
    statistics |= {"episodes": 1, "faults": 0, "incomplete": 0}
    statistics["failure_modes"] = {failure_reason: 1}
    tasks = dict.fromkeys(task_names, statistics)
    environment = statistics | {"id": environment_id, "tasks": tasks}
    result = {"interrupted": False, "confidence": 0.95, "environments": [environment]}
    (run_directory / "evaluation.json").write_text(json.dumps(result))


def encode_image(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG")
    return {"png": base64.b64encode(file.getvalue()).decode()}


def run_cli(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def open_report(browser, run_directory):
    """Write the report, check that it loads without errors, and return the JSON output."""
    summary = run_cli("report", run_directory)
    browser.get((run_directory / "report.html").as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return [...document.images].every(img => img.naturalWidth)")
    return summary


def get_texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)"
    return browser.execute_script(script, selector)


def get_table_rows(browser, table_id):
    script = """return [...arguments[0].tBodies[0].rows].map(
        row => [...row.cells].map(cell => cell.innerText))"""
    return browser.execute_script(script, browser.find_element("id", table_id))


def get_viewer_text(browser):
    return browser.find_element("id", "viewer").text


def test_tables_exclude_faults_and_warn_about_missing_records(browser, tmp_path):
    episodes = [
        create_episode(100, success=True),  # pruned below
        create_episode(3, success=True, task="easy"),
        create_episode(-1, success=False, task="hard", failure_reason="timeout"),
        create_episode(50, success=False, task="hard", outcome="fault", fault="killed", length=99),
    ]
    losses = [4, None, 9, 2.5]
    values = [{"values": {"loss": loss}, "time": index} for index, loss in enumerate(losses)]
    directory = write_engine_directory(
        tmp_path, episodes=episodes, values=values, samples=[{"episodes": 4, "steps": 9}]
    )
    first_segment, second_segment = records.list_segments(directory, "episodes")
    first_segment.unlink()
    with second_segment.open("a") as file:
        file.write('{"time": 18')
    write_engine_directory(
        tmp_path,
        "b",
        900,
        episodes=[create_episode(None, success=True), create_episode(7, environment="plain")],
        samples=[{"episodes": 2, "memory_bytes": None}],
    )

    summary = open_report(browser, tmp_path)
    assert get_table_rows(browser, "environments") == [
        ["e", "4", "66.7%", "1", "1", "1", "4"],
        ["plain", "1", "\N{EN DASH}", "\N{EN DASH}", "0", "7", "4"],
    ]
    assert get_table_rows(browser, "tasks") == [
        ["hard", "e", "2", "0%", "1", "1", "-1", "4", "timeout"],
        ["easy", "e", "1", "100%", "0", "0", "3", "4", ""],
    ]
    assert get_table_rows(browser, "reasons") == [["e", "timeout", "1"]]
    assert get_table_rows(browser, "causes") == [["e", "killed", "1"]]
    assert get_table_rows(browser, "values") == [["loss", "2.5", "2.5", "9", "1"]]
    pruned_warning, count_warning, non_finite_warning = get_texts(browser, ".warning")
    assert "dropped" in pruned_warning and "(episodes)" in pruned_warning
    assert count_warning == "Of the 6 episodes that ran, 5 are on record."
    assert non_finite_warning.endswith(": 1.")
    chart_names = ["reward", "success", "length", "value-1", "throughput", "faults"]
    assert summary["charts"] == [str(tmp_path / f"report-{name}.png") for name in chart_names]
    assert {Image.open(path).format for path in summary["charts"]} == {"PNG"}


def test_concurrent_engines_are_summed_and_gaps_are_excluded(tmp_path):
    def write_engine(name, start_time, rate, episode_times):
        samples = [
            {"time": start_time + seconds, "steps": rate * seconds, "memory_bytes": rate}
            for seconds in (5, 10)
        ]
        episodes = [create_episode(reward=end_time, time=end_time) for end_time in episode_times]
        write_engine_directory(tmp_path, name, start_time, samples=samples, episodes=episodes)

    write_engine("rank-0", 0, 100, [1, 7])
    write_engine("rank-1", 5, 30, [6, 8])
    write_engine("resumed", 999, 7, [1000])
    clock = RunClock(records.read_engine_descriptions(tmp_path))
    load = LoadTimeline(clock)
    assert clock.total_seconds == 25
    for values in (load.throughput, load.memory):
        assert values.tolist() == np.repeat([100, 130, 30, 7, 7], len(values) // 5).tolist()
    assert (load.totals["steps"], load.peak_memory) == (1370, 130)
    reward_series = EpisodeSummary(clock.read_stream("episodes")).environments["e"].series["reward"]
    assert reward_series.get_bins().y_mean.tolist() == [1, 6, 7, 8, 1000]


def test_binned_series_preserves_mean_min_and_max():
    values = np.random.default_rng(0).normal(size=20_000)
    series = BinnedSeries()
    for index, value in enumerate(values.tolist()):
        series.add_point(index, value)
    bins = series.get_bins()
    values_by_bin = np.split(values, bins.sample_count.cumsum()[:-1].astype(int))
    assert 100 < len(values_by_bin) <= 240
    for column, aggregate in ((bins.y_mean, np.mean), (bins.y_min, np.min), (bins.y_max, np.max)):
        np.testing.assert_allclose(column, [*map(aggregate, values_by_bin)])


def test_bounded_counter_finds_a_frequent_key_after_many_unique_keys():
    counter = BoundedCounter()
    for index in range(20_000):
        counter.count_key("frequent" if index > 15_000 and index % 10 == 0 else index)
    assert counter.counts.most_common(1) == [("frequent", 499)]
    assert len(counter.counts) < 5000


def test_peak_memory_does_not_grow_with_episode_count(tmp_path):
    def measure_peak_memory(episode_count):
        directory = write_engine_directory(tmp_path / str(episode_count))
        episodes = (
            create_episode(reward, time=BASE_TIME, success=True) for reward in range(episode_count)
        )
        records.StreamWriter(directory, "episodes", 2**30).write(records.encode_records(episodes))
        tracemalloc.start()
        try:
            clock = RunClock({directory: {"started": BASE_TIME}})
            assert EpisodeSummary(clock.read_stream("episodes")).total_count == episode_count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_memory(12_000) < 1.2 * measure_peak_memory(3000)


def test_viewer_navigates_with_buttons_and_arrow_keys(browser, tmp_path):
    from selenium.webdriver import ActionChains, Keys
    from selenium.webdriver.support.select import Select

    shell_steps = [
        {"action": action, "observation": {"exit_code": 0, "output": output}, "reward": 0.5}
        for action, output in [(None, "fix it"), ("ls", "a.txt"), ("cat a.txt", "hello")]
    ]
    observation = {"text": "Sign in", "screenshot": encode_image(np.full((1000, 2000, 3), 90))}
    browser_steps = [{"action": None, "observation": observation}]
    write_engine_directory(tmp_path)
    successes = [{"success": True, "steps": browser_steps}] * 40
    write_trajectories(tmp_path, [*successes, {"success": False, "steps": shell_steps}])
    open_report(browser, tmp_path)
    previous_button = browser.find_element("id", "previous")
    next_button = browser.find_element("id", "next")

    assert "24 of 41 recorded" in get_viewer_text(browser)
    assert "fix it" in get_viewer_text(browser) and "a.txt" not in get_viewer_text(browser)
    assert not previous_button.is_enabled()
    next_button.click()
    assert "a.txt" in get_viewer_text(browser) and "fix it" not in get_viewer_text(browser)
    ActionChains(browser).send_keys(Keys.RIGHT, Keys.RIGHT).perform()
    assert "Step 2 of 2" in get_viewer_text(browser) and "hello" in get_viewer_text(browser)
    assert not next_button.is_enabled()
    ActionChains(browser).send_keys(Keys.LEFT).perform()
    assert "Step 1 of 2" in get_viewer_text(browser)
    previous_button.click()
    assert "fix it" in get_viewer_text(browser)

    Select(browser.find_element("id", "episode")).select_by_index(1)
    assert "Sign in" in get_viewer_text(browser) and "fix it" not in get_viewer_text(browser)
    image = browser.find_element("css selector", ".episode:not([hidden]) img")
    assert (image.is_displayed(), image.get_property("naturalWidth")) == (True, 800)


def test_markup_and_control_characters_are_escaped_in_every_field(browser, tmp_path):
    markers = []

    def create_payload(marker):
        markers.append(marker)
        return marker + "\x1b[2J\ud800'\"></pre></title><b id=x>{{7*7}}$\\bad{$<script>x=1</script>"

    run_directory = tmp_path / "<b id=x>"
    names = {"environment": "_" + create_payload("E"), "task": create_payload("T")}
    options = {
        "id": create_payload("I"),
        "env": create_payload("V"),
        "config": {create_payload("U"): "s3cret"},
    }
    versions = {create_payload("K"): create_payload("W")}
    write_engine_directory(
        run_directory,
        description={"versions": versions, "environments": [options]},
        episodes=[
            create_episode(success=False, failure_reason=create_payload("R"), **names),
            create_episode(outcome="fault", fault=create_payload("F"), **names),
        ],
        values=[{"values": {"$\\bad{$ 損失": 1e308, create_payload("L"): 1}}],
        events=[{"kind": "alert", "env": create_payload("N"), "message": create_payload("M")}],
    )
    task_names = [create_payload("B"), "other"]
    write_evaluation(run_directory, create_payload("A"), task_names, create_payload("C"))
    observation = {
        "output": create_payload("O"),
        create_payload("D"): 1,
        "screenshot": {"png": '"><b id=x>'},
    }
    trajectory = {
        "environment": create_payload("G"),
        "task": create_payload("H"),
        "failure_reason": create_payload("J"),
        "seed": create_payload("P"),
        "episode": create_payload("Q"),
        "steps": [
            {"action": create_payload("S"), "observation": observation, "reward": "<b id=x>"}
        ],
    }
    write_trajectories(run_directory, [trajectory])
    open_report(browser, run_directory)

    [body] = get_texts(browser, "body")
    for marker in markers:
        assert marker + "\\x1b[2J\\ud800'\"></pre></title><b id=x>{{7*7}}" in body
    assert "\x1b" not in body and "damaged" in body
    assert "s3cret" not in body  # older run directories hold the values of `config`
    assert browser.title.startswith("<b id=x>")
    assert get_texts(browser, "b, #x") == [] and len(get_texts(browser, "script")) == 1
    # Even if escaping failed, the Content-Security-Policy would block an injected script.
    script = "document.body.append(Object.assign(document.createElement('script'), {text: 'x=1'}))"
    assert browser.execute_script(f"{script}; return window.x") is None
    assert "Content Security Policy" in browser.get_log("browser")[0]["message"]


def test_page_with_oversized_input_is_under_5_mb_and_fits_360_pixels(browser, tmp_path):
    rng = np.random.default_rng(0)
    long_text = '"' * 400  # each character takes five bytes when escaped

    def create_records(count, create_record):
        return [create_record(f"{index}{long_text}") | {"time": index} for index in range(count)]

    def create_failure(name):
        fields = {"environment": name[:3] + long_text, "task": name, "failure_reason": name}
        return create_episode(rng.normal(), success=False, **fields)

    options = dict.fromkeys(map(str, range(60)), long_text)
    write_engine_directory(
        tmp_path,
        description={"environments": [options | {"id": index} for index in range(20)]},
        episodes=create_records(4500, create_failure),
        values=create_records(300, lambda name: {"values": {name: 1, "loss": rng.normal()}}),
        events=create_records(300, lambda name: {"kind": "fault", "env": name, "message": name}),
    )
    task_names = [f"{index}{long_text}" for index in range(100)]
    write_evaluation(tmp_path, long_text, task_names, long_text)
    noise_image = encode_image(rng.integers(0, 256, (200, 200, 3)))
    image_step = {"action": long_text, "observation": noise_image}
    text_step = {"action": long_text, "observation": {"output": f"head{long_text * 25}tail"}}
    trajectories = [
        {"success": True, "steps": [image_step] * 5},
        {"success": False, "steps": [text_step] * 50},
    ]
    write_trajectories(tmp_path, trajectories * 13)
    browser.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride",
        {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False},
    )
    summary = open_report(browser, tmp_path)

    assert (tmp_path / "report.html").stat().st_size < 5_000_000
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert summary["episodes"] == 4500
    assert set(get_texts(browser, ".episode h3 span")) == {"failure", "success"}
    assert all(text in get_viewer_text(browser) for text in ("head", "characters left out", "tail"))
    for section in ("results", "evaluation", "learning", "engine", "viewer", "scenario"):
        assert "Left out" in get_texts(browser, f"#{section}")[0], section


def test_report_of_a_running_engine_includes_logged_values(browser, tmp_path):
    with make_vec("GridWorld-v0", 2, run_dir=tmp_path, config={"size": 3}) as envs:
        envs.reset(seed=0)
        envs.action_space.seed(0)
        done_flags = [envs.step(envs.action_space.sample())[2:4] for _ in range(100)]
        envs.log(loss=0.25)
        [directory] = records.read_engine_descriptions(tmp_path)
        wait_until(lambda: any(records.read_stream(directory, "values")))
        summary = open_report(browser, tmp_path)
    assert summary["episodes"] == np.any(done_flags, axis=1).sum() > 0
    assert get_table_rows(browser, "values") == [["loss", "0.25", "0.25", "0.25", "0"]]
    assert "GridWorld-v0" in get_texts(browser, "#scenario")[0]


def test_episodes_repeated_by_a_resumed_run_count_once(tmp_path, monkeypatch):
    (scenario := tmp_path / "cartpole.toml").write_text(
        f'[[environments]]\nenv = "CartPole-v1"\nseed = 0\nbackend = "{get_local_backend()}"'
    )
    run_directory = tmp_path / "run"
    write_save = save_file.write_records
    written_saves = []

    def write_first_50_saves(*arguments):
        if len(written_saves) < 50:
            written_saves.append(write_save(*arguments))
        time.sleep(0.002)  # simulates disk latency, since timestamps have millisecond precision

    monkeypatch.setattr(save_file, "write_records", write_first_50_saves)
    options = ["--episodes", 10, "--run-dir", run_directory]
    run_cli("run", scenario, *options, "--resume", "--save-every", 0)
    run_cli("eval", scenario, *options)
    for _ in range(2):
        run_cli("run", scenario, *options, "--resume")
    summary = run_cli("report", run_directory)
    assert (summary["episodes"], summary["warnings"]) == (20, [])
    clock = RunClock(records.read_engine_descriptions(run_directory))
    assert len([*clock.read_stream("episodes")]) > 30


def test_viewer_shows_each_step_of_a_recorded_browser_task(browser, tmp_path):
    require_backend("sandbox")
    require_programs("chromium-headless-shell")
    actions = iter(["type 1 demo", "type 2 opensesame", "select 3 Europe", "click 4"])
    options = {"episodes": 1, "num_envs": 1, "backend": "sandbox", "run_dir": tmp_path}
    evaluate(SCENARIOS_DIRECTORY / "login.toml", lambda _: next(actions), record=True, **options)
    open_report(browser, tmp_path)
    assert get_table_rows(browser, "environments") == [["login", "1", "100%", "0", "0", "1", "4"]]
    assert get_texts(browser, "#evaluation td")[:4] == ["login", "1", "100%", "20.7% to 100%"]
    for _ in range(4):
        assert "account.html" not in get_viewer_text(browser)
        browser.find_element("id", "next").click()
    assert "click 4" in get_viewer_text(browser) and "account.html" in get_viewer_text(browser)
    assert len(get_texts(browser, ".step img")) == 5


def test_report_of_an_empty_run_removes_stale_charts_and_replaces_a_symlink(browser, tmp_path):
    write_engine_directory(tmp_path)
    (tmp_path / "report-reward.png").write_text("stale chart")
    (tmp_path / "evaluation.json").write_text('{"partial')
    (tmp_path / "symlink-target").write_text("unchanged")
    (tmp_path / "report.html").symlink_to("symlink-target")
    open_report(browser, tmp_path)
    [page] = get_texts(browser, "main")
    assert "No finished episode" in page and "evaluation.json cannot be read" in page
    assert [path.name for path in tmp_path.glob("*.png")] == ["report-faults.png"]
    assert (tmp_path / "symlink-target").read_text() == "unchanged"


def test_directory_without_records_is_rejected(tmp_path):
    assert "is not a run directory" in run_cli("report", tmp_path)["error"]
    assert not list(tmp_path.iterdir())

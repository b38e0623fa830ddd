"""Tests of the Prometheus endpoint and of alerts."""

import re
import socket
import subprocess

import psutil
import pytest

import agentenv
from agentenv.metrics.alerts import AlertEvaluator
from agentenv.metrics.counters import EnvironmentMetrics
from agentenv.metrics.episode_stats import TERMINATED, Episode
from agentenv.scenario.model import MonitoringConfig
from support.envs import ControlledEnv, EnvAction
from support.helpers import (
    assert_no_leaks,
    get_local_backend,
    kill_process,
    make_vec,
    require_backend,
    wait_until,
)
from support.metrics import scrape_metrics, sum_metric
from support.tasks import require_debian_image, require_programs, run_host_server


def list_listening_addresses():
    connections = psutil.Process().net_connections()
    return [connection.laddr.ip for connection in connections if connection.status == "LISTEN"]


def test_endpoint_reports_exact_counts_and_passes_promtool(tmp_path, caplog):
    require_programs("promtool")
    environment_id = 'a "grid"\\\n.'
    (path := tmp_path / "scenario.yaml").write_text(
        "monitoring: {port: 0, guest_series: 2, interval: 0.1}\n"
        'environments: [{id: "a \\"grid\\"\\\\\\n.", env: GridWorld-v0, count: 3}]'
    )
    with assert_no_leaks(), make_vec(path, log_level="info", journal_mb=1) as envs:
        assert list_listening_addresses() == ["127.0.0.1"]
        envs.reset(seed=0)
        success_count = episode_count = 0
        for _ in range(3000):  # enough to trigger a checkpoint
            _, _, terminated, truncated, _ = envs.step(envs.action_space.sample())
            success_count += terminated.sum()
            episode_count += (terminated | truncated).sum()
        wait_until(
            lambda: sum_metric(scrape_metrics(caplog), "agentenv_guest_cpu_seconds_total") > 0
        )
        cpu_seconds_before_kill = sum_metric(scrape_metrics(caplog), "agentenv_cpu_seconds_total")
        kill_process(envs.status()[0].pid)
        wait_until(lambda: envs.status()[0].restarts)
        text = scrape_metrics(caplog)
    assert not list_listening_addresses()
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    assert sum_metric(text, "agentenv_episodes_total", environment=environment_id) == episode_count
    assert sum_metric(text, "agentenv_successes_total") == success_count > 0
    assert sum_metric(text, "agentenv_step_seconds_count") == 9000
    assert sum_metric(text, "agentenv_reset_seconds_count") == 3
    assert sum_metric(text, "agentenv_checkpoint_seconds_sum") > 0
    assert sum_metric(text, "agentenv_guest_restarts_total") == 1
    assert sum_metric(text, "agentenv_cpu_seconds_total") >= cpu_seconds_before_kill
    total_memory_bytes = sum_metric(text, "agentenv_memory_bytes")
    assert total_memory_bytes > sum_metric(text, "agentenv_guest_memory_bytes") > 2e6
    assert len(set(re.findall(r'guest="(.*?)"', text))) == 2


def test_endpoint_requires_a_port_and_a_bind_failure_raises():
    with make_vec("CartPole-v1", monitoring={"alerts": []}):
        assert not list_listening_addresses()
    with socket.create_server(("127.0.0.1", 0)) as listener, assert_no_leaks():
        port = listener.getsockname()[1]
        with pytest.raises(agentenv.BackendError, match=f"port {port}: Address already in use"):
            make_vec("CartPole-v1", monitoring={"port": port})
    with pytest.raises(agentenv.BackendError, match=r"cannot listen on a\.\.b"):
        make_vec("CartPole-v1", monitoring={"port": 0, "host": "a..b"})


def test_guest_metrics_include_shell_processes_and_connections(caplog):
    require_backend("sandbox")
    options = {"allowed_domains": ["127.0.0.1"], "monitoring": {"port": 0, "interval": 0.1}}

    def read_guest_metric(name):
        return sum_metric(scrape_metrics(caplog), f"agentenv_guest_{name}", guest="env-0")

    with (
        run_host_server() as server,
        agentenv.make("Shell-v0", image=require_debian_image(), log_level="info", **options) as env,
    ):
        env.reset()
        env.step(f"head -c 3M /dev/zero >/big; curl -s {server.url}/{'x' * 5000}")
        env.step("perl -e '$x = 1 x 40e6; 1 until (times)[0] > 0.5; sleep 99' &")
        wait_until(
            lambda: (
                read_guest_metric("cpu_seconds_total") > 0.5
                and read_guest_metric("memory_bytes") > 40e6
            )
        )
        assert read_guest_metric("written_bytes_total") > 3 << 20
        assert read_guest_metric("network_sent_bytes_total") > 5000
        assert 5000 > read_guest_metric("network_received_bytes_total") > 0


def test_alert_fires_once_after_its_duration_and_then_clears():
    alert = {"metric": "success_rate", "threshold": 0.5, "duration": 20, "severity": "critical"}
    metrics = EnvironmentMetrics()
    evaluator = AlertEvaluator(MonitoringConfig(alerts=[alert]), {"grid": metrics}, [])
    messages_by_interval = {}
    # Successes in 4 episodes: a breach shorter than `duration`, a longer breach that includes an
    # interval with no episodes (None), and then a recovery.
    for interval, success_count in enumerate([4, 0, 0, 4, 1, None, 1, 0, 3, 3]):
        for index in range(0 if success_count is None else 4):
            metrics.episode_stats.add_episode(Episode(TERMINATED, success=index < success_count))
        for event in evaluator.evaluate_alerts(0, 10.0 * interval):
            messages_by_interval[interval] = event.message
    assert messages_by_interval == {
        6: "critical: success_rate is 0.25, below 0.5",
        8: "critical: success_rate is 0.75, no longer below 0.5",
    }


def test_alerts_reach_the_log_and_a_callback_that_raises(tmp_path, caplog):
    (path := tmp_path / "scenario.toml").write_text("""
        [monitoring]
        interval = 0.1
        alerts = [
            { metric = "faults_per_minute", threshold = 0, severity = "error" },
            { metric = "steps_per_second", threshold = 1, duration = 0.3 },
        ]
        [[environments]]
        env = "support.envs:ControlledEnv"
    """)
    events = []

    def on_alert(event):
        events.append(event)
        raise RuntimeError("pager unavailable")

    expected_metrics = {"faults_per_minute", "steps_per_second"}
    with make_vec(path, monitoring={"on_alert": on_alert}, run_dir=tmp_path) as envs:
        envs.reset()
        envs.step([EnvAction.RAISE])
        wait_until(lambda: {event.metric for event in events} == expected_metrics)
        envs.save(tmp_path / "save")
    events.clear()
    with agentenv.load_vec(tmp_path / "save", monitoring={"on_alert": events.append}):
        wait_until(lambda: events)  # so the saved alerts are still configured
    message = "faults_per_minute is 1, above 0"
    assert {record.levelname for record in caplog.records if message in record.message} == {"ERROR"}
    assert "pager unavailable" in caplog.text


def test_unknown_alert_metric_raises_with_a_suggestion():
    alerts = [{"metric": "succes_rate", "threshold": 1}]
    with pytest.raises(agentenv.ScenarioError, match=r"alerts.0.metric.*Did you mean 'success_r"):
        agentenv.make(ControlledEnv, backend=get_local_backend(), monitoring={"alerts": alerts})

"""The PettingZoo interface: teams with a guest per agent, and existing envs in one guest."""

import re
import stat
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import agentenv
from agentenv.teams.shared_directories import SharedDirectory
from support.envs import EnvAction
from support.helpers import (
    PROJECT_ROOT,
    TIMEOUT_SCALE,
    assert_no_leaks,
    assert_same,
    get_local_backend,
    kill_process,
    require_backend,
)
from support.tasks import BACKENDS, SCENARIOS_DIRECTORY, require_debian_image

pettingzoo_test = pytest.importorskip("pettingzoo.test")
pytestmark = pytest.mark.timeout(120 * TIMEOUT_SCALE)
MEMBER_ENV = 'env = "support.team_envs:TeamMemberEnv"'
CONTROLLED_ENV = 'env = "support.envs:ControlledEnv"'


@pytest.fixture
def start_team(tmp_path):
    def start(table, agents, **options):
        entries = "".join(
            f'[[environments]]\nid = "{name}"\n{keys}\n' for name, keys in agents.items()
        )
        (path := tmp_path / "team.toml").write_text(f"[team]\n{table}\n{entries}")
        timeouts = {"step_timeout": 60 * TIMEOUT_SCALE, "start_timeout": 60 * TIMEOUT_SCALE}
        options = {"backend": options.get("backend") or get_local_backend()} | timeouts | options
        return agentenv.pettingzoo.parallel_env(path, **options)

    return start


def test_team_passes_pettingzoo_api_and_seed_tests(start_team):
    agents = {"walker": 'env = "GridWorld-v0"\ncount = 3', "pole": 'env = "CartPole-v1"'}
    start = partial(start_team, 'messages = { walker = ["walker", "pole"] }', agents)
    with assert_no_leaks(), start() as env:
        assert env.possible_agents == ["walker_0", "walker_1", "walker_2", "pole"]
        assert len({status.pid for status in env.status().values()}) == 4
        pettingzoo_test.parallel_api_test(env, num_cycles=200)
        for agent, observation in env.reset()[0].items():
            assert observation in env.observation_space(agent)
    pettingzoo_test.parallel_seed_test(start)


def test_messages_arrive_in_the_same_step_and_only_on_declared_routes(start_team):
    table = 'messages = { a = ["c"], b = ["a", "c"] }\nmessage_length = 5'
    with start_team(table, dict.fromkeys("abc", MEMBER_ENV)) as env:
        observations, _ = env.reset(options={"b": {"own": 1}})
        assert (observations["b"], observations["c"]["messages"]) == (
            "{'own': 1}",
            {"a": "", "b": ""},
        )

        def step(**from_a):
            from_b = {"action": 0, "messages": {"c": "<é\n>"}}
            return env.step({"b": from_b, "a": {"action": 0, "messages": from_a}, "c": 0})[0]

        observations = step(c="one")
        assert list(observations["c"]["messages"].items()) == [("a", "one"), ("b", "<é\n>")]
        assert (observations["a"]["messages"], observations["b"]) == ({"b": ""}, "")
        with pytest.raises(agentenv.UsageError, match=r"only to \['c'\], not 'b'"):
            step(b="no")
        with pytest.raises(agentenv.UsageError, match="at most 5 characters"):
            step(c="too long")
        with pytest.raises(agentenv.UsageError, match="an action for each of"):
            env.step({"c": 0})
        assert step()["c"]["messages"]["a"] == ""  # The rejected calls did not step.


def test_crash_of_one_agent_does_not_stop_the_others(start_team):
    with start_team(
        "shared_reward = true\nends_together = true", dict.fromkeys("abc", CONTROLLED_ENV)
    ) as env:
        noop_actions = dict.fromkeys("abc", EnvAction.NOOP)
        env.reset(seed=1)
        expected = [env.step(noop_actions) for _ in range(2)]
        env.reset(seed=1)
        env.step(noop_actions)
        kill_process(env.status()["a"].pid)
        assert_same(env.step(noop_actions), expected[1])

        observations, rewards, _, truncated, infos = env.step(
            noop_actions | {"b": EnvAction.SEGFAULT}
        )
        assert (env.agents, truncated["b"], observations["a"][0]) == (["a", "c"], True, 3)
        assert rewards == {"a": 2, "b": 0, "c": 2}
        assert "SIGSEGV" in infos["b"]["fault"]
        terminated = env.step({"a": EnvAction.TERMINATE, "c": EnvAction.NOOP})[2]
        assert terminated == {"a": True, "c": True}
        assert list(env.reset()[0]) == env.agents == ["a", "b", "c"]


def test_team_passes_no_unrequested_seed_and_ignores_an_envs_own_fault_key(start_team):
    agents = dict.fromkeys("ab", 'env = "support.envs:ResetArgumentsEnv"')
    with start_team("shared_reward = true", agents) as env:
        infos = env.reset()[1]
        assert {info["arguments"] for info in infos.values()} == {"{'seed': None, 'options': None}"}
        assert env.step({"a": 0, "b": 0})[1] == {"a": 2, "b": 2}


def test_doors_game_requires_the_message():
    def play_episodes(env, sends_message):
        for episode in range(200):
            door = env.reset(seed=episode)[0]["scout"]
            scout = {"action": 0, "messages": {"opener": door + 1} if sends_message else {}}
            observations = env.step({"scout": scout, "opener": 0})[0]["opener"]
            assert observations["observation"] == 1  # The step count does not reveal the door.
            guess = max(observations["messages"]["scout"] - 1, 0)
            yield env.step({"scout": {"action": 0}, "opener": guess})[1]["scout"]

    with agentenv.pettingzoo.parallel_env(
        SCENARIOS_DIRECTORY / "doors.toml", backend=get_local_backend()
    ) as env:
        assert np.mean([*play_episodes(env, sends_message=True)]) == 1
        assert np.mean([*play_episodes(env, sends_message=False)]) < 0.2


def test_example_learns_to_signal():
    output = subprocess.check_output(
        [sys.executable, PROJECT_ROOT / "examples/team_doors.py"], text=True
    )
    assert int(re.search(r"won (\d+)%", output)[1]) >= 75


TEAM_TABLES = """
[team.services]
counter = { agent = "server", port = 8000, clients = ["client", "shell"] }
pages = { agent = "shell", port = 8001, clients = ["client"] }
[team.folders]
"/shared/work" = { agents = ["client", "shell"], max_mb = 1 }
"""
PERL_SERVER = (
    "perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalPort => 8001, Listen => 5);"
    "while ($c = $s->accept) { 1 while <$c>; print $c q(a page); close $c }' & sleep %g"
)


@pytest.mark.parametrize("backend", BACKENDS)
def test_services_and_directories_are_shared_only_with_listed_agents(start_team, backend):
    require_backend(backend)
    memory_limit = "\nmemory_mb = 256"
    agents = {
        "server": f"{MEMBER_ENV}\nconfig = {{ port = 8000 }}{memory_limit}",
        "client": MEMBER_ENV + memory_limit,
        "shell": f'image = "{require_debian_image()}"{memory_limit}',
    }
    with assert_no_leaks(), start_team(TEAM_TABLES, agents, backend=backend) as env:

        def step(**actions):
            observations, *_, infos = env.step({"server": 0, "client": 0, "shell": ":"} | actions)
            assert not any(infos.values())
            return observations | {"shell": observations["shell"]["output"]}

        start_server = PERL_SERVER % (0.3 * TIMEOUT_SCALE)
        for _ in range(2):
            env.reset()
            observations = step(
                client=["send_request", "counter", 8000, 3_000_000],
                shell=f"ls /shared/work; echo hi >/shared/work/a; {start_server}",
            )
            assert (observations["client"], observations["shell"]) == ("3000000 bytes", "")
            observations = step(
                client=["send_request", "pages", 8001, 1],
                server=["send_request", "127.0.1.1", 8001, 1],
            )
            assert (observations["client"], observations["server"]) == (
                "a page",
                "ConnectionRefusedError",
            )
            observations = step(
                client=["read", "/shared/work/a"],
                server=["read", "/shared/work/a"],
                shell="exec 3<>/dev/tcp/counter/8000 && echo connected",
            )
            assert observations == {"client": "hi\n", "server": "None", "shell": "connected\n"}


def test_broker_rejects_handshake_from_unlisted_agent(start_team):
    require_backend("sandbox")
    table = '[team.services]\ncounter = { agent = "server", port = 8000, clients = ["client"] }\n'
    table += 'other = { agent = "server", port = 8001, clients = ["outsider"] }'
    agents = {
        "server": f"{MEMBER_ENV}\nconfig.port = 8000",
        "client": MEMBER_ENV,
        "outsider": MEMBER_ENV,
    }
    with start_team(table, agents, backend="sandbox") as env:
        env.reset()
        assert env.call("client", "send_broker_handshake", b"c", b"counter") == b"!"
        for role in (b"c", b"o"):
            assert env.call("outsider", "send_broker_handshake", role, b"counter") == b""


def test_shared_directory_survives_a_crash_and_enforces_max_mb(start_team):
    require_backend("sandbox")
    table = '[team.folders]\n"/shared" = { agents = ["a", "b"], max_mb = 1 }'
    with start_team(
        table, {"a": MEMBER_ENV, "b": f'image = "{require_debian_image()}"'}, backend="sandbox"
    ) as env:
        env.reset()
        env.step({"a": ["write", "/shared/note", "first"], "b": "mkdir /shared/sub"})
        for _ in range(600):  # Enough calls to trigger checkpoints.
            env.call("a", "do_nothing")
        for status in env.status().values():
            kill_process(status.pid)
        observations = env.step({"a": ["read", "/shared/note"], "b": "ls /shared"})[0]
        assert (observations["a"], observations["b"]["output"]) == ("first", "note\nsub\n")

        oversized_write = "rm /shared/note; head -c 2M /dev/zero >/shared/big"
        infos = env.step({"a": ["write", "/shared/sub/new", "second"], "b": oversized_write})[-1]
        assert infos["a"] == {}
        assert "more than 1 MiB" in infos["b"]["shared_folder"]
        observations = env.step({"a": 0, "b": "cat /shared/note /shared/sub/new; rm -r /shared"})[0]
        assert observations["b"]["output"] == "firstsecond"
        assert env.step({"a": ["read", "/shared/note"], "b": "ls /shared"})[0]["a"] == "None"


def test_shared_directory_merges_changes_and_rejects_invalid_paths():
    def build_tree(*directories, **files):
        entries = [(name, stat.S_IFDIR | 0o777, b"") for name in (".", *directories)]
        return entries + [
            (f"./{name}".replace("_", "/"), 0o100666, data) for name, data in files.items()
        ]

    directory = SharedDirectory("/shared", ["a", "b"], 1)
    _, errors = directory.merge_changes(
        {"a": build_tree("./d", same=b"a"), "b": build_tree(same=b"b")}
    )
    assert errors == {"a": "another agent overwrote this step's changes to /shared: ./same"}
    updates, errors = directory.merge_changes(
        {"a": build_tree("./d", d_kept=b"", same=b"b"), "b": build_tree(same=b"b")}
    )
    assert updates == {"b": ([], build_tree("./d", d_kept=b"")[1:])}
    assert not errors

    link = ("./d", stat.S_IFLNK | 0o777, b"/etc")
    updates, _ = directory.merge_changes(
        {"a": build_tree("./d", d_passwd=b""), "b": [*build_tree(), link]}
    )
    assert updates["a"][1] == [link]
    for name in ("./../x", "/x", "./a//b", "x", "./unlisted/x"):
        updates, errors = directory.merge_changes(
            {"a": [*build_tree(), (name, 0o100666, b"")], "b": None}
        )
        assert (list(updates), list(errors)) == (["a"], ["a"])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('messages = { a = ["bb"] }', "team.messages.a: there is no agent 'bb'. Did you mean 'b'"),
        ("mesages = {}", "team.mesages: unknown key. Did you mean 'messages'"),
        ('services."a b" = { agent = "a", port = 8000, clients = ["b"] }', "a host name"),
        ('services.x = { agent = "b", port = 8000, clients = ["a"] }', "such as 'b_0'"),
        ('folders.shared = { agents = ["a"] }', "a path such as /data"),
        ('folders."/shared" = { agents = ["a"] }', "process backend cannot give 'a' a shared"),
        ('services.x = { agent = "a", port = 8000, clients = ["b"] }', "the process backend"),
    ],
)
def test_invalid_or_unsupported_team_config_is_rejected(start_team, table, message):
    with assert_no_leaks(), pytest.raises(agentenv.AgentEnvError, match=message):
        start_team(table, {"a": MEMBER_ENV, "b": f"{MEMBER_ENV}\ncount = 2"}, backend="process")


def test_too_many_message_pairs_are_rejected_before_guests_start(start_team):
    with pytest.raises(agentenv.ScenarioError, match="at most 262,144 pairs"):
        start_team('messages = { a = ["a"] }', {"a": f"{MEMBER_ENV}\ncount = 1000"})


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("mpe2.simple_speaker_listener_v4", {"max_cycles": 12, "continuous_actions": True}),
        ("pettingzoo.classic.rps.rps", {"max_cycles": 12}),
    ],
)
def test_existing_env_returns_identical_data_despite_crashes(name, config):
    reference = pytest.importorskip(name).parallel_env(**config)
    options = {"config": config, "backend": get_local_backend()}
    with agentenv.pettingzoo.parallel_env(f"{name}:parallel_env", **options) as env:
        assert_same(env.reset(seed=3), reference.reset(seed=3))
        while reference.agents:
            actions = {agent: env.action_space(agent).sample() for agent in env.agents}
            for actual, expected in zip(env.step(actions), reference.step(actions), strict=True):
                assert_same(actual, dict(expected))
            assert env.agents == reference.agents
            kill_process(env.status().pid)
        if hasattr(reference, "state_space"):
            assert_same(env.state(), reference.state())
        pettingzoo_test.parallel_api_test(env)


def test_fault_in_existing_env_truncates_all_agents():
    module = pytest.importorskip("mpe2.simple_spread_v4")
    with pytest.raises(agentenv.EnvError, match="Pass its module's `parallel_env`"):
        agentenv.pettingzoo.parallel_env(module.env, backend=get_local_backend())
    with agentenv.pettingzoo.parallel_env(module.parallel_env, backend=get_local_backend()) as env:
        first, _ = env.reset(seed=0)
        observations, rewards, _, truncated, infos = env.step(
            dict.fromkeys(env.agents, "no action")
        )
        assert_same(observations, first)
        assert (env.agents, {*rewards.values()}, {*truncated.values()}) == ([], {0}, {True})
        assert "raised" in infos["agent_1"]["fault"]
        assert len(env.reset()[0]) == 3

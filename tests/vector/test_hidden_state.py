"""State outside an env's own attributes is restored exactly, or its loss is declared."""

import ctypes
import logging
import os
import secrets
import threading
import time
import uuid
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import RecordEpisodeStatistics

import agentenv
from bench.harness import hidden_state
from support.envs import ScriptedInfoEnv
from support.helpers import kill_process, make_vec, require_backend

pytestmark = pytest.mark.timeout(600)
CONTINUE, TERMINATE = 1, 0
CASES = [
    (location, has_thread) for location in hidden_state.LOCATIONS for has_thread in (False, True)
]


@pytest.fixture(scope="module")
def env_names(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hidden_state")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        yield hidden_state.write_env_modules(directory)


def step_all(envs, action):
    return envs.step(np.full(envs.num_envs, action))


def collect_levels(envs):
    """Return each env's levels in its next three episodes, or "fault" if it declares one."""
    results = [step_all(envs, action) for action in [TERMINATE, CONTINUE] * 3]
    has_fault = sum(info.get("_fault", np.zeros(envs.num_envs)) for *_, info in results)
    levels = np.array([result[0] for result in results[1::2]]).T.tolist()
    return ["fault" if fault else row for fault, row in zip(has_fault, levels, strict=True)]


def play_first_episodes(envs):
    envs.reset(seed=0)
    for action in [TERMINATE, CONTINUE] * 4:
        step_all(envs, action)


def overflow_journal(envs):
    envs.set_attr("padding", bytes(1 << 20))
    envs.set_attr("padding", None)


def run_until_checkpoint(envs):
    """Take both kinds of checkpoint, and then steps that reveal nothing."""
    envs.set_attr("step_seconds", 1.6)
    for _ in range(2):
        step_all(envs, CONTINUE)
    envs.set_attr("step_seconds", 0.0)
    for _ in range(10):
        step_all(envs, CONTINUE)


def kill_all(envs):
    for pid in {status.pid for status in envs.status()}:
        kill_process(pid)


def find_differences(cases, actual, expected):
    rows = zip(cases, actual, expected, strict=True)
    return {case: levels for case, levels, expected_levels in rows if levels != expected_levels}


@pytest.fixture(scope="module")
def reference(env_names):
    """The factories, and the levels that follow `play_first_episodes` without any checkpoint."""
    factories = [
        hidden_state.create_factory(env_names[location], has_thread=has_thread)
        for location, has_thread in CASES
    ]
    with make_vec(factories, seed=0, journal_mb=0) as envs:
        play_first_episodes(envs)
        return factories, collect_levels(envs)


def test_fork_load_and_recovery_are_exact_while_journal_is_whole(reference, tmp_path):
    factories, expected = reference
    with make_vec(factories, seed=0, run_dir=tmp_path / "run") as envs:
        play_first_episodes(envs)
        run_until_checkpoint(envs)
        envs.save(tmp_path / "save")
        with envs.fork(1) as copies:
            assert not find_differences(CASES, collect_levels(copies), expected)
        kill_all(envs)
        assert not find_differences(CASES, collect_levels(envs), expected)
    with agentenv.load_vec(tmp_path / "save") as envs:
        assert not find_differences(CASES, collect_levels(envs), expected)


def test_only_opaque_state_is_declared_after_journal_overflow(reference, tmp_path):
    factories, expected = reference
    opaque_cases = [case for case in CASES if case[0] in hidden_state.OPAQUE_LOCATIONS]

    def assert_declares_only(envs, cases):
        differences = find_differences(CASES, collect_levels(envs), expected)
        assert differences == dict.fromkeys(differences.keys() & cases, "fault")
        assert ("c_library", True) in differences  # So the journal did overflow.

    with make_vec(factories, seed=0, journal_mb=1, run_dir=tmp_path / "run") as envs:
        play_first_episodes(envs)
        overflow_journal(envs)
        run_until_checkpoint(envs)
        envs.save(tmp_path / "save")
        kill_all(envs)
        threaded_cases = [case for case in opaque_cases if case[1] or case[0] == "thread_stack"]
        assert_declares_only(envs, threaded_cases)
    with agentenv.load_vec(tmp_path / "save") as envs:
        assert_declares_only(envs, opaque_cases)


@pytest.mark.trainers
def test_copy_of_a_guest_keeps_numbas_generator(env_names):
    pytest.importorskip("numba")
    with make_vec(env_names["numba"], 1, journal_mb=1) as envs:
        play_first_episodes(envs)
        overflow_journal(envs)
        run_until_checkpoint(envs)
        with envs.fork(1) as copies:
            forked_levels = collect_levels(copies)
        with make_vec(env_names["numba"], 1) as reference_envs:
            play_first_episodes(reference_envs)
            kill_all(envs)
            assert collect_levels(envs) == forked_levels == collect_levels(reference_envs)


@pytest.mark.trainers
def test_replay_of_numbas_first_draw_is_exact(env_names):
    pytest.importorskip("numba")
    with make_vec(env_names["numba"], 2) as envs:
        envs.reset(seed=[0, 0])
        kill_process(envs.status()[0].pid)
        for _ in range(3):
            levels, *_, info = step_all(envs, 0)
            assert (levels[0], info) == (levels[1], {})


@pytest.mark.parametrize("backend", ["process", "sandbox"])
def test_envs_in_one_guest_still_share_a_global_after_load(env_names, backend, tmp_path):
    require_backend(backend)
    env_name = env_names["global_aliased_by_attribute"]
    with make_vec(env_name, 3, envs_per_sandbox=3, journal_mb=1, backend=backend) as envs:
        play_first_episodes(envs)
        overflow_journal(envs)
        envs.save(tmp_path / "save")
        with agentenv.load_vec(tmp_path / "save") as loaded_envs:
            assert collect_levels(loaded_envs) == collect_levels(envs)


def test_replay_from_the_start_repeats_the_draws_of_the_templates_imports(env_names, tmp_path):
    with make_vec(env_names["unseeded_module_generator"], 1) as envs:
        envs.set_attr("opaque", ctypes.c_int)  # It rules out a serialized state.
        envs.save(tmp_path / "save")
        expected = envs.reset(seed=0)[0]
    with agentenv.load_vec(tmp_path / "save") as envs:
        assert envs.reset(seed=0)[0] == expected
    with make_vec(env_names["unseeded_module_generator"], 1) as envs:
        assert envs.reset(seed=0)[0] != expected


def test_guests_have_their_own_streams_of_unseeded_module_generators(tmp_path, monkeypatch):
    (tmp_path / "module_generators.py").write_text("""if True:
        import random, numpy as np
        from agentenv_guest.envs.gridworld import GridWorld
        UNSEEDED = [np.random.default_rng(), np.random.RandomState()]
        SEEDED = [np.random.default_rng(1), np.random.RandomState(1), random.Random(1)]
        class Env(GridWorld):
            generator = random.Random()
            def draw(self):
                return [generator.random() for generator in (*UNSEEDED, self.generator, *SEEDED)]
    """)
    monkeypatch.syspath_prepend(tmp_path)
    with make_vec("module_generators:Env", 2) as envs:
        envs.reset()
        first_draws, second_draws = np.array(envs.call("draw"))
    assert (first_draws == second_draws).tolist() == [False] * 3 + [True] * 3


def test_save_keeps_a_value_from_the_clock_that_no_result_has_shown(tmp_path):
    def remember_time(env, action):
        first_time = vars(env).setdefault("first_time", time.time_ns())
        return {"answer": first_time} if action else {}

    with make_vec(partial(ScriptedInfoEnv, remember_time), 1) as envs:
        envs.reset(seed=0)
        envs.step([0])
        envs.save(tmp_path / "save")
        with agentenv.load_vec(tmp_path / "save") as loaded_envs:
            assert loaded_envs.step([1])[-1]["answer"] == envs.step([1])[-1]["answer"]


def test_save_names_the_state_that_it_cannot_capture(env_names, tmp_path, caplog):
    with make_vec(env_names["c_library"], 1, journal_mb=0) as envs:
        envs.reset(seed=0)
        with caplog.at_level(logging.WARNING, "agentenv"):
            envs.save(tmp_path / "save")
    assert "it uses ctypes" in caplog.text


INFO_SCRIPTS = {
    "packed": (lambda: {"action_mask": np.frombuffer(uuid.uuid4().bytes, np.uint8)}, True),
    "text": (lambda: {"nested": {"token": uuid.uuid4().hex}}, True),
    "beside_timing": (lambda: {"step_time": 0.1, "secret": time.time_ns()}, True),
    "packed_timing": (lambda: {"elapsedMs": time.time(), "score": 1}, False),
    "nested_timing": (lambda: {"stats": {"wall_time": time.time()}, "name": "a"}, False),
    "address": (lambda: {"handle": threading.Lock(), "list": [object()]}, False),
    "unused_id": (lambda: {"size": len(uuid.uuid4().hex)}, False),
    "unseen_urandom": (lambda: {"size": len(os.urandom(4))}, True),
    "unseen_secret": (lambda: {"size": len(secrets.token_bytes(4))}, True),
    "unseeded_generator": (lambda: {"answer": np.random.default_rng().random()}, False),
}


@pytest.mark.parametrize("autoreset_mode", ["NextStep", "SameStep"])
def test_replay_verifies_infos_except_timings(autoreset_mode):
    def create_env(create_info):
        env = ScriptedInfoEnv(lambda env, action: create_info() if action else {})
        return RecordEpisodeStatistics(gymnasium.wrappers.TimeLimit(env, 2))

    factories = [partial(create_env, create_info) for create_info, _ in INFO_SCRIPTS.values()]
    with make_vec(factories, autoreset_mode=autoreset_mode) as envs:
        envs.reset(seed=0)
        for action in (0, 1, 0):  # The second step ends the episode.
            step_all(envs, action)
        kill_all(envs)
        has_fault = step_all(envs, 0)[-1]["_fault"].tolist()
    expected = {name: is_declared for name, (_, is_declared) in INFO_SCRIPTS.items()}
    assert dict(zip(INFO_SCRIPTS, has_fault, strict=True)) == expected

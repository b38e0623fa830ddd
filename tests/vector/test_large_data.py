"""Replies that are large enough to be sent through a guest's shared reply buffer."""

from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import FrameReader, ProtocolError
from support.helpers import (
    assert_no_leaks,
    assert_same,
    assert_same_rollout,
    kill_process,
    make_vec,
)

IMAGE_SPACE = spaces.Box(0, 255, (200, 300, 3), np.uint8)
# Each value is an observation space, and a function that converts an image to an observation.
OBSERVATION_KINDS = {
    "array": (IMAGE_SPACE, lambda image: image),
    "flipped": (IMAGE_SPACE, lambda image: image[::-1]),
    "dict": (
        spaces.Dict(a=IMAGE_SPACE, b=spaces.Discrete(9)),
        lambda image: {"a": image[:, ::-1], "b": 3},
    ),
    "text": (spaces.Text(10**6), lambda image: "é" * (50_000 + 999 * int(image[0, 0, 0]))),
}


def create_env_class(observation_kind):
    space, convert_image = OBSERVATION_KINDS[observation_kind]
    image = np.zeros(IMAGE_SPACE.shape, np.uint8)  # Shared by all envs in one guest.

    class LargeObservationEnv(gymnasium.Env):
        observation_space, action_space = space, spaces.Discrete(2)

        def render(self):
            image[:] = self.np_random.integers(256, size=(200, 1, 1))
            return image

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return convert_image(self.render()), {}

        def step(self, action):
            return convert_image(self.render()), 1.0, self.np_random.random() < 0.1, False, {}

    return LargeObservationEnv


def create_reference(observation_kind, env_count):
    return SyncVectorEnv([create_env_class(observation_kind) for _ in range(env_count)])


def has_used_shared_buffer(envs):
    process_status = Path(f"/proc/{envs.status()[0].pid}/status").read_text()
    shared_memory_kib = int(process_status.partition("RssShmem:")[2].split()[0])
    return shared_memory_kib >= 50


@pytest.mark.parametrize(
    ("observation_kind", "envs_per_sandbox"),
    [("array", 1), ("array", 2), ("flipped", 1), ("dict", 1), ("text", 2)],
)
def test_large_observations_match_reference_after_kill_and_fork(observation_kind, envs_per_sandbox):
    reference, actions = create_reference(observation_kind, 2), np.zeros(2, np.int64)
    env_class = create_env_class(observation_kind)
    # 300 replies wrap the shared buffer's reply counter.
    step_count = 300 if observation_kind == "array" else 9
    with assert_no_leaks(), make_vec(env_class, 2, envs_per_sandbox=envs_per_sandbox) as envs:
        assert_same_rollout(envs, reference, step_count)
        assert has_used_shared_buffer(envs)
        kill_process(envs.status()[0].pid)
        assert_same(envs.step(actions), reference.step(actions))
        with envs.fork(1) as forks:
            for _ in range(3):
                expected = reference.step(actions)
                assert_same(envs.step(actions), expected)
                assert_same(forks.step(actions), expected)
            assert has_used_shared_buffer(envs) and has_used_shared_buffer(forks)
        assert envs.status()[0].restarts == 1


def test_reply_does_not_overwrite_unread_reply_in_shared_buffer():
    reference, actions = create_reference("array", 3), np.zeros(3, np.int64)
    with make_vec(create_env_class("array"), 3, envs_per_sandbox=3) as envs:
        assert_same_rollout(envs, reference, 2)
        for _ in range(5):
            for env_id in range(3):
                envs.send(actions[:1], [env_id])
            assert_same(envs.recv()[0], reference.step(actions)[0])


@pytest.mark.parametrize("copy_observations", [True, False])
def test_next_step_overwrites_observations_only_if_copying_is_disabled(copy_observations):
    with make_vec(create_env_class("array"), 2, copy_observations=copy_observations) as envs:
        assert_same_rollout(envs, create_reference("array", 2), 3)
        step_envs = partial(envs.step, np.zeros(2, np.int64))
        assert np.array_equal(step_envs()[0], step_envs()[0]) is not copy_observations


@pytest.mark.parametrize(("buffer_bytes", "frame_count"), [(0, 1), (100, 1), (1000, 2)])
def test_frame_reader_rejects_frame_that_shared_buffer_cannot_hold(buffer_bytes, frame_count):
    reader = FrameReader()
    reader.set_shared_buffer(memoryview(bytearray(buffer_bytes)))
    header = frames.pack_header(7, 1, 99 | frames.SHARED_BUFFER_FLAG)
    with pytest.raises(ProtocolError, match="shared buffer cannot hold"):
        reader.feed(header * frame_count)

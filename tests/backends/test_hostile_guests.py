"""Arbitrary bytes from a guest must not crash or block the host, or affect another env."""

import itertools

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentenv.scheduler.connection import RequestBatch
from agentenv_guest.protocol import frames
from support.envs import ScriptedInfoEnv, write_to_channel
from support.helpers import make_vec

REQUEST_ID = 77
values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 6) | st.text(max_size=3) | st.binary(max_size=9),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=5,
)
reply_fields = st.lists(st.tuples(st.integers(-1, 1), st.integers(0, 6), values), max_size=2)
packed_frames = st.builds(
    frames.pack_frame,
    st.sampled_from([0, 1, 2, REQUEST_ID, REQUEST_ID, REQUEST_ID, 78]),
    (reply_fields | values).map(msgpack.packb) | st.binary(max_size=9),
    st.binary(max_size=9) | st.binary(min_size=32, max_size=32),  # 32 bytes is the row size.
)
streams = st.lists(packed_frames | st.binary(max_size=20), min_size=1, max_size=3).map(b"".join)


@pytest.fixture(scope="module")
def envs():
    with make_vec(
        lambda: ScriptedInfoEnv(None), 2, step_timeout=0.3, max_restarts=99, journal_mb=0
    ) as envs:
        yield envs


@settings(max_examples=150)
@given(streams)
def test_arbitrary_bytes_during_step_do_not_affect_other_env(envs, stream):
    def write_stream(env, action):
        if action:
            write_to_channel(stream)
        return {}

    envs.reset(seed=0)
    envs.set_attr("script", [write_stream, lambda env, action: {}])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            RequestBatch, "_id_counter", itertools.repeat(REQUEST_ID - frames.FIRST_REQUEST_ID)
        )
        observations, *_ = envs.step(np.array([1, 5]))
    next_observations, *_ = envs.step(np.array([0, 6]))
    assert (observations[1], next_observations[1]) == (5, 6)
    assert envs.status()[1].restarts == 0

"""Tests of MiniWoB-v0 against the `miniwob` package's own env, and of the pixel wrappers."""

import random
import re
import shutil

import gymnasium
import numpy as np
import pytest

import agentenv
from agentenv.wrappers import Pixels, VectorPixels
from bench.tasks import write_offline_chromium_wrapper
from support.helpers import require_backend
from support.tasks import require_programs

miniwob = pytest.importorskip("miniwob")
get_raw_reward = pytest.importorskip("miniwob.reward").get_raw_reward


@pytest.fixture(scope="module", autouse=True)
def require_dependencies():
    require_backend("sandbox")
    require_programs("chromium-headless-shell")


def test_pixel_wrappers_give_images_and_take_discrete_actions():
    options = {"backend": "sandbox", "config": {"task": "click-test"}}
    with Pixels(agentenv.make("MiniWoB-v0", **options), (40, 52), (5, 7), ["noop"]) as env:
        initial_image, _ = env.reset(seed=3)
        assert initial_image in env.observation_space
        assert initial_image.shape == (52, 40, 3) and initial_image.std() > 10
        assert env.action_space.n == 36
        winning_action = next(action for action in range(35) if env.step(action)[1] == 1)
    envs = agentenv.make_vec("MiniWoB-v0", 2, autoreset_mode="same-step", **options)
    with envs:
        wrapped = VectorPixels(envs, (40, 52), (5, 7), ["noop"])
        assert (wrapped.reset(seed=[3, 3])[0] == initial_image).all()
        _, rewards, *_, info = wrapped.step(np.array([35, winning_action]))
        assert rewards.tolist() == [0, 1]
        assert info["final_obs"][1].shape == initial_image.shape


def test_miniwob_disables_goto_and_rejects_unknown_task():
    config = {"task": "click-button", "screenshot": False}
    with agentenv.make("MiniWoB-v0", backend="sandbox", config=config) as env:
        assert set(env.reset(seed=0)[0]) == {"goal", "url", "text"}
        assert "has no goto" in env.step("goto click-button.html")[0]["text"]
    with pytest.raises(agentenv.ScenarioError, match="Did you mean 'click-button'"):
        agentenv.make("MiniWoB-v0", config={"task": "click-buton"})


@pytest.mark.parametrize(
    "task", ["click-checkboxes", "click-link", "unicode-test", "scroll-text-2"]
)
def test_miniwob_matches_reference_goals_and_raw_rewards(task, monkeypatch, tmp_path):
    require_programs("chromium", "chromedriver")
    monkeypatch.setenv("MINIWOB_CHROME_BINARY", write_offline_chromium_wrapper(tmp_path))
    monkeypatch.setenv("MINIWOB_CHROMEDRIVER", shutil.which("chromedriver"))
    gymnasium.register_envs(miniwob)
    rng, rewards = random.Random(0), []
    with (
        gymnasium.make(f"miniwob/{task}-v1", reward_processor=get_raw_reward) as reference_env,
        agentenv.make("MiniWoB-v0", backend="sandbox", config={"task": task}) as env,
    ):
        for seed in range(6):
            observation, _ = reference_env.reset(seed=seed)
            assert env.reset(seed=seed)[0]["goal"] == observation["utterance"]
            targets = [
                element
                for element in observation["dom_elements"]
                if re.match("button|input|span", element["tag"])
            ]
            for target in rng.choices(targets, k=6):
                x = int(target["left"][0] + target["width"][0] / 2)
                y = int(target["top"][0] + target["height"][0] / 2)
                action = reference_env.unwrapped.create_action(
                    "CLICK_COORDS", coords=np.array([x, y])
                )
                expected = reference_env.step(action)[1:3]
                assert env.step(f"click {x} {y}")[1:3] == expected
                if expected[1]:
                    rewards.append(expected[0])
                    break
    assert rewards

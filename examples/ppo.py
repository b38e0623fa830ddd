"""PPO on `send` and `recv`, for envs with discrete actions. It prints a JSON line for each update.

\b
python examples/ppo.py CartPole-v1 --target-return 475 --save cartpole
python examples/ppo.py MiniWoB-v0 --config '{"task": "click-test", "max_steps": 2}' --grid 5 7
torchrun --nproc-per-node 2 examples/ppo.py GridWorld-v0
"""

import copy
import io
import json
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import click
import numpy as np
import torch
import torch.distributed as dist
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributions import Categorical

import agentenv

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
GAMMA, LAMBDA, CLIP, ENTROPY_BONUS = 0.98, 0.9, 0.2, 0.003
LEARNING_RATE, EPOCHS, MINIBATCHES = 1e-3, 8, 4
WINDOW = 100  # The number of recent episodes in the reported means.
FULL_STATE_DICT = StateDictOptions(full_state_dict=True)


class Mlp(nn.Module):
    def __init__(self, input_size: int, action_count: int) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(input_size, 64),
                nn.Tanh(),
                nn.Linear(64, 64),
                nn.Tanh(),
                nn.Linear(64, size),
            )
            for size in (action_count, 1)
        )

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        features = observations.flatten(1).float()
        return self.actor(features), self.critic(features).sum(1)


class Cnn(nn.Module):
    """Maps each 8 by 8 pixel cell to the logit of a click on it. All cells share the weights."""

    def __init__(self) -> None:
        super().__init__()
        sizes = [(3, 16), (16, 32), (32, 32)]
        self.body = nn.Sequential(
            *(nn.Sequential(nn.Conv2d(*size, 4, 2, 1), nn.ReLU()) for size in sizes)
        )
        self.actor, self.critic = nn.Conv2d(32, 1, 3, padding=1), nn.Linear(32, 1)

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        inverted = 1 - observations.permute(0, 3, 1, 2) / 255  # A white page is all zeros.
        features = self.body(4 * inverted)
        return self.actor(features).flatten(1), self.critic(features.mean((2, 3))).sum(1)


class Step(NamedTuple):
    observation: np.ndarray
    action: int
    log_prob: float
    value: float
    reward: float = 0.0
    advantage: float = 0.0


def compute_advantages(trajectory: list[Step], next_value: float) -> list[Step]:
    """Return the steps in reverse order, with their generalized advantage estimates."""
    steps, advantage = [], 0.0
    for step in reversed(trajectory):
        advantage = step.reward + GAMMA * next_value - step.value + GAMMA * LAMBDA * advantage
        next_value = step.value
        steps.append(step._replace(advantage=advantage))
    return steps


@torch.no_grad()
def sample_actions(policy: nn.Module, observations: np.ndarray) -> list[Step]:
    logits, values = policy(torch.as_tensor(observations))
    distribution = Categorical(logits=logits, validate_args=False)
    actions = distribution.sample()
    columns = actions.tolist(), distribution.log_prob(actions).tolist(), values.tolist()
    return list(map(Step, observations, *columns, strict=True))


def start_episodes(envs: Any, seed: int) -> dict[str, Any]:
    """Reset the envs, and return the per-env episode state that persists between rollouts."""
    observations, _ = envs.reset(seed=seed)
    count = envs.num_envs
    return {"observations": observations, "returns": [0.0] * count, "ended": [False] * count}


def collect_rollout(
    envs: Any, policy: nn.Module, episode_state: dict[str, Any], step_budget: int
) -> tuple[list[Step], list[tuple[float, bool]], int]:
    """Collect at least `step_budget` steps. Faster envs take more. All envs are idle on return.

    Returns:
        The training steps, each completed episode's return and success, and the fault count.
    """
    steps, episodes, fault_count = [], [], 0
    returns, ended = episode_state["returns"], episode_state["ended"]
    pending_steps = sample_actions(policy, episode_state["observations"])
    trajectories: list[list[Step]] = [[] for _ in pending_steps]
    ready_ids, in_flight = list(range(envs.num_envs)), 0
    while step_budget > 0 or in_flight:
        if step_budget > 0:
            envs.send(np.array([pending_steps[env_id].action for env_id in ready_ids]), ready_ids)
            in_flight += len(ready_ids)
        observations, rewards, terminated, truncated, info = envs.recv(-(-envs.num_envs // 2))
        ready_ids = info["env_id"].tolist()
        in_flight -= len(ready_ids)
        next_steps = sample_actions(policy, observations)
        faults = info.get("fault", [None] * len(ready_ids))  # An env may use this key too.
        faulted = [isinstance(fault, agentenv.DeclaredFault) for fault in faults]
        succeeded = info.get("success", info.get("is_success", [False] * len(ready_ids)))
        fault_count += sum(faulted)
        for row, env_id in enumerate(ready_ids):
            last_step, pending_steps[env_id] = pending_steps[env_id], next_steps[row]
            was_reset, ended[env_id] = ended[env_id], bool(terminated[row] or truncated[row])
            # The action caused neither an autoreset nor a fault, so both are dropped.
            if not (was_reset or faulted[row]):
                trajectories[env_id].append(last_step._replace(reward=float(rewards[row])))
                returns[env_id] += float(rewards[row])
                step_budget -= 1
                if ended[env_id]:
                    episodes.append((returns[env_id], bool(succeeded[row])))
            if ended[env_id]:
                # A fault is a truncation, which bootstraps from the last valid observation.
                bootstrap_value = 0.0 if terminated[row] else pending_steps[env_id].value
                steps += compute_advantages(trajectories[env_id], bootstrap_value)
                trajectories[env_id], returns[env_id] = [], 0.0
    for trajectory, pending_step in zip(trajectories, pending_steps, strict=True):
        steps += compute_advantages(trajectory, pending_step.value)
    episode_state["observations"] = np.stack([step.observation for step in pending_steps])
    return steps, episodes, fault_count


def update_model(model: nn.Module, optimizer: torch.optim.Optimizer, steps: list[Step]) -> None:
    columns = (torch.as_tensor(np.array(column)) for column in zip(*steps, strict=True))
    observations, actions, log_probs, values, _, advantages = columns
    targets = (values + advantages).float()
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(EPOCHS):
        # Ranks collect different numbers of steps, but FSDP needs equally many passes on each.
        for rows in torch.randperm(len(steps)).tensor_split(MINIBATCHES):
            logits, predicted = model(observations[rows])
            distribution = Categorical(logits=logits, validate_args=False)
            ratio = (distribution.log_prob(actions[rows]) - log_probs[rows]).exp()
            clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
            surrogate = torch.min(ratio * advantages[rows], clipped * advantages[rows])
            value_loss = nn.functional.smooth_l1_loss(predicted, targets[rows])
            optimizer.zero_grad()
            (value_loss - (surrogate + ENTROPY_BONUS * distribution.entropy()).mean()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()


def gather_from_ranks(value: Any) -> list[Any]:
    values = [value] * WORLD_SIZE
    if WORLD_SIZE > 1:
        dist.all_gather_object(values, value)
    return values


def print_json(**fields: Any) -> None:
    print(json.dumps(fields) + "\n", end="", flush=True)  # One write: ranks share stdout.


def open_envs(args: SimpleNamespace, save_path: Path | None) -> Any:
    if save_path and save_path.exists():
        envs = agentenv.load_vec(save_path, **args.options)
    else:
        options = {"config": args.config, "autoreset_mode": "next-step"} | args.options
        envs = agentenv.make_vec(args.env, args.envs, **options)
    if args.grid:
        return agentenv.wrappers.VectorPixels(envs, (8 * args.grid[0], 8 * args.grid[1]), args.grid)
    return envs


def train_policy(envs: Any, args: SimpleNamespace, save_path: Path | None) -> None:
    observation_space, action_space = envs.single_observation_space, envs.single_action_space
    if not (isinstance(observation_space, Box) and isinstance(action_space, Discrete)):
        raise click.UsageError(
            "expected a Box observation space (or --grid) and a Discrete action space, "
            f"got {observation_space} and {action_space}"
        )
    saved = envs.unwrapped.extra or {}
    first_seed = (args.seed * WORLD_SIZE + RANK) * envs.num_envs  # Env i gets first_seed + i.
    episode_state = saved.get("positions") or start_episodes(envs, first_seed)

    torch.manual_seed(args.seed)  # All ranks start from the same weights.
    policy = Cnn() if args.grid else Mlp(int(np.prod(observation_space.shape)), int(action_space.n))
    # Each pass of a sharded model is a collective, but ranks collect steps independently.
    # So the unsharded `policy` acts, and the sharded `model` learns.
    model = copy.deepcopy(policy)
    if WORLD_SIZE > 1:
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (WORLD_SIZE,)))
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, eps=1e-5)

    totals, recent_episodes = {"steps": 0, "episodes": 0, "faults": 0}, []
    # After a kill, the ranks' saves can differ by one update, so all load rank 0's learner.
    if learner := gather_from_ranks(saved.get("learner"))[0]:
        weights, optimizer_state, totals, recent_episodes = torch.load(
            io.BytesIO(learner), weights_only=True
        )
        policy.load_state_dict(weights)
        set_state_dict(
            model,
            optimizer,
            model_state_dict=weights,
            optim_state_dict=optimizer_state,
            options=FULL_STATE_DICT,
        )
    local_parameters = [
        tensor.to_local() if WORLD_SIZE > 1 else tensor for tensor in model.parameters()
    ]
    seeds = [status.seed for status in envs.unwrapped.status()]
    print_json(
        rank=RANK,
        seeds=seeds,
        parameters=sum(map(torch.numel, local_parameters)),
        from_step=totals["steps"],
    )

    while totals["steps"] < args.steps:
        # Reseeding at each update means that a save needs no generator state.
        torch.manual_seed(hash((first_seed, totals["steps"])))
        steps, episodes, fault_count = collect_rollout(envs, policy, episode_state, args.rollout)
        update_model(model, optimizer, steps)
        weights, optimizer_state = get_state_dict(model, optimizer, options=FULL_STATE_DICT)
        policy.load_state_dict(weights)
        reports = gather_from_ranks((len(steps), episodes, fault_count))
        for step_count, episodes, fault_count in reports:
            totals["steps"] += step_count
            totals["episodes"] += len(episodes)
            totals["faults"] += fault_count
        # Each rank's latest episodes get an equal share of the window.
        share = -(-WINDOW // WORLD_SIZE)
        latest = [episode for report in reports for episode in report[1][-share:]]
        recent_episodes = [*recent_episodes, *latest][-WINDOW:]
        if save_path:
            torch.save((weights, optimizer_state, totals, recent_episodes), buffer := io.BytesIO())
            envs.unwrapped.save(
                save_path, extra={"learner": buffer.getvalue(), "positions": episode_state}
            )
        mean_return, success = (
            np.mean(recent_episodes, 0).tolist() if recent_episodes else (None, None)
        )
        is_solved = len(recent_episodes) == WINDOW and (
            mean_return >= args.target_return or success >= args.target_success
        )
        if RANK == 0:
            print_json(**totals, mean_return=mean_return, success=success, solved=is_solved)
        if is_solved:
            return


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("env")
@click.option("--config", type=json.loads, default="{}", metavar="JSON", help="The env's config.")
@click.option("--options", type=json.loads, default="{}", metavar="JSON", help="make_vec options.")
@click.option(
    "--grid", type=(int, int), help="Columns and rows: train a CNN to click in a browser."
)
@click.option("--envs", type=click.IntRange(1), default=16, help="Envs per rank.")
@click.option("--rollout", type=click.IntRange(32), default=1024, help="Steps per update.")
@click.option("--steps", default=500_000, help="Stop after this many steps in total.")
@click.option("--target-return", default=float("inf"), help="Stop at this mean return.")
@click.option("--target-success", default=float("inf"), help="Stop at this success rate, 0 to 1.")
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--save", type=Path, metavar="DIRECTORY", help="Save here, and resume from here.")
def main(**arguments: Any) -> None:
    args = SimpleNamespace(**arguments)
    torch.set_num_threads(1)  # Leave the other cores to the envs.
    if WORLD_SIZE > 1:
        dist.init_process_group("gloo")
    save_path = args.save and args.save / f"rank-{RANK}.save"
    if save_path:
        args.save.mkdir(parents=True, exist_ok=True)
    envs = open_envs(args, save_path)
    with envs.unwrapped:
        train_policy(envs, args, save_path)
    if WORLD_SIZE > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

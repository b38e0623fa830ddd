"""Runs one iteration of PPO on an env with declared faults, and reads the learner's batch."""

import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.tune.registry import register_env

import agentenv
from support.outcome_envs import FaultingCorridorEnv, compute_corridor_advantage

GAMMA, LAMBDA = 0.9, 0.8


def describe_valid_rows(batch, module):
    """Return each row that counts in the loss, with the targets of an independent computation."""

    def get_value(*observation):
        observations = torch.tensor([observation], dtype=torch.float32)
        return module.compute_values({"obs": observations}).item()

    mask, rows = batch["loss_mask"].tolist(), []
    for index in filter(mask.__getitem__, range(len(mask))):
        observation = batch["obs"][index].tolist()
        chunk_step_count = mask.index(False, index) - index  # A masked row ends each chunk.
        advantage = compute_corridor_advantage(
            observation, get_value, GAMMA, LAMBDA, chunk_step_count
        )
        rows.append(
            {
                "observation": observation,
                "reward": batch["rewards"][index].item(),
                "target": batch["value_targets"][index].item(),
                "expected_target": advantage + get_value(*observation),
                "advantage": batch["advantages"][index].item(),
                "expected_advantage": advantage,
            }
        )
    return rows


def collect_learner_rows(as_vector, backend):
    rows = []

    class RecordingLearner(PPOTorchLearner):
        def compute_loss_for_module(self, *, module_id, batch, **arguments):
            rows.extend(describe_valid_rows(batch, self.module[module_id].unwrapped()))
            return super().compute_loss_for_module(module_id=module_id, batch=batch, **arguments)

    options = {"backend": backend, "max_restarts": 1000, "log_level": "error"}
    # Short fragments, so that some faults are the first step of an episode's chunk.
    config = PPOConfig().env_runners(
        num_env_runners=0, num_envs_per_env_runner=2, rollout_fragment_length=4
    )
    if as_vector:
        agentenv.register("Corridor-v0", FaultingCorridorEnv, **options)
        agentenv.rllib.share("Corridor-v0")
        config.env_runners(gym_env_vectorize_mode="vector_entry_point")
    else:
        register_env("Corridor-v0", lambda context: agentenv.make(FaultingCorridorEnv, **options))
    config.environment("Corridor-v0").debugging(seed=0).learners(learner_class=RecordingLearner)
    config.training(gamma=GAMMA, lambda_=LAMBDA, train_batch_size_per_learner=160, num_epochs=1)
    config.minibatch_size, config.shuffle_batch_per_epoch = None, False  # One batch, in order.
    algorithm = config.build_algo()
    metrics = algorithm.train()["env_runners"]
    algorithm.stop()
    return {
        "learner_rows": rows,
        "step_count": int(metrics["num_env_steps_sampled"]),
        "fault_count": int(metrics["num_faulted_episodes"]),
        "mean_return": float(metrics["episode_return_mean"]),
        "mean_length": float(metrics["episode_len_mean"]),
    }

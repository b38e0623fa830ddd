"""Runs one step of TRL's GRPO on a shell task: `python examples/trl_grpo.py [MODEL]`.

The model's chat template must support tools.
"""

import sys
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from agentenv.trl import EnvironmentFactory

TASK = Path(__file__).with_name("make-report")
# TRL appends the task's instruction, which `reset` returns, to this prompt.
prompt = [{"role": "user", "content": "Use the bash tool for this task.\n\n"}]

with (
    EnvironmentFactory("Shell-v0", config={"task": TASK}) as factory,
    tempfile.TemporaryDirectory() as output_directory,
):
    trainer = GRPOTrainer(
        model=sys.argv[1] if len(sys.argv) > 1 else "Qwen/Qwen2.5-0.5B-Instruct",
        train_dataset=Dataset.from_list([{"prompt": prompt, "task": TASK.name}]),
        environment_factory=factory,
        args=GRPOConfig(
            output_directory,
            max_steps=1,
            num_generations=8,
            per_device_train_batch_size=8,
            max_completion_length=256,
            max_tool_calling_iterations=3,
            use_cpu=not torch.cuda.is_available(),
            bf16=torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        ),
    )
    trainer.train()
    print("rewards:", [rollout.get_reward() for rollout in trainer.environments])

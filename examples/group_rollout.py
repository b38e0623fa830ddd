"""Samples a small language model in forks of one shell task, and computes each fork's advantage.

This is the sampling half of GRPO: `python examples/group_rollout.py [MODEL]`.
"""

import sys
from pathlib import Path

import numpy as np
from transformers import pipeline, set_seed

import agentenv

GROUP_SIZE, TURN_COUNT = 6, 2
MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING = {"max_new_tokens": 20, "do_sample": True, "temperature": 1.0}
# A model this small follows the answer format only with few-shot examples.
FEW_SHOT_PROMPT = [
    {"role": "system", "content": "You work in a Linux shell. Answer with one command."},
    {"role": "user", "content": "Create a directory named `logs`, and list it."},
    {"role": "assistant", "content": "mkdir logs && ls logs"},
    {"role": "user", "content": "Create an empty file named `a.txt` in `logs`."},
    {"role": "assistant", "content": "touch logs/a.txt"},
]

set_seed(0)
generator = pipeline("text-generation", MODEL, dtype="float32", batch_size=GROUP_SIZE)
generator.tokenizer.padding_side = "left"


def generate_commands(chats: list[list[dict[str, str]]]) -> list[str]:
    answers = generator(chats, return_full_text=False, **SAMPLING)
    return [answer[0]["generated_text"].strip().partition("\n")[0] for answer in answers]


with agentenv.make("Shell-v0", config={"task": Path(__file__).with_name("make-report")}) as env:
    instruction = env.reset(seed=0)[0]["output"]
    env.step("umask 077")  # Steps before the fork run once, and apply to the whole group.
    chats = [
        [*FEW_SHOT_PROMPT, {"role": "user", "content": instruction}] for _ in range(GROUP_SIZE)
    ]
    history, returns, faulted = [], np.zeros(GROUP_SIZE), np.zeros(GROUP_SIZE, bool)
    is_active = np.ones(GROUP_SIZE, bool)

    with env.fork(GROUP_SIZE) as group:
        for turn in range(TURN_COUNT + 1):
            commands = generate_commands(chats) if turn < TURN_COUNT else ["submit"] * GROUP_SIZE
            observations, rewards, terminated, truncated, info = group.step(commands)
            returns += rewards * is_active
            faulted |= is_active & info.get("_fault", False)
            is_active &= ~(terminated | truncated)
            history.append(commands)
            for chat, command, output in zip(chats, commands, observations["output"], strict=True):
                chat.append({"role": "assistant", "content": command})
                chat.append({"role": "user", "content": f"{output[:200]}\n{instruction}"})

# A fault is not the model's failure, so its advantage is 0 and the baseline excludes it.
valid_returns = np.ma.masked_array(returns, faulted)
advantages = ((valid_returns - valid_returns.mean()) / (valid_returns.std() + 1e-4)).filled(0)
for index, commands in enumerate(zip(*history[:TURN_COUNT], strict=True)):
    print(f"reward {returns[index]:.2f}, advantage {advantages[index]:+.2f}: {commands!r}")

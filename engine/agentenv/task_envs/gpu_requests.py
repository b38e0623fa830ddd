"""Compares the GPUs that a Harbor task requests with those that the user allows."""

import re
from collections.abc import Sequence

from agentenv.backends import gpus
from agentenv.scenario.files import make_file_error
from agentenv.scenario.model import Options
from agentenv.task_envs.harbor_tasks import HarborTask


def list_allowed_models(options: Options) -> list[str]:
    """Return the model name of each GPU in `options.gpus`."""
    if not options.gpus:
        return []
    return [gpu.model for gpu in gpus.query_driver().select_gpus(options.gpus)]


def count_requested_gpus(task: HarborTask) -> int:
    environments = (task.environment, *task.separate_verifiers.values())
    return max(environment.settings.gpus for environment in environments)


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))


def find_rejected_model(gpu_types: Sequence[str] | None, models: Sequence[str]) -> str | None:
    """Return the first of `models` that is none of `gpu_types`. Without types, all are accepted."""
    for model in models if gpu_types else ():
        # Whole words are compared, so that "A10" does not accept an A100.
        if not any(_split_words(name) <= _split_words(model) for name in gpu_types or ()):
            return model
    return None


def check_gpu_request(task: HarborTask, models: Sequence[str], gpus_per_guest: int) -> None:
    """Raise ScenarioError unless any `gpus_per_guest` of the GPUs in `models` satisfy `task`."""
    requested_count = count_requested_gpus(task)
    request = f"the task requests GPUs (environment.gpus = {requested_count})"
    if requested_count > len(models):
        raise make_file_error(
            task.directory,
            f"{request}, but the option `gpus` allows {len(models)}. "
            'Set it to "all" or to a list of indices.',
        )
    if requested_count > gpus_per_guest:
        raise make_file_error(
            task.directory, f"{request}, but gpus_per_sandbox is {gpus_per_guest}. Raise it."
        )
    for settings, *_ in (task.environment, *task.separate_verifiers.values()):
        if settings.gpus and (model := find_rejected_model(settings.gpu_types, models)):
            raise make_file_error(
                task.directory,
                f"the task accepts the GPU types {settings.gpu_types}, but the option `gpus` "
                f"includes {model!r}.",
            )

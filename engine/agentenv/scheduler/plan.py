"""Converts the arguments of `make_vec` into env groups that a manager can start."""

import operator
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec

from agentenv.backends.limits import GuestLimits
from agentenv.errors import ScenarioError
from agentenv.images.assets import GuestAssets
from agentenv.images.profiles import TASK_PROFILE, GuestProfile
from agentenv.network.env_vars import get_network_env_vars
from agentenv.network.service_broker import ServiceBroker
from agentenv.scenario import files
from agentenv.scenario.model import Options, merge_options, validate_model
from agentenv.scheduler import env_ids, module_settings
from agentenv.scheduler.env_code import EnvCode
from agentenv.task_envs import spec_builder
from agentenv.task_envs.catalog import TaskCatalog
from agentenv.task_envs.plan import TaskEnvPlan, plan_task_env
from agentenv.utils.text import format_suggestion
from agentenv_guest.tasks import ENTRY_POINTS as TASK_ENVS
from agentenv_guest.tasks import RESERVED_PROCESSES

_INHERITED_ENV_VARS = (
    "LANG", "LANGUAGE", "TZ", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONHASHSEED", "PYTHONUTF8",
    "MUJOCO_GL", "PYOPENGL_PLATFORM", "MPLBACKEND", "SDL_VIDEODRIVER", "SDL_AUDIODRIVER",
    "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE",
)  # fmt: skip
_THREAD_COUNT_ENV_VARS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_DEFAULT_MEMORY_MB = 1024
_DEFAULT_GPU_MEMORY_MB = 4096  # CUDA's libraries need host memory too.
_DEFAULT_MEMORY_MB_PER_EXTRA_ENV = 16


def get_host_env_vars() -> dict[str, str]:
    """Return the guest environment variables whose values depend on the guest's host."""
    search_path = f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin"
    return {"HOME": os.path.expanduser("~"), "PATH": search_path}


@dataclass(frozen=True)
class EnvGroup:
    """Envs with the same options: one environment of a scenario, or all of a `make_vec` call."""

    id: str
    count: int
    options: Options
    pickled_factories: list[bytes]  # One per env, or one shared by all.
    code: str = ""  # The scenario's `env` value. Groups with equal values can share a template.
    source_directories: tuple[str, ...] = ()
    assets: GuestAssets = GuestAssets()  # noqa: RUF009
    task_env_plan: TaskEnvPlan | None = None  # Set for a task env until its images are built.
    service_broker: ServiceBroker | None = None  # Connects the group to its team's services.
    task_count: int = 0  # Known once the images are built.
    task_catalog: TaskCatalog | None = None  # Set for a shell, unless it runs on a cluster.
    # Whether a task is disabled after repeated faults, provided that another task remains.
    can_disable_tasks: bool = True
    module_settings: bytes = b""  # The trainer's globals of the env's own modules, pickled.
    template_seed: int | None = None  # Set by a save, so that imports draw the same numbers.

    @property
    def profile(self) -> GuestProfile:
        return self.assets.profile

    @property
    def is_shell(self) -> bool:
        """Whether this is a group of `Shell-v0`, whose images are not yet built."""
        return self.task_env_plan is not None and self.task_env_plan.env_id == "Shell-v0"

    @property
    def needs_egress(self) -> bool:
        """Whether the guests need an egress listener.

        Task guests always do: a grader's connection attempts are recorded even if all are denied.
        """
        return self.profile.runs_containers or bool(
            self.service_broker or self.options.get_network_policies()[0]
        )

    def build_images(self) -> EnvGroup:
        """Return the group with the images built that a task env needs in order to start."""
        if self.task_env_plan is None:
            return self
        pickled_factory, assets, task_count, task_catalog = spec_builder.build_spec(
            self.task_env_plan, self.options, self.get_limits()
        )
        return replace(
            self,
            pickled_factories=[pickled_factory],
            assets=assets,
            task_count=task_count,
            task_catalog=task_catalog,
            task_env_plan=None,
        )

    @property
    def envs_per_guest(self) -> int:
        return min(self.options.envs_per_sandbox, self.count)

    @property
    def guest_count(self) -> int:
        return -(-self.count // self.envs_per_guest)

    def get_pickled_factory(self, index: int) -> bytes:
        return self.pickled_factories[index % len(self.pickled_factories)]

    def get_limits(self) -> GuestLimits:
        options = self.options
        extra_env_count = self.envs_per_guest - 1
        default_memory_mb = _DEFAULT_GPU_MEMORY_MB if options.gpus else _DEFAULT_MEMORY_MB
        default_memory_mb += _DEFAULT_MEMORY_MB_PER_EXTRA_ENV * extra_env_count
        limits = GuestLimits(
            (options.memory_mb or default_memory_mb) << 20,
            options.disk_mb << 20,
            options.max_processes,
            options.vcpu_count,
            cpu_limit=options.cpu_limit,
            cpus=tuple(options.cpus),
        )
        if not self.profile.runs_containers:
            return limits
        return replace(
            limits,
            max_processes=options.max_processes + RESERVED_PROCESSES,
            protects_agent=True,
        )

    def to_record(self) -> dict[str, Any]:
        """Return a JSON-compatible description, without `env_vars` values, which may be secrets."""
        return self.options.model_dump(mode="json", exclude={"env_vars", "config"}) | {
            "id": self.id,
            "env": self.code or self.id,
            "count": self.count,
            "guests": self.guest_count,
            "memory_mb": self.get_limits().memory_bytes >> 20,
            "config": {key: repr(value)[:1000] for key, value in self.options.config.items()},
            "env_vars": sorted(self.options.env_vars),
        }

    def get_env_vars(self) -> dict[str, str]:
        """Return the environment variables of the group's guests."""
        inherited_env_vars = {
            name: value
            for name, value in os.environ.items()
            if name in _INHERITED_ENV_VARS or name.startswith("LC_")
        }
        policy = self.options.get_network_policies()[0]
        configured_env_vars = self.options.env_vars
        if policy:
            proxy_env_vars = get_network_env_vars(policy, configured_env_vars)
            configured_env_vars = proxy_env_vars | configured_env_vars
        return {
            **get_host_env_vars(),
            "PYTHONHASHSEED": "0",  # Keeps set iteration order equal across template restarts.
            "PYTHONUNBUFFERED": "1",  # Preserves output that was printed just before a crash.
            "PYTHONDONTWRITEBYTECODE": "1",  # Bytecode files would be copied out as artifacts.
            **dict.fromkeys(_THREAD_COUNT_ENV_VARS, str(self.options.vcpu_count)),
            **inherited_env_vars,
            # For a task, these apply to its container and not to the guest agent.
            **(configured_env_vars if self.profile.runs_user_code else {}),
        }


def _pickle_factory(source: Any, config: Mapping[str, Any], env_code: EnvCode) -> bytes:
    try:
        return env_code.pickle_factory(source, config)
    except Exception as error:
        raise ScenarioError(
            "the env's factory and config must be pickled for its guests, but pickling failed: "
            f"{error}"
        ) from error


def _validate_env_count(num_envs: Any) -> int:
    if isinstance(num_envs, bool) or not hasattr(num_envs, "__index__") or num_envs < 1:
        raise ScenarioError(f"num_envs: expected an integer of at least 1, got {num_envs!r}.")
    return operator.index(num_envs)


def _create_group(
    group_id: str,
    count: int,
    options: Options,
    sources: Sequence[Any],
    error_prefix: str = "",
    base_directory: Path | None = None,
) -> EnvGroup:
    """Create a group from `sources`: env ids, specs or factories, one per env or one for all."""
    options.check_gpu_options(error_prefix)
    if isinstance(sources[0], str) and sources[0] in TASK_ENVS:
        task_env_plan, options = plan_task_env(sources[0], options, base_directory, error_prefix)
        return EnvGroup(
            group_id,
            count,
            options,
            [],
            assets=GuestAssets(profile=TASK_PROFILE),
            task_env_plan=task_env_plan,
        )
    if options.image:
        raise ScenarioError(f"{error_prefix}image: only {', '.join(TASK_ENVS)} run on an image.")
    env_code = EnvCode()
    distinct_sources = {id(source): source for source in sources}
    pickled_by_id = {
        source_id: _pickle_factory(source, options.config, env_code)
        for source_id, source in distinct_sources.items()
    }
    pickled_factories = [pickled_by_id[id(source)] for source in sources]
    mounts = tuple(
        (mount_point, str(path.resolve())) for mount_point, path in options.mounts.items()
    )
    group = EnvGroup(group_id, count, options, pickled_factories, assets=GuestAssets(mounts))
    env_code.warn_of_withheld_env_vars(group.get_env_vars())
    return replace(group, module_settings=module_settings.pickle_settings(env_code.list_modules()))


def load_scenario_groups(path: Path, keywords: Mapping[str, Any]) -> list[EnvGroup]:
    """Return one group per environment in a scenario file, without building task envs' images."""
    groups = []
    for index, entry in enumerate(files.load_environments(path, keywords)):
        source_directories = env_ids.get_source_directories(
            entry.env, [str(path.absolute().parent)]
        )
        error_prefix = f"{path}: environments[{index}]."
        source = env_ids.resolve_env_id(entry.env, entry.config, source_directories, error_prefix)
        group = _create_group(
            entry.id, entry.count, entry, [source], error_prefix, path.absolute().parent
        )
        groups.append(replace(group, code=entry.env, source_directories=tuple(source_directories)))
    return groups


def select_group(groups: list[EnvGroup], group_id: str, path: Path) -> EnvGroup:
    """Return the group with id `group_id`, or raise ScenarioError. `path` is for the message."""
    groups_by_id = {group.id: group for group in groups}
    if group_id not in groups_by_id:
        hint = (
            format_suggestion(group_id, groups_by_id)
            or f" It has {', '.join(map(repr, groups_by_id))}."
        )
        raise ScenarioError(f"{path}: no environment has the id {group_id!r}.{hint}")
    return groups_by_id[group_id]


def is_task_directory(target: Any) -> bool:
    return isinstance(target, os.PathLike) and os.path.isdir(os.path.expanduser(target))


def is_scenario_file(target: Any) -> bool:
    if isinstance(target, os.PathLike):
        return not is_task_directory(target)
    return isinstance(target, str) and target.lower().endswith(files.SUFFIXES)


def _plan_scenario_file(
    path: Path, count: int | None, keywords: dict[str, Any], first_only: bool
) -> list[EnvGroup]:
    group_id = keywords.pop("id", None)
    groups = load_scenario_groups(path.expanduser(), keywords)
    if group_id is not None:
        groups = [select_group(groups, group_id, path)]
    if count is None:
        return groups
    if len(groups) > 1 and not first_only:
        raise ScenarioError(f"{path} has several environments, so num_envs also needs `id=`.")
    return [replace(groups[0], count=count)]


def plan_groups(
    target: Any, num_envs: Any, keywords: dict[str, Any], first_only: bool = False
) -> list[EnvGroup]:
    """Return the groups that `target` describes, building task envs' images if necessary.

    Args:
        target: An env id, an `EnvSpec`, a factory, a list of factories, a scenario file, a task
            directory, or a dict with the key "config_file".
        num_envs: The number of envs, or None for the target's default.
        keywords: Options, which override those in a scenario file.
        first_only: If `num_envs` is given and the scenario file has several environments, select
            the first instead of raising an error.

    Raises:
        ScenarioError: An argument or the scenario file is invalid.
    """
    groups = plan_unbuilt_groups(target, num_envs, keywords, first_only)
    return [group.build_images() for group in groups]


def plan_unbuilt_groups(
    target: Any, num_envs: Any, keywords: dict[str, Any], first_only: bool = False
) -> list[EnvGroup]:
    """Return the same groups as `plan_groups`, without building any image."""
    if isinstance(target, Mapping):
        if "config_file" not in target:
            raise ScenarioError(f"a dict needs the key 'config_file', got {list(target)}.")
        keywords = merge_options(target, keywords)
        target = Path(keywords.pop("config_file"))
    if is_task_directory(target):
        target, keywords = "Shell-v0", merge_options(keywords, {"config": {"task": target}})
    count = None if num_envs is None else _validate_env_count(num_envs)
    if is_scenario_file(target):
        return _plan_scenario_file(Path(target), count, dict(keywords), first_only)

    options = validate_model(Options, keywords)
    if isinstance(target, str):
        source_directories = env_ids.get_source_directories(target, [])
        source = env_ids.resolve_env_id(target, options.config, source_directories, "")
        group = _create_group(target, count or 1, options, [source])
        return [replace(group, source_directories=tuple(source_directories))]
    if callable(target) or isinstance(target, EnvSpec):
        return [_create_group("env", count or 1, options, [target])]
    if not (isinstance(target, Sequence) and target and all(map(callable, target))):
        raise ScenarioError(
            "expected an env id, a scenario file, an env factory, or a list of "
            f"env factories, got {target!r:.100}."
        )
    if count not in (None, len(target)):
        raise ScenarioError(f"expected {count} factories, one for each env, got {len(target)}.")
    return [_create_group("env", len(target), options, target)]

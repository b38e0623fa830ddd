"""Validates a task env's config and derives its requirements, without building any image.

The keys of `details` and `settings` are stored in saves, so they cannot be renamed.
"""

import importlib.util
import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from agentenv.errors import BackendError, ScenarioError
from agentenv.images.sources import ImageSource
from agentenv.scenario.files import make_file_error
from agentenv.scenario.model import Options, validate_model
from agentenv.task_envs import gpu_requests, harbor_tasks
from agentenv.task_envs.compose.project import ComposeProject
from agentenv.task_envs.compose.specs import get_max_start_seconds
from agentenv.task_envs.config import (
    BrowserConfig,
    MiniWobConfig,
    RestApiConfig,
    RestApiTaskConfig,
    ShellConfig,
    TaskEnvConfig,
    WebBrowserConfig,
)
from agentenv.task_envs.harbor_tasks import HarborEnvironment, HarborTask
from agentenv.utils.text import escape_controls, format_suggestion
from agentenv_guest.tasks.harbor.steps import SETUP_TIMEOUT, HealthCheck

logger = logging.getLogger("agentenv")
_STEP_TIMEOUT_MARGIN = 60.0
_ACTION_TIMEOUT_KEYS = {"command_timeout", "request_timeout", "timeout"}
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
# The sizes that the miniwob package uses: the window, and the task area within it.
_MINIWOB_SIZES = ((500, 320), (160, 210))
_MINIWOB_FLIGHT_SIZES = ((600, 800), (375, 667))


class TaskPlan(NamedTuple):
    name: str
    # A Path here or in `TaskEnvPlan.settings` is a host directory to mount in the guest.
    details: dict[str, Any]
    image: ImageSource | None = None
    files: Path | None = None
    env_vars: dict[str, str] | None = None
    user: str | None = None
    working_directory: str | None = None
    needs_multiple_users: bool = False
    keeps_image: bool = False  # Whether the `image` option does not replace `image`.
    separate_verifiers: dict[int, TaskPlan] | None = None  # By the index of a Harbor step.
    compose: ComposeProject | None = None
    max_gpus: int | None = None  # As in `ContainerSpec`.


@dataclass
class TaskEnvPlan:
    """A validated task env, which `spec_builder` turns into a `TaskEnvSpec`.

    Attributes:
        max_step_seconds: The longest step that the env's own timeouts allow.
        default_options: Values for the options that the user has not set.
        directories: The value of a shell's `config.task`.
        overrides_resources: Whether a task may run with less memory or disk than it requests.
        has_default_step_timeout: Whether the user has not set `step_timeout`.
        set_aside: The reason why each excluded task was excluded, by task name.
        gpu_models: For a shell, the model name of each GPU that the `gpus` option allows.
    """

    tasks: list[TaskPlan]
    settings: dict[str, Any]
    max_steps: int | None
    max_step_seconds: float
    default_options: dict[str, Any] = field(default_factory=dict)
    allowed_domains: list[str] = field(default_factory=list)
    directories: list[Path] = field(default_factory=list)
    set_aside: dict[str, str] = field(default_factory=dict)
    env_id: str = ""
    overrides_resources: bool = False
    has_default_step_timeout: bool = True
    task_variables: dict[str, str] = field(default_factory=dict)
    gpu_models: list[str] = field(default_factory=list)

    def set_task_aside(self, task_name: str, reason: str) -> None:
        self.set_aside[task_name] = reason
        logger.error("task %r is set aside: %s", task_name, reason)


def _plan_harbor_container(task: HarborTask, environment: HarborEnvironment) -> TaskPlan:
    return TaskPlan(
        name=task.name,
        details={"folder": task.directory},
        image=environment.image_source,
        files=environment.files,
        env_vars=environment.settings.env,
        working_directory=environment.settings.workdir,
        keeps_image=environment.has_tests,
        compose=environment.compose,
        max_gpus=environment.settings.gpus,
    )


def plan_harbor_task(task: HarborTask) -> TaskPlan:
    plan = _plan_harbor_container(task, task.environment)
    details: dict[str, Any] = {
        "steps": task.steps,
        "health_check": task.health_check,
        "reward_strategy": task.reward_strategy,
    }
    if servers := task.environment.settings.mcp_servers:
        details["mcp_servers"] = [server.model_dump() for server in servers]
    return plan._replace(
        details=plan.details | details,
        user=task.steps[0].agent_user,
        needs_multiple_users=task.needs_multiple_users(),
        separate_verifiers={
            index: _plan_harbor_container(task, environment)
            for index, environment in task.separate_verifiers.items()
        },
    )


def _get_max_health_check_seconds(check: HealthCheck | None) -> float:
    if check is None:
        return 0.0
    attempt_seconds = check.timeout + max(check.interval, check.start_interval)
    return check.start_period + (check.retries + 2) * attempt_seconds


def _get_max_grading_seconds(task: HarborTask) -> float:
    """Return the duration of the longest grading that the task's own timeouts allow."""
    trial_seconds, solution_seconds = _get_max_health_check_seconds(task.health_check), 0.0
    for environment in (task.environment, *task.separate_verifiers.values()):
        trial_seconds += get_max_start_seconds(environment.compose) if environment.compose else 0
    for step in task.steps:
        trial_seconds += step.grader_timeout + _get_max_health_check_seconds(step.health_check)
        trial_seconds += sum(command.timeout for command in step.collect_commands)
        trial_seconds += SETUP_TIMEOUT if step.name else 0
        solution_seconds += step.solution.timeout if step.solution else 0
    # There are two control runs, with and without the solution. One that fails is repeated once.
    return trial_seconds + 2 * (2 * trial_seconds + solution_seconds)


def get_step_timeout(task: HarborTask, command_timeout: float) -> float:
    """Return the default `step_timeout` of an env that has only `task`."""
    return command_timeout + _get_max_grading_seconds(task) + _STEP_TIMEOUT_MARGIN


def check_resources(task: HarborTask, limits: Mapping[str, int]) -> None:
    """Raise ScenarioError if `task` requests more than `limits`, whose keys are option names."""
    for key, requested_mb in task.get_requested_resources().items():
        if requested_mb > limits.get(key, requested_mb):
            raise make_file_error(
                task.directory,
                f"the task requests {key}={requested_mb}, but its guests have {limits[key]}. "
                f"Raise {key}, or set config.override_resources to run it with less.",
            )


def _plan_shell(config: ShellConfig, options: Options) -> TaskEnvPlan:
    settings = config.model_dump(include={"command_timeout", "max_output", "unprotected_paths"})
    max_steps = config.max_steps if config.task or "max_steps" in config.model_fields_set else None
    plan = TaskEnvPlan([TaskPlan("free", {})], settings, max_steps, config.command_timeout)
    plan.overrides_resources = config.override_resources
    plan.gpu_models = gpu_requests.list_allowed_models(options)
    if config.task is None:
        return plan
    has_gpu_count = "gpus_per_sandbox" in options.model_fields_set
    max_gpus = options.gpus_per_sandbox if has_gpu_count else len(plan.gpu_models)
    plan.task_variables = config.task_variables
    tasks, errors = harbor_tasks.read_tasks(
        config.task,
        options.env_vars | config.task_variables,
        lambda task: gpu_requests.check_gpu_request(task, plan.gpu_models, max_gpus),
    )
    plan.default_options["gpus_per_sandbox"] = max(
        1, *map(gpu_requests.count_requested_gpus, tasks)
    )
    explicit_limits = options.model_dump(
        include={"memory_mb", "disk_mb"}, exclude_unset=True, exclude_none=True
    )
    for task in tasks:
        check_resources(task, {} if config.override_resources else explicit_limits)
        for key, requested_mb in task.get_requested_resources().items():
            if requested_mb:
                plan.default_options[key] = max(plan.default_options.get(key, 1024), requested_mb)
    plan.tasks = [plan_harbor_task(task) for task in tasks]
    plan.max_step_seconds += max(map(_get_max_grading_seconds, tasks))
    plan.directories = config.task
    for task_name, error in errors.items():
        plan.set_task_aside(task_name, error)
    return plan


def _plan_rest_api(config: RestApiConfig, options: Options) -> TaskEnvPlan:
    if bool(config.grader) == bool(config.tasks):
        raise ScenarioError("config: expected either a grader, or tasks that each have a grader.")
    task_configs = config.tasks or {
        "task": RestApiTaskConfig(goal=config.goal, grader=config.grader or "")
    }
    working_directory = "/srv" if config.files and not options.image else None
    tasks = [
        TaskPlan(name, task.model_dump(), files=config.files, working_directory=working_directory)
        for name, task in task_configs.items()
    ]
    settings = config.model_dump(exclude={"files", "tasks"})
    max_step_seconds = 2 * (config.request_timeout + config.grader_timeout + config.ready_timeout)
    return TaskEnvPlan(tasks, settings, config.max_steps, max_step_seconds)


def _plan_browser(
    config: BrowserConfig, options: Options, tasks: list[TaskPlan], **extra_settings: Any
) -> TaskEnvPlan:
    if options.gpus:
        raise ScenarioError("gpus: a browser env renders without a GPU, so remove this option.")
    # The Debian package of each required program. The browser comes first.
    packages = {"chromium-headless-shell": "chromium-headless-shell"}
    if not config.headless:
        packages = {"chromium": "chromium", "Xvfb": "xvfb"}
    if not options.image:
        for program, package in packages.items():
            if not shutil.which(program, path=_SYSTEM_PATH):
                raise BackendError(f"{program} is missing: run `sudo apt install {package}`")
    settings = config.model_dump(include={"timeout", "screenshot", "headless"}) | extra_settings
    settings |= {"program": next(iter(packages)), "start_timeout": options.start_timeout}
    max_step_seconds = 4 * config.timeout + options.start_timeout  # A step may relaunch Chromium.
    return TaskEnvPlan(tasks, settings, config.max_steps, max_step_seconds)


def _plan_web_browser(config: WebBrowserConfig, options: Options) -> TaskEnvPlan:
    start_url = config.start_url or (config.site and "/")
    if start_url and not config.site and not start_url.lower().startswith(("http://", "https://")):
        raise ScenarioError(f"config.start_url: expected an http or https URL, got {start_url!r}.")
    plan = _plan_browser(
        config,
        options,
        [TaskPlan("task", {})],
        start_url=start_url,
        site=config.site,
        goal=config.goal,
        success=list(config.success.model_dump(exclude_none=True).items()),
        viewport_size=config.viewport_size,
        screenshot_size=config.viewport_size,
    )
    plan.allowed_domains = config.allowed_domains
    if start_url and not (
        config.site or config.allowed_domains or options.get_network_policies()[0]
    ):
        logger.warning("start_url will not load: list its host in allowed_domains")
    return plan


def _plan_miniwob(config: MiniWobConfig, options: Options) -> TaskEnvPlan:
    if not ((package := importlib.util.find_spec("miniwob")) and package.origin):
        raise BackendError("MiniWoB-v0 needs the miniwob package: run `pip install miniwob`")
    site = Path(package.origin).with_name("html")
    pages = {path.stem: path for path in site.glob("miniwob/*.html")}
    pages |= {f"flight.{path.parent.name}": path for path in site.glob("flight/*/wrapper.html")}
    names = [name.removeprefix("miniwob/").removesuffix("-v1") for name in config.task]
    for name in names:
        if name not in pages:
            raise ScenarioError(
                f"config.task: MiniWoB has no task {name!r}.{format_suggestion(name, pages)}"
            )
    has_flight_task = any(name.startswith("flight.") for name in names)
    window_size, task_size = _MINIWOB_FLIGHT_SIZES if has_flight_task else _MINIWOB_SIZES
    tasks = [TaskPlan(name, {"page": f"/{pages[name].relative_to(site)}"}) for name in names]
    return _plan_browser(
        config, options, tasks, site=site, viewport_size=window_size, screenshot_size=task_size
    )


_PLANNERS: dict[str, tuple[type[TaskEnvConfig], Callable[[Any, Options], TaskEnvPlan]]] = {
    "Shell-v0": (ShellConfig, _plan_shell),
    "RestAPI-v0": (RestApiConfig, _plan_rest_api),
    "WebBrowser-v0": (WebBrowserConfig, _plan_web_browser),
    "MiniWoB-v0": (MiniWobConfig, _plan_miniwob),
}


def plan_task_env(
    env_id: str, options: Options, base_directory: Path | None, error_prefix: str
) -> tuple[TaskEnvPlan, Options]:
    """Return the env's plan, and `options` with the env's defaults applied.

    Paths in `options.config` are relative to `base_directory`.
    """
    model, create_plan = _PLANNERS[env_id]
    config = validate_model(model, options.config, f"{error_prefix}config.", base_directory)
    if "step_timeout" in options.model_fields_set:
        # A slow action must time out in the guest, before the host declares a fault.
        unset_keys = _ACTION_TIMEOUT_KEYS & (model.model_fields.keys() - config.model_fields_set)
        timeouts = {key: min(getattr(config, key), options.step_timeout / 2) for key in unset_keys}
        config = config.model_copy(update=timeouts)
    try:
        plan = create_plan(config, options)
    except ScenarioError as error:
        raise ScenarioError(escape_controls(f"{error_prefix}{error}")) from None
    plan.env_id = env_id
    plan.settings |= config.model_dump(include={"episode_timeout"}, exclude_unset=True)
    plan.has_default_step_timeout = "step_timeout" not in options.model_fields_set
    defaults = plan.default_options | {"step_timeout": plan.max_step_seconds + _STEP_TIMEOUT_MARGIN}
    set_keys = {key for key in options.model_fields_set if getattr(options, key) is not None}
    update = {key: value for key, value in defaults.items() if key not in set_keys}
    update["allowed_domains"] = [*options.allowed_domains, *plan.allowed_domains]
    update["envs_per_sandbox"] = 1
    return plan, options.model_copy(update=update)

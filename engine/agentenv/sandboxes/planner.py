"""Turns a sandbox's options into its image, its guest's template and its spec."""

import itertools
import math
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import anyio.to_thread
from anyio.abc import TaskGroup

from agentenv.backends.base import Template, TemplateSpec
from agentenv.backends.channel import GuestException, GuestLost
from agentenv.backends.gpus import divide_gpus
from agentenv.backends.limits import GuestLimits
from agentenv.errors import BackendError, ImageError
from agentenv.images import host_programs
from agentenv.images.assets import GuestAssets
from agentenv.images.background import run_image_operation
from agentenv.images.profiles import SANDBOX_PROFILE
from agentenv.images.sources import ImageSource
from agentenv.images.store import StoredImage
from agentenv.sandboxes.options import SandboxOptions
from agentenv.scheduler.plan import EnvGroup
from agentenv.scheduler.provider import BackendRequirements, GuestProvider
from agentenv.task_envs import container_specs, spec_builder
from agentenv.task_envs.container_specs import ContainerDefaults
from agentenv.task_envs.image_builder import ImageBuilder
from agentenv.task_envs.plan import TaskPlan
from agentenv.utils.shared_jobs import SharedJobs
from agentenv_guest.tasks.sandbox.spec import SandboxSpec


class SandboxImage(NamedTuple):
    id: str
    has_host_programs: bool  # Whether it is the minimal image, on which /usr is mounted.


class SandboxPlan(NamedTuple):
    options: SandboxOptions
    image: SandboxImage
    limits: GuestLimits
    spec: SandboxSpec
    template: Template
    is_spare: bool = False


def _create_group(options: SandboxOptions) -> EnvGroup:
    """Return the env group whose guests have the limits of a sandbox with `options`."""
    options = options.model_copy(update={"vcpu_count": math.ceil(options.vcpu_count)})
    return EnvGroup("sandbox", 1, options, [], assets=GuestAssets(profile=SANDBOX_PROFILE))


def get_limits(options: SandboxOptions) -> GuestLimits:
    return _create_group(options).get_limits()


def list_service_image_ids(options: SandboxOptions) -> list[str]:
    return list(map(str, options.compose.list_sidecar_images())) if options.compose else []


class Planner:
    """Prepares each image and each template once, when a sandbox first needs it."""

    backend: str  # Set by `start`.

    def __init__(
        self,
        provider: GuestProvider,
        options: SandboxOptions,
        image_builder: ImageBuilder,
        task_group: TaskGroup,
    ) -> None:
        self._provider, self._options, self._image_builder = provider, options, image_builder
        mount_table = spec_builder.GuestMountTable([])
        mounts = container_specs.translate_paths(options.mounts, mount_table.translate_path)
        private_paths: list[str | Path] = [
            os.getcwd(),
            os.path.expanduser("~"),
            *mount_table.mount_points,
        ]
        hidden_directories = container_specs.find_hidden_directories(
            map(os.path.realpath, private_paths)
        )
        self._defaults = ContainerDefaults(None, None, mounts, {}, hidden_directories)
        assets = GuestAssets(mount_table.list_mounts(), (), True, SANDBOX_PROFILE)
        requirements = BackendRequirements(options.backend, assets, needs_egress=True)
        self._requirements = {True: requirements, False: requirements}  # By `has_host_programs`.
        self._minimal_images = SharedJobs[None, StoredImage](task_group, ImageError)
        # No error is permanent, because a pool may outlive its cause.
        self._image_preparations = SharedJobs[SandboxImage, None](task_group)
        self._template_jobs = SharedJobs[tuple[BackendRequirements, GuestLimits], Template](
            task_group
        )
        self._templates: list[Template] = []
        self._gpu_requirements: Iterator[BackendRequirements] = iter(())
        self._latest_plan: SandboxPlan | None = None  # A spec takes a millisecond to create.

    async def start(self) -> Self:
        options, requirements = self._options, self._requirements[True]
        if options.gpus:
            gpu_sets = await anyio.to_thread.run_sync(
                divide_gpus, options.gpus, options.gpus_per_sandbox
            )
            all_requirements = [
                requirements._replace(assets=requirements.assets._replace(gpus=gpu_set))
                for gpu_set in gpu_sets
            ]
            for requirements in all_requirements:  # Concurrent creates must not start a backend.
                await self._provider.get_backend_name(requirements)
            self._requirements = dict.fromkeys((True, False), requirements)
            self._gpu_requirements = itertools.cycle(all_requirements)
        self.backend = await self._provider.get_backend_name(requirements)
        if self.backend == "firecracker":  # The host's programs would be one more large disk.
            assets = requirements.assets._replace(needs_host_programs=False)
            self._requirements[False] = BackendRequirements(self.backend, assets, True)
            await self._provider.get_backend_name(self._requirements[False])
        return self

    async def resolve_image(self, source: ImageSource | None) -> SandboxImage:
        """Pull or build `source`. A name is resolved once, and a path at each call."""
        if source is None:
            build_image = partial(run_image_operation, host_programs.get_minimal_image)
            image = await self._minimal_images.get_result(None, build_image)
            return SandboxImage(image.id, True)
        try:
            image = await self._image_builder.get_image(source)
        except ImageError:
            self._image_builder.forget_image(source)
            raise
        if not isinstance(source, str):
            self._image_builder.forget_image(source)
        return SandboxImage(image.id, False)

    async def prepare_image(self, image: SandboxImage) -> None:
        """Lock `image`, and make it usable in the guests that `create_plan` selects for it."""

        async def lock_and_prepare() -> None:
            await self.resolve_image(image.id)
            requirements = self._requirements[image.has_host_programs]
            await self._provider.prepare_image(requirements, image.id)

        await self._image_preparations.get_result(image, lock_and_prepare)

    async def create_plan(self, options: SandboxOptions, image: SandboxImage) -> SandboxPlan:
        await self.prepare_image(image)
        for image_id in list_service_image_ids(options):
            await self.prepare_image(image._replace(id=image_id))
        limits, requirements = get_limits(options), self._requirements[image.has_host_programs]
        requirements = next(self._gpu_requirements, requirements)
        template = await self._template_jobs.get_result(
            (requirements, limits), partial(self._create_template, requirements, limits)
        )
        plan = self._latest_plan
        if not (plan and (plan.options, plan.image, plan.template) == (options, image, template)):
            plan = SandboxPlan(options, image, limits, self.create_spec(options, image), template)
            self._latest_plan = plan
        return plan

    def create_spec(self, options: SandboxOptions, image: SandboxImage) -> SandboxSpec:
        defaults = self._defaults._replace(
            image_id=image.id, host_programs_image_id=image.id if image.has_host_programs else None
        )
        plan = TaskPlan(
            "sandbox",
            {},
            env_vars=options.env,
            user=options.user,
            working_directory=options.cwd,
            compose=options.compose,
        )
        images: dict[ImageSource, StoredImage] = {
            image_id: StoredImage(image_id) for image_id in list_service_image_ids(options)
        }
        task = container_specs.build_task_spec(plan, defaults, images, str)
        env_spec = spec_builder.create_env_spec("sandbox", [task], options, get_limits(options))
        config = StoredImage(image.id).config
        return SandboxSpec(
            env_spec, config.get("Entrypoint"), config.get("User", ""), options.start_entrypoint
        )

    async def _create_template(
        self, requirements: BackendRequirements, limits: GuestLimits
    ) -> Template:
        options = self._options
        spec = TemplateSpec(
            _create_group(options).get_env_vars(),
            limits,
            options.start_timeout,
            can_checkpoint=False,
            has_egress=True,
            kernel_image=options.kernel_image,
            rootfs_image=options.rootfs_image,
        )
        try:
            template = await self._provider.create_template(requirements, spec)
        except (GuestLost, GuestException) as error:
            raise BackendError(f"the template of a sandbox failed: it {error}") from None
        self._templates.append(template)
        return template

    async def close(self) -> None:
        while self._templates:
            await self._templates.pop().close()

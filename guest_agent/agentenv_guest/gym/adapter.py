"""The `EnvAdapter` for Gymnasium envs."""

import os
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec

from agentenv_guest.gym import (
    entropy,
    env_serialization,
    factories,
    secure_random,
    state_hooks,
    trainer_settings,
)
from agentenv_guest.gym.multiprocessing_support import configure_multiprocessing
from agentenv_guest.gym.process_state import ProcessState
from agentenv_guest.network import host_ports, proxy_forwarder, services
from agentenv_guest.network.connections import HostConnector
from agentenv_guest.protocol import actions, packed_info, rewards, values
from agentenv_guest.protocol.rows import ObservationLayout
from agentenv_guest.runtime.checkpoint_scheduler import CheckpointScheduler, SerializedState
from agentenv_guest.runtime.request_hooks import RequestHooks
from agentenv_guest.runtime.runner import EnvRunner

_HOSTS_PATH = Path("/etc/hosts")


class GymnasiumAdapter:
    supports_cancellation = False
    create_action_decoder = staticmethod(actions.create_action_decoder)
    encode = staticmethod(values.encode)
    encode_or_repr = staticmethod(values.encode_or_repr)
    encode_observation = staticmethod(values.encode_observation)
    convert_reward = staticmethod(rewards.convert_reward)
    pack_info = staticmethod(packed_info.pack_info)
    reseed_env = staticmethod(state_hooks.reseed_env)
    seed_global_rngs = staticmethod(entropy.seed_global_rngs)
    get_global_rng_state = staticmethod(entropy.get_global_rng_state)
    set_global_rng_state = staticmethod(entropy.set_global_rng_state)
    load_release_1_state = staticmethod(env_serialization.load_release_1_env)
    create_env = staticmethod(env_serialization.create_env)

    def __init__(self, connect_to_host: HostConnector) -> None:
        self._connect_to_host = connect_to_host
        self.checkpoint_scheduler = CheckpointScheduler()
        self.request_hooks = RequestHooks()
        self._process_state = ProcessState()

    def prepare_template(
        self,
        specs: dict[str, bytes],
        sample_factory: bytes | None,
        seed: int,
        module_settings: bytes,
    ) -> int:
        configure_multiprocessing()
        entropy.stream.install()
        secure_random.install()
        factories.register_specs({})
        self._warm_up_runner()
        entropy.seed_global_rngs(seed)
        trainer_settings.store_settings(module_settings)
        with entropy.record_module_generators():
            factories.register_specs(specs)
            return 0 if sample_factory is None else factories.warm_up_imports(sample_factory)

    def _warm_up_runner(self) -> None:
        """Run the stepping code once, so that all clones share its lazy imports and caches."""
        pickled_factory = pickle.dumps(("GridWorld-v0", {"max_episode_steps": 3}))
        runner = EnvRunner(self, [pickled_factory], lambda position: None)
        runner.create_envs()
        for seed in range(16):
            runner.reset(runner.slots, [seed], pickle.dumps(None))
            decode_actions = self.create_action_decoder(["<i8", []], 1)
            step = runner.create_step_handler(runner.slots, "NextStep", decode_actions)
            for _ in range(5):
                step(bytes(8))
        runner.load_state(runner.dump_state().data)

    def after_fork(self) -> None:
        entropy.stream.install()
        if os.environ.get("https_proxy") == proxy_forwarder.URL:
            proxy_forwarder.start_detached(
                lambda: proxy_forwarder.ProxyForwarder(self._connect_to_host)
            )
        if host_ports.HOST_PORTS_VAR in os.environ:
            proxy_forwarder.start_detached(
                lambda: host_ports.start_forwarder(self._connect_to_host, os.environ)
            )
        if services.has_services(os.environ):
            service_entries = services.format_hosts_entries(os.environ)
            current_entries = _HOSTS_PATH.read_text()
            if service_entries not in current_entries:
                _HOSTS_PATH.write_text(f"{current_entries}\n{service_entries}")
            proxy_forwarder.start_detached(
                lambda: services.start_forwarder(self._connect_to_host, os.environ)
            )
        self._process_state.record_baseline()

    def provide_entropy(self, env: Any, seed: int, is_replacement: bool) -> None:
        if is_replacement:
            self.seed_global_rngs(seed)
            entropy.reseed_replacement_env(env, seed)
        else:
            entropy.seed_unseeded_env(env, seed)

    def get_optional_metadata(self, env: Any) -> list[Any]:
        spec = env.spec
        # A spec's arguments can be as large as a data set.
        summary = (
            replace(spec, kwargs={}, additional_wrappers=()) if isinstance(spec, EnvSpec) else None
        )
        return [summary, rewards.get_reward_space(env)]

    def create_layout(self, env: Any) -> ObservationLayout:
        return ObservationLayout(env.observation_space)

    def get_filesystem_digest(self, env: Any, force: bool) -> int:
        return 0

    def dump_state(self, envs: list[Any]) -> SerializedState:
        try:
            return env_serialization.dump_envs(envs, self._process_state)
        finally:
            secure_random.has_drawn = False  # A memory checkpoint may follow.

    def load_state(self, data: bytes, pickled_factories: list[bytes]) -> list[Any]:
        envs = env_serialization.load_envs(data, pickled_factories)
        secure_random.has_drawn = False  # The state has replaced what the constructors drew.
        return envs

    def is_replay_repeatable(self) -> bool:
        return not secure_random.has_drawn

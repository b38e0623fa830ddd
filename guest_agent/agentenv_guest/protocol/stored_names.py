"""The migration table for the names that release 0.1.0 pickled into saves."""

import io
import pickle
from typing import Any

_PACKAGE = "agentenv_guest"
# From a stored "module:name" to the current one, both relative to `_PACKAGE`.
RENAMED = {
    "checkers:checked_step": "protocol.library_internals:checked_step",
    "hooks:set_state": "gym.state_hooks:set_state",
    "layers:_Status": "system.overlay_archive:_FileMetadata",
    "spaces:AnyText": "protocol.spaces:AnyText",
    "spaces:OpaqueSpace": "protocol.spaces:OpaqueSpace",
    "states:new_layer": "gym.env_serialization:new_layer",
    "states:set_own_state": "gym.env_serialization:set_own_state",
    "tasks.orders:Caps": "tasks.spec:ContainerLimits",
    "tasks.orders:MachineOrders": "tasks.spec:ContainerSpec",
    "tasks.orders:Orders": "tasks.spec:TaskEnvSpec",
    "tasks.orders:Task": "tasks.spec:TaskSpec",
}


def get_current_name(module: str, name: str) -> tuple[str, str]:
    """Return the module and name that a stored reference resolves to in this version."""
    package, _, submodule = module.partition(".")
    if package != _PACKAGE or (current := RENAMED.get(f"{submodule}:{name}")) is None:
        return module, name
    submodule, _, name = current.partition(":")
    return f"{_PACKAGE}.{submodule}", name


class StoredUnpickler(pickle.Unpickler):
    """Loads a pickle that may come from a save."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*get_current_name(module, name))


def unpickle(data: bytes) -> Any:
    """Like `pickle.loads`, for data that may come from a save."""
    return StoredUnpickler(io.BytesIO(data)).load()

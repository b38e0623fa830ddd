"""The description of a sandbox that the host sends to its guest. Nothing stores it."""

import pickle
from typing import NamedTuple

from agentenv_guest.tasks.spec import TaskEnvSpec, TaskSpec

# The states of an "open" request, besides `RESUME_STATE` and the reply to a "freeze" request.
NEW_STATE = b""
ARCHIVE_STATE = pickle.dumps([None])  # The files are the archive that "write_files" has sent.
CLONED_STATE = b"cloned"  # The guest is a copy of a running guest's memory.


class SandboxSpec(NamedTuple):
    env_spec: TaskEnvSpec  # It has one task.
    entrypoint: list[str] | None  # The image's ENTRYPOINT.
    image_user: str
    restarts_entrypoint: bool  # Whether a guest that replaces a lost one starts `entrypoint`.

    @property
    def task(self) -> TaskSpec:
        return self.env_spec.tasks[0]

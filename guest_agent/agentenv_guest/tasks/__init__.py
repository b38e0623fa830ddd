"""The task envs: built-in envs whose actions are commands, HTTP requests or browser input.

Nothing in this package imports numpy or gymnasium, and each env is imported only when it is used.
"""

ENTRY_POINTS = {
    "Shell-v0": "agentenv_guest.tasks.shell:ShellEnv",
    "RestAPI-v0": "agentenv_guest.tasks.rest_api:RestApiEnv",
    "WebBrowser-v0": "agentenv_guest.tasks.browser.env:WebBrowserEnv",
    "MiniWoB-v0": "agentenv_guest.tasks.browser.miniwob:MiniWobEnv",
}

# In a guest, each image's root filesystem is the subdirectory named by its id.
IMAGES_DIRECTORY = "/agentenv/images"
# Where a backend mounts a guest's directory on disk, for the files of its containers.
VOLUME_DIRECTORY = "/agentenv/volume"
# As the state in a "build" request, this selects the resume record in the guest's volume.
RESUME_STATE = b"resume"
# The directories that Harbor expects in a container.
LOG_DIRECTORIES = ("/logs/agent", "/logs/verifier", "/logs/artifacts")
# A container's root maps to this kernel uid, and its other users follow. systemd, Debian and
# useradd assign no id in this range.
FIRST_UID = 0x70000000
UID_COUNT = 65536
# The part of max_processes for the guest server, its helpers and a microVM's kernel threads.
RESERVED_PROCESSES = 128

"""Linux system calls, namespaces and file trees. The host uses these modules too."""

# Set in a guest that has GPUs, to the comma-separated names of their device nodes.
GPU_DEVICES_VAR = "AGENTENV_GPU_DEVICES"

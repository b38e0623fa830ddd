"""Builds and stores guest file systems: kernels, disks and container images."""

"""The sandbox backend: namespaces, an overlay root and seccomp, with no need for root."""

"""The sandbox API and the E2B server, with Podman's API socket as the peer."""

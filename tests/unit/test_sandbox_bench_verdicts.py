"""The leak benchmark of sandboxes passes with a client that closes them, and fails otherwise."""

import anyio
import pytest

import agentenv
from bench.sandboxes import leaks
from bench.sandboxes.clients import ApiClient
from support.helpers import require_backend


@pytest.mark.parametrize("is_leaking", [False, True])
def test_leak_verdict_detects_one_open_sandbox(is_leaking, monkeypatch):
    require_backend("sandbox")
    leaked_sandboxes = []

    async def keep_sandbox(sandbox):
        leaked_sandboxes.append(sandbox)

    async def count_leaks():
        async with agentenv.open_sandbox_pool(backend="sandbox") as pool:
            client = ApiClient(pool)
            if is_leaking:
                monkeypatch.setattr(client, "abandon", keep_sandbox)
                monkeypatch.setattr(leaks, "_SETTLE_TIMEOUT", 1)
            return await leaks.count_leaks(client, 4)

    resources, _ = anyio.run(count_leaks)
    assert resources.is_met != is_leaking

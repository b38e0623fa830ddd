"""Runs third-party harnesses with no telemetry and no download of price lists."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.helpers import PROJECT_ROOT

OFFLINE_ENV_VARS = {
    "HARBOR_TELEMETRY": "off",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_SILENT_STARTUP": "1",
}


def import_harness(name):
    """Import the module `name`, or skip. Some harnesses connect as they are imported."""
    os.environ.update(OFFLINE_ENV_VARS)
    return pytest.importorskip(name)


def run_guide_example(keyword, **names):
    """Run the guide's Python example that has `keyword`, and return its global variables."""
    blocks = (PROJECT_ROOT / "docs/guides/harnesses.md").read_text().split("```python\n")[1:]
    [source] = [code for block in blocks if keyword in (code := block.partition("```")[0])]
    exec(source, names)
    return names


def call_offline(function):
    """Return `function()`. For root, its sockets and subprocesses have only loopback."""

    def call_in_namespace():
        if os.geteuid() == 0:
            os.unshare(os.CLONE_NEWNET)  # This affects only the calling thread.
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return function()

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(call_in_namespace).result()

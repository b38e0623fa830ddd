"""Helpers for Compose tests: a small image with BusyBox, and tasks with a Compose file."""

import shutil
import subprocess
import tempfile
import textwrap
from functools import cache
from pathlib import Path

from agentenv.images import sources
from support.images import create_root_directory
from support.tasks import require_programs, write_task

BUSYBOX_IMAGE = "compose-busybox:1"
# A service that serves its /www, whose index page is the variable PAGE.
WEB_SERVICE = f"""
x-web: &web
  image: {BUSYBOX_IMAGE}
  command: sh -c 'mkdir -p /www; echo $$PAGE >/www/index.html; exec httpd -fv -p 80 -h /www'
  healthcheck: {{test: wget -qO- localhost, interval: 5s, retries: 10}}
"""


@cache
def require_busybox_image():
    """Store BUSYBOX_IMAGE, which also has bash, the user `app` and /seed, and return its name."""
    require_programs("busybox")
    with tempfile.TemporaryDirectory() as directory:
        root = create_root_directory(Path(directory, "root"))
        shutil.copy(shutil.which("busybox"), root / "bin/busybox")
        for name in subprocess.check_output(["busybox", "--list"], text=True).split():
            if not (root / "bin" / name).exists():
                (root / "bin" / name).symlink_to("busybox")
        for name in ("etc", "tmp", "seed/nested"):
            (root / name).mkdir(parents=True)
        (root / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\napp:x:1000:1000::/:/bin/sh\n")
        (root / "seed/nested/file").write_text("from the image\n")
        command = ["tar", "--mtime=@0", "--sort=name", "-cf", "../root.tar", "."]
        subprocess.run(command, cwd=root, check=True)
        sources.import_path(root.with_suffix(".tar")).add_name(BUSYBOX_IMAGE)
    return BUSYBOX_IMAGE


def write_compose_task(directory, compose, test="true", toml="", **options):
    """Write a task on BUSYBOX_IMAGE. `compose` may refer to `*web`, and to the image as BUSYBOX."""
    toml += f"\n[environment]\ndocker_image = '{require_busybox_image()}'\n"
    (write_task(directory, test, toml, **options) / "environment").mkdir()
    text = WEB_SERVICE + textwrap.dedent(compose).replace("BUSYBOX", BUSYBOX_IMAGE)
    (directory / "environment/docker-compose.yaml").write_text(text)
    return directory

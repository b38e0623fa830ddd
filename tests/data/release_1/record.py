"""How the files beside this one were recorded: by commit 2e9ef5f, under Python 3.11.

They are fixed. Every later version must load them and produce `expected/`. A save holds absolute
paths, so `inputs/` was copied to WORK_DIRECTORY, with the release installed in `venv` there.
"""

import io
import lzma
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from agentenv.images import system

WORK_DIRECTORY = Path("/tmp/stored-release-1")
OUTPUT_DIRECTORY = Path(__file__).absolute().parent
RUN_ARGUMENTS = ["run", "scenario.toml", "--run-dir", "run", "--backend", "sandbox", "--json"]
INTERRUPTING_POLICY = """
import itertools, time, stored_envs
calls = itertools.count()
def choose_action(observation):
    if next(calls) == 70:
        time.sleep(1)
        raise KeyboardInterrupt
    return stored_envs.choose_action(observation)
"""


def run_python(*arguments, check=True):
    return subprocess.run([sys.executable, *arguments], check=check, stdout=subprocess.PIPE).stdout


def write_expected(name, output):
    (OUTPUT_DIRECTORY / "expected" / f"{name}.json").write_bytes(output)


def write_tiny_root(path):
    """A root with no programs of its own, for use with the host's /usr."""
    files = {"etc/passwd": b"root:x:0:0::/root:/bin/bash\n", "etc/group": b"root:x:0:\n"}
    files["etc/greeting"] = b"from the stored image\n"
    with tarfile.open(path, "w") as archive:
        for name in ("etc", "root", "tmp", "usr"):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o1777 if name == "tmp" else 0o755
            archive.addfile(entry)
        for name in ("bin", "lib", "lib64", "sbin"):
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, f"usr/{name}"
            archive.addfile(entry)
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))


def record_image_store():
    write_tiny_root("tiny.tar")
    run_python("-m", "agentenv", "image", "import", "tiny.tar", "--name", "tiny")
    # The release's bare root holds the host's certificates, so a tiny root is stored in its place.
    system._write_bare_root = write_tiny_root
    system.bare_root()
    write_expected("images", run_python("-m", "agentenv", "image", "list", "--json"))
    shutil.copytree("images", OUTPUT_DIRECTORY / "images", ignore=shutil.ignore_patterns("work"))


def record_saves():
    import trainer

    for name in trainer.CASES:
        results = run_python("trainer.py", "save", name, "envs.save")
        assert run_python("trainer.py", "load", name, "envs.save") == results, name
        write_expected(name, results)
        compressed = lzma.compress(Path("envs.save").read_bytes())
        (OUTPUT_DIRECTORY / "saves" / f"{name}.save.xz").write_bytes(compressed)


def record_run():
    Path("interrupting.py").write_text(INTERRUPTING_POLICY)
    options = ["--policy", "interrupting:choose_action", "--save-every", "0"]
    run_python("-m", "agentenv", *RUN_ARGUMENTS, *options, check=False)
    shutil.copytree("run", OUTPUT_DIRECTORY / "run")
    write_expected("report", run_python("-m", "agentenv", "report", "run", "--json"))
    options = ["--policy", "stored_envs:choose_action", "--resume"]
    write_expected("resumed_run", run_python("-m", "agentenv", *RUN_ARGUMENTS, *options))


if __name__ == "__main__":
    shutil.copytree(OUTPUT_DIRECTORY / "inputs", WORK_DIRECTORY, dirs_exist_ok=True)
    os.chdir(WORK_DIRECTORY)
    sys.path.insert(0, str(WORK_DIRECTORY))
    os.environ["AGENTENV_IMAGES"] = str(WORK_DIRECTORY / "images")
    for name in ("expected", "saves"):
        (OUTPUT_DIRECTORY / name).mkdir()
    record_image_store()
    record_saves()
    record_run()

"""File operations, uploads and downloads."""

import errno
import hashlib
import stat
import subprocess
from functools import partial

import pytest

from agentenv.utils.download_directory import create_download_entry
from agentenv_guest.protocol.frames import ProtocolError
from agentenv_guest.protocol.sandbox_jobs import pack_record
from agentenv_guest.system.tree_stream import TreeWriter, iter_tree_chunks
from support.sandboxes import run_checked

LARGE_DATA = hashlib.shake_128().digest(9 << 20)


def test_files_are_written_and_read_in_chunks(sandbox):
    assert sandbox.read_file("/proc/version").startswith(b"Linux")
    sandbox.write_file("a/b/large", iter([LARGE_DATA, b"", b"end"]), mode=0o600)
    with sandbox.open_file("/work/a/b/large") as reader:
        assert reader.size == len(LARGE_DATA) + 3
        assert b"".join(reader) == LARGE_DATA + b"end"
    sandbox.write_file("a/b/large", "é")
    sandbox.write_file("/tmp/new/empty", b"", user="nobody")
    assert (sandbox.read_file("a/b/large"), sandbox.read_file("/tmp/new/empty")) == (
        "é".encode(),
        b"",
    )
    assert run_checked(sandbox, "stat -c '%a %U' a/b/large /tmp/new") == "600 root\n755 nobody\n"


def test_file_errors_are_typed(sandbox):
    sandbox.write_file("secret", b"1", mode=0o600)
    for error_type, call in [
        (FileNotFoundError, partial(sandbox.read_file, "missing")),
        (FileNotFoundError, partial(sandbox.remove, "missing")),
        (FileNotFoundError, partial(sandbox.watch, "missing")),
        (IsADirectoryError, partial(sandbox.read_file, "/tmp")),
        (IsADirectoryError, partial(sandbox.write_file, "/tmp", LARGE_DATA)),
        (NotADirectoryError, partial(sandbox.write_file, "secret/a", b"")),
        (NotADirectoryError, partial(sandbox.list_directory, "secret")),
        (FileExistsError, partial(sandbox.make_directory, "secret")),
        (PermissionError, partial(sandbox.read_file, "secret", user="nobody")),
    ]:
        with pytest.raises(error_type, match=call.args[0]):
            call()
    with pytest.raises(OSError, match="max_bytes") as error_info:
        sandbox.read_file("/dev/zero", max_bytes=1 << 20)
    assert error_info.value.errno == errno.EFBIG


def test_directory_operations_are_reported_by_a_watcher(sandbox):
    with sandbox.watch(".", recursive=True) as watcher:
        assert [sandbox.make_directory("a") for _ in range(2)] == [True, False]
        assert watcher.read() == ("create", "a")
        run_checked(sandbox, "ln -s /tmp a/link")
        assert watcher.read() == ("create", "a/link")
        sandbox.move("a/link", "a/moved")
        assert [watcher.read(), watcher.read()] == [("rename", "a/link"), ("create", "a/moved")]
        directory, link = sandbox.list_directory(".", depth=3)
        assert (directory.path, link.name, link.owner) == ("/work/a", "moved", "root")
        assert (link.symlink_target, stat.S_ISDIR(link.target_mode)) == ("/tmp", True)
        assert sandbox.stat("a/moved") == link
        sandbox.remove("a")
        assert [watcher.read(), watcher.read()] == [("remove", "a/moved"), ("remove", "a")]


def test_trees_are_uploaded_and_downloaded(sandbox, tmp_path):
    (source := tmp_path / "source/sub").mkdir(parents=True)
    (source / "large").write_bytes(LARGE_DATA)
    (source / "name-\udcff").touch(0o755)
    (source / "link").symlink_to("/etc/passwd")
    sandbox.write_file("/repo/sub/existing", b"kept")
    sandbox.upload(source.parent, "/repo")
    assert (
        run_checked(sandbox, "readlink /repo/sub/link; chmod 6777 /repo/sub/n*") == "/etc/passwd\n"
    )
    sandbox.download("/repo", tmp_path / "new/copy")
    files = {path.name: path.read_bytes() for path in (tmp_path / "new/copy/sub").iterdir()}
    assert files == {"existing": b"kept", "large": LARGE_DATA, "name-\udcff": b""}
    assert stat.S_IMODE((tmp_path / "new/copy/sub/name-\udcff").stat().st_mode) == 0o755

    sandbox.upload(source / "large", "/one/file")
    sandbox.download("/one/file", tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == LARGE_DATA
    with pytest.raises(OSError, match="max_bytes"):
        sandbox.download("/repo", tmp_path / "limited", max_bytes=1 << 20)
    with pytest.raises(FileNotFoundError, match="/missing"):
        sandbox.download("/missing", tmp_path / "missing")


def test_disk_limit_applies_to_writes_and_to_commands(pool):
    with pool.create(disk_mb=8) as sandbox:
        with pytest.raises(OSError) as error_info:
            sandbox.write_file("large", [LARGE_DATA] * 3)
        assert error_info.value.errno in (errno.ENOSPC, errno.EDQUOT)
        sandbox.remove("large")
        sandbox.write_file("small", b"1")
        result = sandbox.exec("while head -c 1M /dev/zero; do sleep 0.01; done >large", timeout=50)
        assert (result.timed_out, sandbox.read_file("small")) == (False, b"1")
        assert sandbox.get_usage().disk_bytes < 64 << 20


def create_writer(target):
    return TreeWriter(lambda path, mode, _: create_download_entry(target, path, mode))


def test_tree_stream_can_be_split_anywhere(tmp_path):
    (tmp_path / "source/a").mkdir(parents=True)
    (tmp_path / "source/a/file").write_text("text")
    (tmp_path / "source/empty").touch()
    writer = create_writer(tmp_path / "copy")
    for byte in b"".join(iter_tree_chunks(str(tmp_path / "source"))):
        assert not writer.is_complete
        writer.feed(bytes([byte]))
    assert writer.is_complete
    subprocess.run(["diff", "-r", tmp_path / "source", tmp_path / "copy"], check=True)


@pytest.mark.parametrize("path", ["./../outside/a", "{outside}/a", "./link/a", "./link", "./\0"])
def test_download_writes_nothing_outside_its_target(path, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (target := tmp_path / "target").mkdir()
    (target / "link").symlink_to(outside)
    mode = stat.S_IFDIR if path == "./link" else stat.S_IFREG
    with pytest.raises((ProtocolError, NotADirectoryError)):
        create_writer(target).feed(pack_record([path.format(outside=outside), mode, b"", 0]))
    assert list(outside.iterdir()) == []

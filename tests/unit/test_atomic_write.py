"""Replacing a file atomically."""

import stat

import pytest

from agentenv.utils.atomic_write import write_atomically


@pytest.mark.parametrize("durable", [False, True])
def test_contents_change_only_when_the_block_exits(tmp_path, durable):
    path = tmp_path / ("\N{SNAKE}" * 63)  # 252 bytes, close to NAME_MAX
    path.write_bytes(b"old")
    with write_atomically(path, 0o600, durable=durable) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(tmp_path.iterdir()) == [path]


def test_exception_keeps_old_contents_and_removes_temporary_file(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_symlink_is_replaced_not_followed(tmp_path):
    (target := tmp_path / "target").write_bytes(b"old")
    (link := tmp_path / "link").symlink_to(target)
    with write_atomically(link) as file:
        file.write(b"new")
    assert (target.read_bytes(), link.read_bytes()) == (b"old", b"new")

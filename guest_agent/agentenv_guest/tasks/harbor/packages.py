"""Recognizes the files that dpkg, pip or uv installed, by the checksums in their databases.

It reads the container's files, so it must run within `Container.call_as_root`.
"""

import base64
import contextlib
import csv
import glob
import hashlib
import io
import os
from functools import cache, cached_property
from typing import cast

from agentenv_guest.system.changed_files import open_regular_file

_MAX_TEXT_BYTES = 16 << 20


def read_text(path: str) -> str:
    """Return the text of the regular file that `path` resolves to, or "" if there is none."""
    if (file := open_regular_file(os.path.realpath(path), None)) is None:
        return ""
    with file:
        return file.read(_MAX_TEXT_BYTES).decode(errors="surrogateescape")


def _compute_digest(path: str, algorithm: str) -> bytes | None:
    if (file := open_regular_file(path, None)) is None:
        return None
    with file:
        return hashlib.file_digest(cast(io.BufferedReader, file), algorithm).digest()


class PackageIndex:
    def __init__(self) -> None:
        self._resolve_directory = cache(os.path.realpath)
        self._get_wheel_digests = cache(self._read_wheel_digests)

    def _resolve_parent(self, path: str) -> str:
        directory, name = os.path.split(path)
        return os.path.join(self._resolve_directory(directory), name)

    @cached_property
    def _dpkg_digests(self) -> dict[str, str]:
        lines = [
            line.partition("  ")
            for path in glob.glob("/var/lib/dpkg/info/*.md5sums")
            for line in read_text(path).splitlines()
        ]
        digests = {self._resolve_parent(f"/{path}"): digest for digest, _, path in lines}
        # The status file lists each configuration file as " PATH DIGEST".
        for line in read_text("/var/lib/dpkg/status").splitlines():
            if line.startswith(" /") and len(fields := line.split()) == 2:
                digests[fields[0]] = fields[1]
        return digests

    def _read_wheel_digests(self, site_directory: str) -> dict[str, str]:
        digests = {}
        for metadata_directory in glob.glob(f"{glob.escape(site_directory)}/*.dist-info"):
            # This marks a package that was built from a directory, which the agent can write.
            if '"dir_info"' in read_text(f"{metadata_directory}/direct_url.json"):
                continue
            with contextlib.suppress(csv.Error, ValueError):
                for path, digest, _ in csv.reader(
                    read_text(f"{metadata_directory}/RECORD").splitlines()
                ):
                    digests[self._resolve_parent(os.path.join(site_directory, path))] = digest
        return digests

    def is_listed_by_dpkg(self, path: str) -> bool:
        return path in self._dpkg_digests

    def has_installed_contents(self, path: str) -> bool:
        """Return whether a package lists the regular file `path` with its current contents."""
        directory = os.path.dirname(path)
        # A wheel's scripts are in PREFIX/bin, and its other files are below its site directory.
        site_directories = glob.glob(f"{glob.escape(directory)}/../lib/python*/*-packages")
        while directory != "/":
            site_directories.append(directory)
            directory = os.path.dirname(directory)
        for site_directory in site_directories:
            if expected := self._get_wheel_digests(site_directory).get(path):
                digest = base64.urlsafe_b64encode(_compute_digest(path, "sha256") or b"")
                if expected == f"sha256={digest.decode().rstrip('=')}":
                    return True
        expected = self._dpkg_digests.get(path)
        return bool(expected) and expected == (_compute_digest(path, "md5") or b"").hex()

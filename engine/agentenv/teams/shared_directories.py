"""Merges the changes that agents make to their own copies of a shared directory."""

import posixpath
import stat
from collections.abc import Mapping
from typing import Any

from agentenv.utils.guest_paths import is_canonical_tree_path
from agentenv.utils.text import escape_controls
from agentenv_guest.system import file_tree, shared_directories
from agentenv_guest.system.file_tree import TreeEntry
from agentenv_guest.system.shared_directories import ROOT_ENTRY

EntriesByPath = dict[str, TreeEntry]  # A path is `.` or starts with `./`.
TreeUpdate = tuple[list[str], list[TreeEntry]]  # The paths to remove, then the entries to write.
_FILE_TYPES = (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK)
_MAX_PATH_LENGTH = 1024


def _validate_entry(entry: Any) -> TreeEntry:
    match entry:
        case [str(path), int(mode), bytes(data)] if 0 < mode < 1 << 16:
            is_valid_path = len(path) <= _MAX_PATH_LENGTH and is_canonical_tree_path(path)
            if is_valid_path and stat.S_IFMT(mode) in _FILE_TYPES:
                return path, shared_directories.normalize_mode(mode), data
    raise ValueError(
        f"expected a file, directory or symlink with a relative path of up to {_MAX_PATH_LENGTH} "
        f"characters, got {entry!r:.80}"
    )


def _validate_tree(entries: list[Any]) -> EntriesByPath:
    """Validate a guest's entries, and index them by path.

    Every parent directory must be listed. Otherwise a few long paths could imply millions of
    directories.
    """
    tree = {entry[0]: entry for entry in map(_validate_entry, entries)}
    for path in tree:
        if path != "." and posixpath.dirname(path) not in tree:
            raise ValueError(f"the parent directory of {path!r:.80} is missing")
    return tree


def _repair_tree(tree: EntriesByPath) -> EntriesByPath:
    """Return `tree` with a parent directory for every entry.

    Ancestors that another agent removed are recreated. An entry is dropped if another agent
    replaced an ancestor with a file or symlink.
    """
    repaired = {".": ROOT_ENTRY}
    for path in sorted(tree.keys() - {"."}):
        missing_parents, ancestor = [], posixpath.dirname(path)
        while ancestor not in repaired:
            missing_parents.append(ancestor)
            ancestor = posixpath.dirname(ancestor)
        if stat.S_ISDIR(repaired[ancestor][1]):
            for parent in reversed(missing_parents):
                repaired[parent] = (parent, *ROOT_ENTRY[1:])
            repaired[path] = tree[path]
    return repaired


class SharedDirectory:
    """The host's authoritative copy of a shared directory.

    After each step, the caller passes `read_args` to each agent's `read_shared`, gives the replies
    to `merge_changes`, and passes the resulting updates to `write_shared`.
    """

    def __init__(self, path: str, agents: list[str], max_mb: int) -> None:
        self.path = path
        self.agents = agents
        self._max_bytes = max_mb << 20
        self.clear_contents()

    def clear_contents(self) -> None:
        self._set_base_tree({".": ROOT_ENTRY})
        self._stale_agents: set[str] = set()

    def mark_stale(self, agent: str) -> None:
        """Record that `agent` missed an update, which the next merge must not take for a revert."""
        self._stale_agents.add(agent)

    def _set_base_tree(self, tree: EntriesByPath) -> None:
        self._base_tree = tree
        digest = shared_directories.compute_digest(tree.values())
        self.read_args = (self.path, digest, self._max_bytes)

    def _apply_changes(self, merged: EntriesByPath, agent_tree: EntriesByPath) -> EntriesByPath:
        """Return `merged` plus the differences between `agent_tree` and the base tree."""
        base = self._base_tree
        kept = {
            path: entry
            for path, entry in merged.items()
            if path in agent_tree or entry != base.get(path)
        }
        changed = {path: entry for path, entry in agent_tree.items() if entry != base.get(path)}
        tree = _repair_tree(kept | changed)
        if file_tree.get_tree_size(tree.values()) > self._max_bytes:
            raise ValueError(f"it would hold more than {self._max_bytes >> 20} MiB (max_mb)")
        return tree

    def merge_changes(
        self, replies: Mapping[str, Any]
    ) -> tuple[dict[str, TreeUpdate], dict[str, str]]:
        """Merge the agents' changes. If two change the same file, the later agent wins.

        Args:
            replies: Each agent's reply to `read_shared`: None if its copy is unchanged, a list of
                entries, or an error message.

        Returns:
            The update for each agent whose copy differs from the result, and an error message for
            each agent whose changes were rejected or overwritten.
        """
        previous_tree = self._base_tree
        merged, errors = previous_tree, {}
        agent_trees: dict[str, EntriesByPath] = {}
        for agent, reply in replies.items():
            try:
                if reply is None:
                    agent_trees[agent] = self._base_tree
                    continue
                if agent in self._stale_agents:
                    raise ValueError("the agent's copy was out of date")
                if not isinstance(reply, list):
                    raise ValueError(escape_controls(str(reply)[:200]))
                tree = _validate_tree(reply)
                merged = self._apply_changes(merged, tree)
                agent_trees[agent] = tree
            except ValueError as error:
                errors[agent] = f"this step's changes to {self.path} were undone: {error}"
        self._stale_agents.clear()
        if merged is not self._base_tree:
            self._set_base_tree(merged)
        updates: dict[str, TreeUpdate] = {agent: (["."], [*merged.values()]) for agent in errors}
        for agent, tree in agent_trees.items():
            if tree != merged:
                removed = [path for path, entry in tree.items() if entry != merged.get(path)]
                written = [entry for path, entry in merged.items() if entry != tree.get(path)]
                updates[agent] = removed if tree else ["."], written
                if lost_paths := [
                    path for path in removed if tree[path] != previous_tree.get(path)
                ]:
                    errors[agent] = (
                        f"another agent overwrote this step's changes to {self.path}: "
                        f"{escape_controls(', '.join(lost_paths)[:1000])}"
                    )
        return updates, errors

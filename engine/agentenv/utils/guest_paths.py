"""Validates file paths that a guest sends. A guest is untrusted.

The checks are lexical: a caller that writes where symbolic links may exist must also resolve them.
"""


def is_contained_path(path: str) -> bool:
    """Return whether `path` names the directory that it is joined to, or something inside it."""
    return not (path.startswith("/") or "\0" in path or ".." in path.split("/"))


def is_canonical_tree_path(path: str) -> bool:
    """Return whether `path` is contained and has the form `.` or `./a/b`, so it can be a key."""
    root, *components = path.split("/")
    return is_contained_path(path) and root == "." and {"", "."}.isdisjoint(components)

"""Validation of the file paths that a guest sends."""

import pytest

from agentenv.utils.guest_paths import is_canonical_tree_path, is_contained_path


@pytest.mark.parametrize("path", ["/", "/a", "//a", "..", "../a", "./..", "./a/../b", "./a\0"])
def test_absolute_parent_or_nul_path_is_rejected(path):
    assert not is_contained_path(path) and not is_canonical_tree_path(path)


@pytest.mark.parametrize("path", [".", "./a", "./a/b", "./..a", "./a..", "./..."])
def test_canonical_path_is_accepted(path):
    assert is_contained_path(path) and is_canonical_tree_path(path)


@pytest.mark.parametrize("path", ["", "a", "./", "./a/", "./a//b", "././a"])
def test_unnormalized_path_is_contained_but_not_canonical(path):
    assert is_contained_path(path) and not is_canonical_tree_path(path)

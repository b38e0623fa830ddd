"""Each Firecracker version gets only the request fields that its API specification lists."""

import pytest

from agentenv.backends.firecracker.features import Features


@pytest.mark.parametrize(
    ("version", "load_fields", "create_fields"),
    [
        ((1, 12, 1), {"enable_diff_snapshots": True}, {}),
        ((1, 13, 0), {"track_dirty_pages": True}, {}),
        ((1, 16, 2), {"track_dirty_pages": True}, {}),
        ((1, 17, 0), {"track_dirty_pages": True}, {"sync_snapshot_files": False}),
    ],
)
def test_snapshot_fields_follow_version(version, load_fields, create_fields):
    assert Features(version).dirty_tracking_fields == load_fields
    assert Features(version).skip_sync_fields == create_fields


def test_diff_snapshots_are_avoided_only_where_they_corrupt_memory():
    versions = [(1, 13, 2), (1, 14, 0), (1, 14, 1), (1, 14, 2)]
    assert all(Features(version).has_diff_snapshots(3072 << 20) for version in versions)
    results = [Features(version).has_diff_snapshots(3073 << 20) for version in versions]
    assert results == [True, False, False, True]

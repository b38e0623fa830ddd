"""The `kvm-tuning` check of `agentenv doctor`, on hosts that are described by files."""

import platform

import psutil
import pytest

from agentenv.doctor import host_checks, kvm_tuning

CGROUP_V2 = "cgroup2 /sys/fs/cgroup cgroup2 rw,nosuid,nsdelegate 0 0\n"
DEFAULT_HOST = {
    "machine": "x86_64",
    "release": "6.1.0-41-amd64",
    "mounts": CGROUP_V2,
    "nx_huge_pages": "N",
    "itlb_multihit": "Not affected",
}


@pytest.mark.parametrize(
    ("overrides", "expected_fix"),
    [
        ({}, "options kvm nx_huge_pages=never"),
        ({"itlb_multihit": "KVM: Mitigation: Split huge pages"}, "remount,favordynmods"),
        ({"nx_huge_pages": "never"}, None),
        ({"mounts": CGROUP_V2.replace("nsdelegate", "nsdelegate,favordynmods")}, None),
        ({"release": "6.18.2"}, None),
        ({"machine": "aarch64"}, None),
        (
            {"release": "5.10.0", "mounts": "cgroup /sys/fs/cgroup/memory cgroup rw,memory 0 0\n"},
            "unified_cgroup_hierarchy=1",
        ),
        (
            {"release": "6.18.2", "mounts": f"{CGROUP_V2}none /mnt cgroup rw,name=systemd 0 0\n"},
            None,
        ),
    ],
)
def test_warns_with_fix_only_on_slow_hosts(tmp_path, monkeypatch, overrides, expected_fix):
    host = DEFAULT_HOST | overrides
    (tmp_path / "self").mkdir()
    (tmp_path / "self/mounts").write_text(host["mounts"])
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    for name in ("nx_huge_pages", "itlb_multihit"):
        (tmp_path / name).write_text(f"{host[name]}\n")
        monkeypatch.setattr(kvm_tuning, f"{name.upper()}_PATH", tmp_path / name)
    monkeypatch.setattr(platform, "machine", lambda: host["machine"])
    monkeypatch.setattr(platform, "release", lambda: host["release"])
    monkeypatch.setattr(host_checks, "check_kvm_device", lambda: None)
    result = kvm_tuning.check_kvm_tuning()
    if expected_fix:
        assert result.status == "warn" and expected_fix in result.fix[0]
    else:
        assert result.status == "ok" and not result.fix

"""The policies for microVMs' memory and threads, on readings that the tests supply."""

import shutil
from types import SimpleNamespace

import anyio
import pytest
import trio
from trio.testing import MockClock

from agentenv.backends.firecracker.features import Features
from agentenv.backends.firecracker.vmm import FirecrackerBinaries, Vmm
from agentenv.backends.limits import GuestLimits
from agentenv.errors import BackendError, CapacityError
from agentenv.sandboxes.capacity import Capacity
from agentenv.scenario.model import Options
from agentenv.scheduler import admission, plan
from agentenv.scheduler.admission import HostCapacity
from agentenv.scheduler.memory_governor import MemoryGovernor
from agentenv.utils.task_groups import open_task_group

LIMITS = GuestLimits(memory_bytes=1 << 30, disk_bytes=1 << 30, max_processes=64, vcpu_count=1)


@pytest.fixture(autouse=True)
def host(monkeypatch):
    """A host with 10,000 MiB, whose reserve is 500 MiB."""
    host = SimpleNamespace(available_mib=5000)
    monkeypatch.setattr(admission, "get_total_memory", lambda: 10_000 << 20)
    monkeypatch.setattr(admission, "get_available_memory", lambda: host.available_mib << 20)
    return host


class FakeVm:
    """Both a guest and its owner. It is idle from time 0, unless `is_busy`."""

    def __init__(self, host, size_mib, free_mib=0, is_busy=False, can_pause=True, has_disk=True):
        self.host, self.size_mib, self.free_mib = host, size_mib, free_mib
        self.is_busy, self.can_pause, self.has_disk = is_busy, can_pause, has_disk
        self.is_paused = False
        self.reclaim_times = []

    def release_memory(self, size_mib):
        self.size_mib -= size_mib
        self.host.available_mib += size_mib

    def get_idle_guest(self):
        return None if self.is_busy or self.is_paused else (self, anyio.current_time())

    def get_releasable_bytes(self):
        return self.size_mib << 20

    def pause_releases_memory(self):
        return self.has_disk

    async def reclaim_memory(self, is_idle, drops_cache):
        assert is_idle()
        self.reclaim_times.append(anyio.current_time())
        self.release_memory(self.free_mib)
        self.free_mib = 0

    async def pause_until_next_call(self):
        if self.can_pause:
            await anyio.sleep(3)  # Several sweeps run during a snapshot.
            self.is_paused = True
            self.release_memory(self.size_mib)


def run_with_mock_clock(function):
    return trio.run(function, clock=MockClock(autojump_threshold=0))


def run_governor(vms, seconds):
    async def run_until_timeout():
        async with open_task_group() as task_group:
            task_group.start_soon(MemoryGovernor(lambda: vms, cpu_count=2).run)
            await anyio.sleep(seconds)

    run_with_mock_clock(run_until_timeout)


def test_only_idle_guests_are_reclaimed_and_at_doubling_intervals(host):
    idle_vm, busy_vm = FakeVm(host, 600), FakeVm(host, 600, is_busy=True)
    run_governor([idle_vm, busy_vm], seconds=100)
    assert (idle_vm.reclaim_times, busy_vm.reclaim_times) == ([10, 20, 40, 80], [])
    assert not idle_vm.is_paused


def test_shortage_pauses_the_largest_idle_guests_until_it_ends(host):
    host.available_mib = 450
    vms = [FakeVm(host, size_mib) for size_mib in (100, 400, 200, 300)]
    vms += [FakeVm(host, 900, is_busy=True), FakeVm(host, 800, can_pause=False)]
    run_governor(vms, seconds=9)
    assert [vm.is_paused for vm in vms] == [False, True, False, True, False, False]


@pytest.mark.parametrize("options", [{"free_mib": 600}, {"has_disk": False}])
def test_shortage_pauses_no_guest_if_that_is_unnecessary_or_frees_nothing(host, options):
    host.available_mib = 450
    run_governor([vm := FakeVm(host, 700, **options)], seconds=9)
    assert vm.reclaim_times == [1] and not vm.is_paused


def create_capacity(backend, vms=(), process_limit=10_000):
    provider = SimpleNamespace(
        get_capacity=lambda: HostCapacity(0, 0, 10_000, process_limit),
        get_guest_ceiling=lambda: (1 << 40, 64),
    )
    return Capacity(provider, Options(), backend, lambda: vms)


def get_admission_times(capacity, count, limits=LIMITS):
    """Request `count` sandboxes, and return the second in which each was admitted, up to 15."""
    admission_times = []

    async def acquire_all():
        with anyio.move_on_after(15):
            for _ in range(count):
                await capacity.acquire(limits, 1)
                admission_times.append(int(anyio.current_time()))

    run_with_mock_clock(acquire_all)
    return admission_times


@pytest.mark.parametrize(
    ("backend", "size_mib", "expected_times"),
    [("firecracker", 100, [0] * 4), ("firecracker", 600, [0, 0, 10, 10]), ("sandbox", 0, [0] * 4)],
)
def test_pool_expects_new_microvms_to_grow_like_running_ones(
    host, backend, size_mib, expected_times
):
    host.available_mib = 1500
    capacity = create_capacity(backend, [FakeVm(host, size_mib)])
    assert get_admission_times(capacity, 4) == expected_times


def test_pool_counts_a_thread_for_each_vcpu():
    capacity = create_capacity("firecracker", process_limit=30)
    limits = GuestLimits(1 << 30, 1 << 30, 64, vcpu_count=8)
    assert get_admission_times(capacity, 3, limits) == [0, 0]
    with pytest.raises(CapacityError, match="3 x vcpu_count = 8 needs 36 threads"):
        capacity.check_request(limits, 3)


def test_envs_count_a_thread_for_each_vcpu():
    capacity = HostCapacity(1 << 40, 0, 10_000, process_limit=50)
    options = {"backend": "firecracker", "vcpu_count": 2}
    admission.check_before_start(plan.plan_unbuilt_groups("CartPole-v1", 8, options), capacity)
    with pytest.raises(CapacityError, match="9 guests need 54 processes"):
        admission.check_before_start(plan.plan_unbuilt_groups("CartPole-v1", 9, options), capacity)


def test_jailed_vmm_is_refused_if_its_copy_of_the_binary_does_not_fit(tmp_path):
    with (binary := tmp_path / "firecracker").open("wb") as file:
        file.truncate(shutil.disk_usage(tmp_path).total)
    binaries = FirecrackerBinaries(binary, tmp_path / "jailer", Features((1, 12, 1)))
    with pytest.raises(BackendError, match=r"has no room .* set TMPDIR"):
        Vmm(SimpleNamespace(scratch_directory=tmp_path), binaries, "a guest", timeout=1)
    binary.unlink()

"""Large frames, which arrive in pieces and which the guest splices."""

import errno
import hashlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

from agentenv.sandboxes.job import FILE_WINDOW_BYTES
from agentenv_guest.protocol.frames import pack_frame
from agentenv_guest.protocol.job_frames import LARGE_DATA_BYTES, JobFrameReader
from agentenv_guest.protocol.sandbox_jobs import MIN_CREDIT_COST
from support.sandboxes import run_checked

DATA = hashlib.shake_128().digest(3 * FILE_WINDOW_BYTES + 1)
RAW_SIZES = [70_000, 200_000, 0, 5, LARGE_DATA_BYTES, LARGE_DATA_BYTES + 1, 90_000, 1]
FRAMES = [(index + 4, b"message", DATA[index:][:size]) for index, size in enumerate(RAW_SIZES)]
STREAM = b"".join(pack_frame(*frame) for frame in FRAMES)


def join_pieces(pieces):
    groups = groupby(pieces, lambda piece: piece[:2])
    return [(*head, b"".join(piece[2] for piece in group)) for head, group in groups]


def sum_credit_costs(frames):
    return sum(max(len(raw), MIN_CREDIT_COST) for *_, raw in frames)


@pytest.mark.parametrize("max_read_bytes", [9, 5000, 100_000, 10 * len(STREAM)])
def test_pieces_have_the_data_and_the_credit_cost_of_their_frames(max_read_bytes):
    generator, reader, pieces, offset = random.Random(0), JobFrameReader(), [], 0
    while offset < len(STREAM):
        read_bytes = generator.randint(1, max_read_bytes)
        pieces += reader.feed(STREAM[offset : (offset := offset + read_bytes)])
    assert join_pieces(pieces) == FRAMES
    assert sum_credit_costs(pieces) == sum_credit_costs(FRAMES)


def test_caller_can_consume_part_of_a_frame():
    generator, reader, pieces, offset = random.Random(0), JobFrameReader(), [], 0
    skip_count = 0
    while offset < len(STREAM):
        read_bytes = min(reader.get_read_size() or 100, generator.randint(1, 9000))
        data = STREAM[offset : (offset := offset + read_bytes)]
        if (job_id := reader.get_pending_job_id()) and generator.random() < 0.5:
            reader.skip_data(len(data))
            pieces.append((job_id, b"message", data))
            skip_count += 1
        else:
            pieces += reader.feed(data)
    assert join_pieces(pieces) == FRAMES
    assert skip_count > 0


def test_consecutive_large_frames_are_not_copied():
    reader = JobFrameReader()
    reader.feed((frame := pack_frame(*FRAMES[0]))[:100])
    reader.feed(frame[100:])
    head_bytes = reader.get_read_size()
    assert reader.feed(frame[:head_bytes]) == []
    data = frame[head_bytes:]
    assert reader.get_read_size() == len(data)
    [(_, _, raw)] = reader.feed(data)
    assert raw is data


def test_blocked_write_has_bounded_input_and_blocks_no_other_call(sandbox):
    chunk_bytes, offsets, is_window_full = 1 << 20, [], threading.Event()

    def iter_chunks():
        for offset in range(0, len(DATA), chunk_bytes):
            offsets.append(offset)
            if offset >= FILE_WINDOW_BYTES:
                is_window_full.set()
            yield DATA[offset : offset + chunk_bytes]

    run_checked(sandbox, "mkfifo fifo")
    with ThreadPoolExecutor(1) as executor, sandbox:  # Closing it unblocks a failed test.
        blocked_write = executor.submit(sandbox.write_file, "fifo", iter_chunks())
        is_window_full.wait()
        sandbox.write_file("other", DATA)
        assert sandbox.read_file("other") == DATA
        assert offsets[-1] <= FILE_WINDOW_BYTES + chunk_bytes
        run_checked(sandbox, "cmp fifo other")
        blocked_write.result()


def test_concurrent_transfers_keep_their_data_apart(sandbox, tmp_path):
    def copy_tree(index):
        (source := tmp_path / f"source{index}").mkdir()
        files = {str(size): DATA[index:][:size] for size in (*RAW_SIZES, 300_000, 5 << 20)}
        for name, data in files.items():
            (source / name).write_bytes(data)
        sandbox.upload(source, source.name)
        sandbox.download(source.name, copy := tmp_path / f"copy{index}")
        return {path.name: path.read_bytes() for path in copy.iterdir()} == files

    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(copy_tree, range(3))) == [True] * 3


def test_disk_limit_stops_a_write_before_its_end(pool):
    chunks = iter([DATA[: 1 << 20]] * 200)
    with pool.create(disk_mb=8) as sandbox, pytest.raises(OSError) as error_info:
        sandbox.write_file("large", chunks)
    assert error_info.value.errno in (errno.ENOSPC, errno.EDQUOT)
    assert len(list(chunks)) > 150

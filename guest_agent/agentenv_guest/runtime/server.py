"""The guest server: it reads requests from its channel, and replies to each in order.

`GuestServer._create_handler` lists every request. Saves contain journaled requests, so their names
must not change.
"""

import faulthandler
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle
from typing import Any, NoReturn

from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import (
    CONTROL_ID,
    EMPTY_REPLY_MESSAGE,
    HEADER,
    HEADER_SIZES_OFFSET,
    LARGE_PAYLOAD_BYTES,
    MAGIC,
    PROGRESS_ID,
    Frame,
    RawBytes,
    Reply,
    make_value_reply,
)
from agentenv_guest.protocol.shared_buffer import SharedReplyBuffer
from agentenv_guest.runtime import cancellation, fault_injection, saved_pickles
from agentenv_guest.runtime.adapter import EnvAdapter
from agentenv_guest.runtime.request_hooks import RequestHandler
from agentenv_guest.runtime.runner import EnvRunner, join_fields, pack_error_field
from agentenv_guest.system import fork_server
from agentenv_guest.system.blocking_io import flush_open_files, write_all
from agentenv_guest.system.overlay_archive import CheckpointError

# Requests that a replay skips, and that do not count towards the next checkpoint.
_INTERNAL_REQUESTS = (
    "prepare",
    "build",
    "checkpoint",
    "fork_checkpoint",
    "flush_files",
    "replay",
    "shelf",
    "cancel",
    "close",
)
# Small enough for pymalloc, which is faster than malloc with cold CPU caches.
_FIRST_READ_BYTES = 448


def _call_attribute(name: str, pickled_arguments: bytes, env: Any, position: int) -> Any:
    """Return the env's attribute `name`, or its result if it is callable."""
    attribute = env.get_wrapper_attr(name)
    if not callable(attribute):
        return attribute
    args, kwargs = pickle.loads(pickled_arguments)
    return attribute(*args, **kwargs)


def _inspect_attribute(name: str, reads_value: bool, env: Any, position: int) -> list[Any]:
    """Return whether the env's attribute `name` is callable, and its value if requested."""
    attribute = env.get_wrapper_attr(name)
    return [callable(attribute), attribute if reads_value and not callable(attribute) else None]


def _set_attributes(attributes: list[dict[str, bytes]], env: Any, position: int) -> None:
    for name, value in attributes[position].items():
        env.set_wrapper_attr(name, pickle.loads(value))


class GuestServer:
    def __init__(
        self, adapter: EnvAdapter, create_fork_checkpoint: Callable[[], None] | None = None
    ) -> None:
        self._adapter = adapter
        self._scheduler = adapter.checkpoint_scheduler
        self._create_fork_checkpoint = create_fork_checkpoint
        self._channel_fds: set[int] = set()
        self._shared_buffer: SharedReplyBuffer | None = None
        self._runner: EnvRunner
        self._hooks = adapter.request_hooks
        self._hooks.release_channel_in_children = self._release_channel_in_children

    def serve(self, read_fd: int, write_fd: int, once: bool = False) -> None:
        """Handle requests until the host closes the channel, or only one if `once` is true."""
        self._channel_fds, self._write_fd = {read_fd, write_fd}, write_fd
        self._hooks.channel_fds = read_fd, write_fd
        read, write, clock = os.read, os.write, time.perf_counter
        weights = cycle(self._scheduler.timing_weights)
        read_header, make_header, join = HEADER.unpack_from, HEADER.pack, b"".join
        reader: cancellation.RequestQueue | frames.FrameReader = (
            cancellation.create_request_queue(read_fd)
            if self._adapter.supports_cancellation
            else frames.FrameReader()
        )
        missing_bytes = reader.missing_bytes
        # Consecutive steps have the same sizes and message, so such a frame is parsed only once.
        cached_message, cached_prefix, cached_size, raw_start = b"", b"", 0, 0
        requests: Iterable[Frame]
        while data := read(read_fd, missing_bytes or _FIRST_READ_BYTES):
            if (
                len(data) == cached_size
                and not missing_bytes
                and data.startswith(cached_prefix, HEADER_SIZES_OFFSET)
            ):
                requests = ((read_header(data)[1], cached_message, data[raw_start:]),)
                weight = next(weights)
            else:
                requests, missing_bytes, weight = reader.feed(data), reader.missing_bytes, 1
            for request_id, request, raw in requests:
                try:
                    if request != cached_message:
                        parsed_request = frames.unpack_message(request)
                        handler, cached_message = self._create_handler(parsed_request), request
                        is_replayable = (
                            parsed_request[0] not in _INTERNAL_REQUESTS and request_id != CONTROL_ID
                        )
                        if is_replayable:
                            handler = self._hooks.wrap_handler(handler)
                        cached_prefix = (
                            frames.pack_header(0, len(request), len(raw))[HEADER_SIZES_OFFSET:]
                            + request
                        )
                        raw_start = HEADER.size + len(request)
                        cached_size = raw_start + len(raw)
                    start_time = weight and clock()
                    message, rows = handler(raw)
                    # A large observation is not joined, which would be an extra copy.
                    if rows and len(rows[-1]) >= LARGE_PAYLOAD_BYTES:
                        reply = self._pack_large_reply(request_id, message, rows, is_replayable)
                    elif len(message) + len(arrays := join(rows)) >= LARGE_PAYLOAD_BYTES:
                        reply = self._pack_large_reply(request_id, message, [arrays], is_replayable)
                    else:
                        reply = make_header(MAGIC, request_id, len(message), len(arrays))
                        reply += message + arrays
                except BaseException as error:
                    reply = frames.pack_frame(
                        request_id, join_fields([pack_error_field(-1, error)])
                    )
                    cached_message, cached_size, is_replayable = b"", 0, False
                if weight and is_replayable:
                    reply = (
                        self._scheduler.record_request(clock() - start_time, len(raw), weight)
                        + reply
                    )
                if (written := write(write_fd, reply)) < len(reply):
                    write_all(write_fd, reply[written:])
                if once:
                    return

    def _pack_large_reply(
        self, request_id: int, message: bytes, rows: list[RawBytes], allows_shared_buffer: bool
    ) -> bytes:
        """Return the bytes for the channel: only a header, if the shared buffer takes the rest."""
        frames.check_sizes(len(message), raw_size := sum(map(len, rows)))
        if (
            allows_shared_buffer
            and self._shared_buffer
            and self._shared_buffer.try_write([message, *rows], len(message) + raw_size)
        ):
            return frames.pack_header(
                request_id, len(message), raw_size | frames.SHARED_BUFFER_FLAG
            )
        return b"".join([frames.pack_header(request_id, len(message), raw_size), message, *rows])

    def _create_handler(self, request: list[Any]) -> RequestHandler:
        """Return a function that runs `request` on a raw part. It can be called repeatedly."""
        match request:
            case ["step", indices, autoreset_mode, action_format, *_]:
                slots = self._runner.select_slots(indices)
                decode_actions = self._adapter.create_action_decoder(action_format, len(slots))
                return self._hooks.wrap_step_handler(
                    self._runner.create_step_handler(slots, autoreset_mode, decode_actions)
                )
            case ["reset", indices]:
                slots = self._runner.select_slots(indices)
                return lambda raw: self._runner.reset(slots, *pickle.loads(raw))
            case ["call", indices, name]:
                slots = self._runner.select_slots(indices)
                return lambda raw: self._runner.apply_to_envs(
                    slots, partial(_call_attribute, name, raw)
                )
            case ["inspect", indices, name, reads_value]:
                slots = self._runner.select_slots(indices)
                inspect = partial(_inspect_attribute, name, reads_value)
                return lambda raw: self._runner.apply_to_envs(slots, inspect)
            case ["set", indices]:
                slots = self._runner.select_slots(indices)
                return lambda raw: self._runner.apply_to_envs(
                    slots, partial(_set_attributes, pickle.loads(raw))
                )
            case ["reseed", indices]:
                slots = self._runner.select_slots(indices)
                return lambda raw: self._runner.reseed_envs(slots, pickle.loads(raw))
            case ["drop", indices]:
                return lambda raw: self._drop_envs(indices)
            case ["verify_infos", is_enabled]:
                return lambda raw: self._set_info_verification(is_enabled)
            case ["prepare", frames.PYTHON_VERSION]:
                return lambda raw: self._prepare_template(*pickle.loads(raw))
            case ["prepare", trainer_version]:  # Its pickles may hold bytecode.
                raise RuntimeError(
                    f"the trainer runs Python {trainer_version}, but the guest runs Python "
                    f"{frames.PYTHON_VERSION}. Use a rootfs_image with the trainer's version."
                )
            case ["build", progress_interval, memory_checkpoint_interval, journal_bytes]:
                self._scheduler.configure(memory_checkpoint_interval, journal_bytes)
                return lambda raw: self._create_envs(progress_interval, *pickle.loads(raw))
            case ["checkpoint"]:
                return lambda raw: self._scheduler.take_checkpoint(self._runner.dump_state)
            case ["fork_checkpoint"]:
                return lambda raw: self._handle_fork_checkpoint()
            case ["shelf"]:  # frames.SHARED_BUFFER_REQUEST
                return lambda raw: self._attach_shared_buffer()
            case ["flush_files"]:
                return lambda raw: self._flush_files()
            case ["replay"]:
                return self._replay_journal
            case ["inject_fault", fault, amount]:
                return partial(self._inject_fault, fault, amount)
            case ["cancel"]:  # It has taken effect while it was queued.
                return lambda raw: (EMPTY_REPLY_MESSAGE, [])
            case ["close"]:
                return lambda raw: self._close()
        if handler := self._hooks.create_handler(request):
            return handler
        raise frames.ProtocolError(f"unknown request {request!r:.100}")

    def _prepare_template(self, *arguments: Any) -> Reply:
        """Do the imports that each clone of this template would otherwise repeat."""
        faulthandler.enable()
        return make_value_reply(self._adapter.prepare_template(*arguments))

    def _report_progress(self, position: int) -> None:
        write_all(self._write_fd, frames.pack_frame(PROGRESS_ID, frames.pack_message(position)))

    def _create_envs(
        self, progress_interval: float, pickled_factories: list[bytes], seed: int, state: bytes
    ) -> Reply:
        self._release_channel_in_children()
        self._adapter.after_fork()
        self._runner = EnvRunner(self._adapter, pickled_factories, self._report_progress)
        self._runner.progress_interval = progress_interval
        self._hooks.pack_state = self._runner.pack_state
        self._hooks.list_envs = lambda: [slot.env for slot in self._runner.slots]
        if state:
            return self._runner.load_state(self._hooks.resolve_state(state))
        self._adapter.seed_global_rngs(seed)
        return self._runner.create_envs()

    def _release_channel_in_children(self) -> None:
        """A child must not keep the channel open after this process exits."""
        os.register_at_fork(after_in_child=self._release_channel)

    def _release_channel(self) -> None:
        fork_server.replace_with_null(self._channel_fds)
        self._channel_fds = set()

    def _attach_shared_buffer(self) -> Reply:
        # The host has released the old buffer, even if mapping the new one fails.
        self._shared_buffer = None
        self._shared_buffer = SharedReplyBuffer(fork_server.receive_fd())
        return EMPTY_REPLY_MESSAGE, []

    def _handle_fork_checkpoint(self) -> Reply:
        """Reply with None, or the failure reason. Each clone also replies, once it is ready."""
        assert self._create_fork_checkpoint is not None
        self._shared_buffer = None  # The checkpoint would share its memory.
        try:
            self._create_fork_checkpoint()
        except CheckpointError as error:
            return make_value_reply(str(error))
        self._adapter.after_fork()
        return make_value_reply(None)

    def _replay_journal(self, journal: RawBytes) -> Reply:
        """Run each request in `journal` again, and reply with each env's digest or None."""
        handlers: dict[bytes, RequestHandler] = {}
        start_time = last_report_time = time.perf_counter()
        self._runner.reports_every_env = False
        journal_frames = frames.FrameReader().feed(bytes(journal))
        for _, _, raw in journal_frames:
            # The replay below ignores exceptions, but missing code for a save must fail the load.
            if saved_pickles.is_envelope(bytes(raw[:64])):
                pickle.loads(raw)
        messages = {message for _, message, _ in journal_frames}
        step_requests = {
            message for message in messages if frames.unpack_message(message)[0] == "step"
        }
        last_step = next(
            (frame for frame in reversed(journal_frames) if frame[1] in step_requests), None
        )
        for frame in journal_frames:
            _, request, raw = frame
            if request not in handlers:
                parsed_request = frames.unpack_message(request)
                if parsed_request[0] in _INTERNAL_REQUESTS:
                    continue
                handlers[request] = self._hooks.wrap_handler(self._create_handler(parsed_request))
            try:
                handlers[request](raw)
            except Exception:
                # Either the original request also raised, or the digests will not match.
                del handlers[request]
            if self._hooks.has_unverifiable_state():
                return make_value_reply([None] * len(self._runner.slots))
            if frame is last_step:
                self._runner.update_filesystem_digests()
            if (now := time.perf_counter()) - last_report_time > self._runner.progress_interval:
                self._report_progress(0)
                last_report_time = now
        if request_count := len(journal_frames):
            mean_seconds = (time.perf_counter() - start_time) / request_count
            mean_bytes = len(journal) // request_count
            self._scheduler.record_request(mean_seconds, mean_bytes, request_count)
        self._runner.reports_every_env = True
        digests = [slot.digest ^ slot.filesystem_digest for slot in self._runner.slots]
        is_repeatable = self._adapter.is_replay_repeatable()
        return make_value_reply(digests if is_repeatable else [None] * len(digests))

    def _flush_files(self) -> Reply:
        flush_open_files()
        return EMPTY_REPLY_MESSAGE, []

    def _set_info_verification(self, is_enabled: bool) -> Reply:
        self._runner.verifies_infos = is_enabled
        return EMPTY_REPLY_MESSAGE, []

    def _drop_envs(self, indices: list[int]) -> Reply:
        for slot in self._runner.select_slots(indices):
            slot.drop_env()
        return EMPTY_REPLY_MESSAGE, []

    def _inject_fault(self, fault: str, amount: float, frame: RawBytes) -> Reply:
        ((request_id, request, raw),) = frames.FrameReader().feed(bytes(frame))
        handle_request = partial(self._create_handler(frames.unpack_message(request)), raw)
        return fault_injection.inject_fault(
            fault, amount, request_id, self._write_fd, handle_request
        )

    def _close(self) -> NoReturn:
        self._runner.close()
        flush_open_files()  # Unlike a normal exit, `os._exit` does not.
        sys.stdout.flush()
        os._exit(0)

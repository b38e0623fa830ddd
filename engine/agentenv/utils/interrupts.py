"""Runs code that an asynchronous exception, such as KeyboardInterrupt, must not leave half done.

Python runs signal handlers only in the main thread, so such code runs in another thread while the
main thread waits. That costs a thread start, which is too much for the code of each step.
"""

import _thread
import contextlib
import threading
from collections.abc import Callable, Generator
from functools import wraps
from typing import Any


def run_atomically[T](function: Callable[..., T], *args: Any) -> T:
    """Return `function(*args)`. If the caller is interrupted, it has run completely or not at all.

    `function` must not block, or acquire a lock that the caller holds.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return function(*args)
    # `Thread` and `Event` take locks in Python code, which an interrupt can leave locked.
    claim, completion = threading.Lock(), threading.Lock()
    completion.acquire()
    results: list[T] = []
    errors: list[BaseException] = []

    def run_function() -> None:
        if claim.acquire(blocking=False):
            try:
                results.append(function(*args))
            except BaseException as error:
                errors.append(error)
            completion.release()

    try:
        _thread.start_new_thread(run_function, ())
        completion.acquire()
    except BaseException:
        if not claim.acquire(blocking=False):
            while not (results or errors):
                with contextlib.suppress(BaseException):  # A repeated interrupt.
                    completion.acquire()
        raise
    if errors:
        raise errors.pop()
    return results.pop()


def atomic[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function, so that each call goes through `run_atomically`."""

    @wraps(function)
    def call_atomically(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_atomically(lambda: function(*args, **kwargs))

    return call_atomically


def atomic_between_yields[**P, Y, T](
    function: Callable[P, Generator[Y, None, T]],
) -> Callable[P, Generator[Y, None, T]]:
    """Decorate a generator function, so that it can be interrupted only where it yields."""

    @wraps(function)
    def advance_atomically(*args: P.args, **kwargs: P.kwargs) -> Generator[Y, None, T]:
        generator = function(*args, **kwargs)
        try:
            while True:
                yield run_atomically(next, generator)
        except StopIteration as stop:
            result: T = stop.value
            return result
        except BaseException:
            run_atomically(generator.close)
            raise

    return advance_atomically

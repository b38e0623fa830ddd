"""Workers for `multiprocessing`'s other start methods. Each imports this module, so it is small."""

import multiprocessing
from multiprocessing.shared_memory import SharedMemory


def update_shared_state(counter, memory_name, index):
    for _ in range(200):
        with counter.get_lock():
            counter.value += 1
    memory = SharedMemory(memory_name)
    memory.buf[index] = b"ab"[index]
    memory.close()


def run_workers(start_method):
    """Return a counter and shared memory that two workers updated, and the result of a pool."""
    context = multiprocessing.get_context(start_method)
    counter, memory = context.Value("i"), SharedMemory(create=True, size=2)
    workers = [
        context.Process(target=update_shared_state, args=(counter, memory.name, index))
        for index in range(2)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    content = bytes(memory.buf)
    memory.close()
    memory.unlink()
    with context.Pool(1) as pool:
        return counter.value, content, pool.map(abs, [-1])

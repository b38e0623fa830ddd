"""An env that uses `multiprocessing`. The tests import it, and also run it as `__main__`."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from support.envs import ControlledEnv

offset = 0


@dataclass
class WorkerResult:
    value: int


def set_offset(value):
    global offset
    offset = value


def add_offset(value):
    return WorkerResult(value + offset)


def put_value(queue):
    queue.put(WorkerResult(7))


def increment_counter(counter):
    for _ in range(200):
        with counter.get_lock():
            counter.value += 1


class MultiprocessingEnv(ControlledEnv):
    def __init__(self):
        super().__init__()
        self.pool = multiprocessing.Pool(1, set_offset, (10,))

    def use_pool(self):
        results = self.pool.map(add_offset, [1, 2])
        return results == [WorkerResult(11), WorkerResult(12)]

    def use_queue(self):
        queue = multiprocessing.Queue()
        process = multiprocessing.Process(target=put_value, args=(queue,))
        process.start()
        result = queue.get()
        process.join()
        return result == WorkerResult(7) and process.exitcode == 0

    def use_executor(self):
        with ProcessPoolExecutor(1, initializer=set_offset, initargs=(20,)) as executor:
            return executor.submit(add_offset, 1).result() == WorkerResult(21)

    def use_shared_value(self):
        counter = multiprocessing.Value("i")
        processes = [
            multiprocessing.Process(target=increment_counter, args=(counter,)) for _ in range(2)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        return counter.value == 400

    def close(self):
        self.pool.terminate()
        self.pool.join()

"""Runtimes whose clock and randomness the test controls."""

import random
from concurrent.futures import Executor, Future

from coldfold_storage.runtime import Runtime

NEW_YEAR_2027 = 1_798_761_600.0


class InlinePool(Executor):
    def submit(self, function, /, *args, **kwargs):
        future = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


class ManualRuntime(Runtime):
    """Seeded and without threads. Time passes only in `sleep`."""

    shares_store_clock = False

    def __init__(self, seed=0, time=NEW_YEAR_2027):
        self.time = time
        self.random = random.Random(seed)

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds

    def random_bytes(self, count):
        return self.random.randbytes(count)

    def create_pool(self, workers):
        return InlinePool()

    def run_periodically(self, action, every_seconds):
        return lambda: None

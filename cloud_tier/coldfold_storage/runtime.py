"""The clock, randomness and threads. They are injected, so that a seed replays a whole simulation."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Self

MINUTE = 60.0
HOUR = 60 * MINUTE
DAY = 24 * HOUR

REQUESTS_IN_FLIGHT = 16
"""How many small requests to overlap, so that a store's latency does not add up."""


class Runtime:
    """The host's real clock, randomness and threads. Tests and simulations subclass it."""

    shares_store_clock = True
    """False for an injected clock, which is unrelated to a real store's timestamps."""

    def now(self) -> float:
        """Return the time in seconds since the Unix epoch."""
        return time.time()

    def sleep(self, seconds: float) -> None:
        """Block the calling thread. A simulation advances its clock instead."""
        time.sleep(seconds)

    def random_bytes(self, count: int) -> bytes:
        """Return `count` bytes, which are cryptographically random except in tests."""
        return os.urandom(count)

    def generate_name(self) -> str:
        """Return 16 random hexadecimal digits."""
        return self.random_bytes(8).hex()

    def count_cores(self) -> int:
        """Return the number of cores that this process may use."""
        return len(os.sched_getaffinity(0))

    def create_pool(self, workers: int) -> Executor:
        """Return a thread pool. All workers come from here, so that a simulation can run tasks inline."""
        return ThreadPoolExecutor(workers)

    def run_periodically(self, action: Callable[[], None], every_seconds: float) -> Callable[[], None]:
        """Call `action` in the background until the returned function is called."""
        stopped = threading.Event()

        def loop() -> None:
            while not stopped.wait(every_seconds):
                action()

        threading.Thread(target=loop, daemon=True).start()
        return stopped.set

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], workers: int = REQUESTS_IN_FLIGHT
    ) -> Generator[Result]:
        """Yield `function(item)` in order. At most `workers` + 1 results are pending, which bounds memory."""
        with BoundedExecutor[Result](self, workers, max_pending=workers + 1) as executor:
            for item in items:
                executor.submit(partial(function, item))
                yield from executor.drain(workers)
            yield from executor.drain()


class BoundedExecutor[Result]:
    """Runs tasks on `workers` threads and returns their results in submission order, on the calling thread.

    A task is pending until its result is taken; `max_pending` and `max_bytes` bound the pending tasks.
    Leaving the `with` block cancels those that have not started and, with `wait_on_exit`, waits for the rest.
    """

    def __init__(
        self,
        runtime: Runtime,
        workers: int = REQUESTS_IN_FLIGHT,
        *,
        max_pending: int = REQUESTS_IN_FLIGHT,
        max_bytes: int = sys.maxsize,
        wait_on_exit: bool = True,
    ) -> None:
        self._pool = runtime.create_pool(workers)
        self._max_pending, self._max_bytes, self._wait_on_exit = max_pending, max_bytes, wait_on_exit
        self._pending: deque[tuple[Future[Result], int]] = deque()
        self._pending_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=self._wait_on_exit, cancel_futures=True)

    def submit(self, task: Callable[[], Result], size_bytes: int = 0) -> list[Result]:
        """Start `task`, which occupies `size_bytes`. Return the results taken to stay within the bounds."""
        results = list(self.drain(self._max_pending - 1))
        while self._pending and self._pending_bytes + size_bytes > self._max_bytes:
            results.append(self._take_result())
        self._pending.append((self._pool.submit(task), size_bytes))
        self._pending_bytes += size_bytes
        return results

    def take_completed(self) -> Generator[Result]:
        """Yield the results that are available without waiting."""
        while self._pending and self._pending[0][0].done():
            yield self._take_result()

    def drain(self, max_pending: int = 0) -> Generator[Result]:
        """Wait for and yield results until at most `max_pending` tasks are pending."""
        while len(self._pending) > max_pending:
            yield self._take_result()

    def _take_result(self) -> Result:
        future, size_bytes = self._pending.popleft()
        self._pending_bytes -= size_bytes
        return future.result()

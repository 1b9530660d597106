"""Processes as greenlets on one simulated clock. Control switches only when one of them waits."""

import heapq
import itertools
import random
from contextlib import suppress

from greenlet import getcurrent, greenlet

from coldfold_storage.runtime import Runtime
from tests.runtimes import NEW_YEAR_2027


class ProcessKilled(BaseException):
    """Ends a process. Whatever it tries while unwinding no longer reaches the store."""


class Scheduler:
    def __init__(self):
        self.time = NEW_YEAR_2027
        self._queue = []
        self._order = itertools.count()
        self._main = getcurrent()

    def now(self):
        return self.time

    @property
    def is_idle(self):
        return not self._queue

    def start(self, function, after_seconds=0.0):
        self.wake(greenlet(function, self._main), after_seconds)

    def wake(self, task, after_seconds):
        heapq.heappush(self._queue, (self.time + after_seconds, next(self._order), task))

    def sleep(self, seconds):
        self.wake(getcurrent(), seconds)
        self._main.switch()

    def suspend(self, store_greenlet):
        """Suspend the current greenlet, after passing it to `store_greenlet` for a later `wake`."""
        store_greenlet(getcurrent())
        self._main.switch()

    def run_for(self, seconds):
        end = self.time + seconds
        while self._queue and self._queue[0][0] <= end:
            self._resume_next()
        self.time = end

    def run_until_idle(self):
        while self._queue:
            self._resume_next()

    def abort(self):
        """Unwind the greenlets that a failure left waiting, so that they close their files."""
        while self._queue:
            if task := self._queue.pop()[2]:
                with suppress(BaseException):
                    task.throw()

    def _resume_next(self):
        self.time, _, task = heapq.heappop(self._queue)
        task.switch()


class Process(Runtime):
    """One run of one command. `system` is set if it has a key, and `runs_jobs` if it may commit."""

    def __init__(self, scheduler, name, seed, *, system=None, runs_jobs=False, skew_seconds=0.0):
        self.scheduler, self.name = scheduler, name
        self.system, self.runs_jobs, self.skew_seconds = system, runs_jobs, skew_seconds
        self.random = random.Random(seed)
        self.started = scheduler.time
        self.is_alive = True
        self.is_suspended = False

    def now(self):
        return self.scheduler.time + self.skew_seconds

    def sleep(self, seconds):
        if self.is_alive:
            self.scheduler.sleep(seconds)
        if not self.is_alive:
            raise ProcessKilled

    def random_bytes(self, count):
        return self.random.randbytes(count)

    def count_cores(self):
        return 2

    def create_pool(self, workers):
        return ShuffledPool(self.random, workers)

    def run_periodically(self, action, every_seconds):
        stopped = []

        def run_action():
            # A suspended process misses its heartbeats, and writes none after it resumes.
            if not stopped and self.is_alive and not self.is_suspended:
                self.scheduler.start(run_action, every_seconds)
                try:
                    action()
                except ProcessKilled:
                    return

        self.scheduler.start(run_action, every_seconds)
        return lambda: stopped.append(True)


class ShuffledPool:
    """Runs its calls at seeded times and out of order, as threads might."""

    def __init__(self, random, workers):
        self._random, self._workers = random, workers
        self._waiting = []

    def submit(self, function, /, *args, **kwargs):
        call = _InlineFuture(self, lambda: function(*args, **kwargs))
        self._waiting.append(call)
        while self._waiting and self._random.random() < 0.5:
            self.run_one()
        return call

    def run_one(self):
        self._waiting.pop(self._random.randrange(min(len(self._waiting), self._workers))).run()

    def shutdown(self, wait=True, *, cancel_futures=False):
        while self._waiting and not cancel_futures:
            self.run_one()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.shutdown()


class _InlineFuture:
    def __init__(self, pool, function):
        self._pool, self._function = pool, function
        self._result = None
        self._callbacks = []

    def run(self):
        try:
            self._result = self._function(), None
        except Exception as error:
            self._result = None, error
        for callback in self._callbacks:
            callback(self)

    def done(self):
        return self._result is not None

    def exception(self):
        while not self.done():
            self._pool.run_one()
        return self._result[1]

    def result(self, timeout=None):
        if error := self.exception():
            raise error
        return self._result[0]

    def add_done_callback(self, callback):
        if self.done():
            callback(self)
        else:
            self._callbacks.append(callback)

"""The report of a job run."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

log = logging.getLogger("coldfold.jobs")
log.addHandler(logging.NullHandler())


class JobReport(msgspec.Struct):
    """The counters, stage durations and problems of one job."""

    job: str
    runs: list[int] = []
    """The commit numbers of its leases; empty if there was nothing to do."""
    counts: dict[str, int] = {}
    seconds: dict[str, float] = {}
    problems: list[str] = []
    """The errors for which the job skipped an object or a snapshot, and continued."""
    damage_found: bool = False

    def add_count(self, name: str, amount: int = 1) -> None:
        """Add `amount` to the counter `name`. A counter that stays 0 is omitted."""
        if amount:
            self.counts[name] = self.counts.get(name, 0) + amount

    def record_problem(self, message: str) -> None:
        """Log and record `message`, once."""
        if message not in self.problems:
            log.warning(message)
            self.problems.append(message)

    def record_damage(self, message: str) -> None:
        """Record `message` as a problem, and set `damage_found`."""
        self.damage_found = True
        self.record_problem(message)

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        """Add the duration of the `with` block to `seconds[stage]`."""
        log.info("%s: %s", self.job, stage)
        start = time.perf_counter()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - start

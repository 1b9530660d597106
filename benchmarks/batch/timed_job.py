"""Runs one job in a process of its own, and prints its times, memory and requests as JSON."""

import argparse
import os
import re
import time
from pathlib import Path

import msgspec

from coldfold.tuning import tune_process
from coldfold_jobs.dedup.batch import run_batch_dedup
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.engines.spark import SparkEngine
from coldfold_jobs.gc.batch import run_batch_gc
from coldfold_storage.repository import open_repository
from coldfold_storage.store.metered import StoreUsage


class Timing(msgspec.Struct):
    seconds: float
    startup_seconds: float
    stage_seconds: dict[str, float]
    counts: dict[str, int]
    driver_bytes: int
    task_bytes: int
    """The peak of the largest Python worker; 0 on the local engine, whose tasks run in the driver."""
    requests: StoreUsage


def _read_peak_bytes(pid: int) -> int:
    """Not getrusage, whose peak a process inherits from its parent."""
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def _read_max_worker_bytes(pid: int) -> int:
    children = [
        child for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()
    ]
    peak_bytes = 0
    if b"coldfold_jobs.engines.spark_daemon" in Path(f"/proc/{pid}/cmdline").read_bytes():
        peak_bytes = _read_peak_bytes(pid)
    return max([peak_bytes, *(_read_max_worker_bytes(int(child)) for child in children)])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=["dedup", "gc"])
    parser.add_argument("directory")
    parser.add_argument("--master")
    parser.add_argument("--cores", type=int)
    arguments = parser.parse_args()
    if arguments.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.cores])

    tune_process()
    repository = open_repository(arguments.directory)
    spark = SparkEngine(arguments.master) if arguments.master else None
    launched = time.perf_counter()
    if spark:
        context = spark.start(0)
        # Start-up ends when every executor has run a task.
        context.parallelize(range(8), 8).count()
    started = time.perf_counter()
    engine = spark or LocalEngine(repository.runtime)
    report = (run_batch_dedup if arguments.job == "dedup" else run_batch_gc)(repository, engine)
    seconds = time.perf_counter() - started
    if report.problems:
        raise RuntimeError(report.problems)
    timing = Timing(
        seconds,
        started - launched,
        report.seconds,
        report.counts,
        _read_peak_bytes(os.getpid()),
        _read_max_worker_bytes(os.getpid()),
        repository.metered.usage,
    )
    if spark:
        spark.close()
        if not timing.task_bytes:
            raise RuntimeError("no Python worker of Spark was found, so a task's memory is unknown")
    print(msgspec.json.encode(timing).decode())


if __name__ == "__main__":
    main()

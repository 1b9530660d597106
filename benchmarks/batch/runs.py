"""Takes a repository through the workload, timing each job on a copy and verifying what it left."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from benchmarks.batch import fleet
from benchmarks.batch.timed_job import Timing
from benchmarks.batch.workload import Workload
from coldfold_jobs.retention import forget_snapshots
from coldfold_storage.repository import Repository, open_repository

BATCHES = ["first", "incremental"]


class EngineSetup(msgspec.Struct, frozen=True):
    master: str | None = None
    """None for the local engine."""
    cores: int | None = None


class WorkloadRunner:
    def __init__(self, directory: Path, workload: Workload) -> None:
        self.directory, self.workload = directory, workload
        self.repository = fleet.create_benchmark_repository(str(directory))
        self._submitted: list[str] = []

    def dedup(self, batch: str, setups: dict[str, EngineSetup]) -> dict[str, Timing]:
        fleet.submit(self.repository, self.workload, batch)
        self._submitted.append(batch)
        return self._time(
            "dedup", setups, lambda repository: fleet.verify_dedup(repository, self.workload, self._submitted)
        )

    def upload(self) -> None:
        fleet.upload(self.repository)

    def gc(self, setups: dict[str, EngineSetup]) -> dict[str, Timing]:
        """As in the paper, the first batch is removed."""
        first = {fleet.make_snapshot_id("first", file) for file in range(self.workload.files)}
        forget_snapshots(
            self.repository, lambda snapshots: [snapshot for snapshot in snapshots if snapshot.id in first]
        )
        return self._time("gc", setups, lambda repository: fleet.verify_gc(repository, self.workload))

    def _time(
        self, job: str, setups: dict[str, EngineSetup], verify: Callable[[Repository], None]
    ) -> dict[str, Timing]:
        """The last setup works on the repository itself, which so moves on."""
        timings: dict[str, Timing] = {}
        for name, setup in setups.items():
            is_last = len(timings) == len(setups) - 1
            directory = self.directory if is_last else self.directory.with_suffix(".copy")
            if not is_last:
                # Objects never change, so hard links make a true copy.
                subprocess.run(["cp", "-al", self.directory, directory], check=True)
            timings[name] = _run(job, directory, setup)
            verify(open_repository(str(directory)))
            if not is_last:
                shutil.rmtree(directory)
        return timings


def _run(job: str, directory: Path, setup: EngineSetup) -> Timing:
    options = [f"--{name}={value}" for name, value in msgspec.structs.asdict(setup).items() if value]
    command = [sys.executable, "-m", "benchmarks.batch.timed_job", job, str(directory), *options]
    subprocess.run(["sync"], check=True)
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return msgspec.json.decode(output.splitlines()[-1], type=Timing)

"""SIGKILL of real processes against SeaweedFS. Only descendants of this test are killed, by their ids."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from coldfold.workflows.check import CheckRequest, run_check
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.retention import forget_snapshots
from coldfold_placement.policy import make_policy
from coldfold_storage import layout
from coldfold_storage.commits import read_newest_commit
from coldfold_storage.config import ChunkSizes
from coldfold_storage.runtime import Runtime
from coldfold_storage.store.locations import open_backend
from tests.harness import PASSPHRASE, Fleet, run_coldfold

SEED = int(os.environ.get("KILL_SEED", "0"))
SPARK = ("--master", "local-cluster[2,1,1024]")
TIMEOUT_SECONDS = 300


class ProcessKiller:
    def __init__(self, fleet):
        self.fleet, self.random = fleet, random.Random(SEED)
        self._store = open_backend(fleet.location)
        self._processes = []

    def make_environment(self, system):
        return {
            "COLDFOLD_REPOSITORY": self.fleet.location,
            "COLDFOLD_PASSWORD": PASSPHRASE,
            "COLDFOLD_SYSTEM": system.name if system else "jobs",
            "COLDFOLD_STATE_DIR": str(system.state_dir if system else self.fleet.directory / "jobs"),
            "SPARK_LOCAL_DIRS": str(self.fleet.directory / "spark"),
            "SPARK_WORKER_DIR": str(self.fleet.directory / "spark"),
        }

    def start(self, *arguments, system=None):
        command = [sys.executable, "-m", "coldfold", *map(str, arguments)]
        with open(self.fleet.directory / "output", "ab") as output:
            process = subprocess.Popen(
                command,
                env=os.environ | self.make_environment(system),
                stdout=output,
                stderr=output,
                process_group=0,
            )
        self._processes.append(process)
        return process

    def run(self, *arguments, system=None):
        run_coldfold(*arguments, env=self.make_environment(system), timeout=TIMEOUT_SECONDS)

    def wait_for_writes(self, process, prefix, max_writes):
        """Wait for a random number of new objects, which unlike a delay is independent of host speed."""
        before, expected_count = self._list_keys(prefix), self.random.randint(1, max_writes)
        wait_until(
            lambda: process.poll() is not None or len(self._list_keys(prefix) - before) >= expected_count
        )

    def kill_midway(self, *arguments, prefix, max_writes, system=None):
        """Start a command and kill it after some writes. Return True if it was still running."""
        process = self.start(*arguments, system=system)
        self.wait_for_writes(process, prefix, max_writes)
        process.kill()
        assert process.wait() in (0, -signal.SIGKILL), self.read_output()
        return process.returncode != 0

    def read_output(self):
        return (self.fleet.directory / "output").read_text()[-3000:]

    def clean_up(self):
        for process in self._processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _list_keys(self, prefix):
        return {info.key for info in self._store.list(prefix)}


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def iter_descendants(pid):
    for children_file in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, children_file.read_text().split()):
                yield child
                yield from iter_descendants(child)


def list_executors(process):
    """Return the ids of the Spark executors that run Python workers, and so have been given tasks."""
    pids = []
    for pid in iter_descendants(process.pid):
        with suppress(OSError):
            if b"CoarseGrainedExecutorBackend" in Path(f"/proc/{pid}/cmdline").read_bytes() and any(
                iter_descendants(pid)
            ):
                pids.append(pid)
    return pids


@pytest.fixture
def killer(tmp_path, seaweed_bucket):
    fleet = Fleet(
        tmp_path,
        runtime=Runtime(),
        location=seaweed_bucket,
        policy=make_policy(container_bytes=64 << 10),
        chunking=ChunkSizes(1024, 4096, 16384),
        part_blocks=16,
        bucket_entries=256,
    )
    killer = ProcessKiller(fleet)
    yield killer
    killer.clean_up()


def add_two_systems(fleet):
    rng = random.Random(SEED)
    shared = {f"shared{n}": rng.randbytes(20_000) for n in range(40)}
    unique = [{f"shared{n}-own": rng.randbytes(20_000) for n in range(40)} for _ in "ab"]
    return [
        fleet.add_system(name).write_files(shared | files) for name, files in zip("ab", unique, strict=True)
    ]


def assert_intact(fleet, systems):
    for system in systems:
        assert {snapshot.state for snapshot in fleet.list_snapshots(system.name)} == {"ready"}
        assert system.restore_and_read(fleet.list_snapshots(system.name)[-1].id) == system.read_files()
    report = run_check(fleet.repository, LocalEngine(fleet.runtime), CheckRequest("checksums"))
    assert (report.damage, report.affected) == ([], [])


def test_killed_agents_and_local_jobs_lose_nothing(killer):
    fleet = killer.fleet
    a, b = add_two_systems(fleet)
    kill_count = killer.kill_midway("submit", a.source, system=a, prefix=layout.RECIPES, max_writes=5)
    killer.run("submit", a.source, system=a)
    kill_count += killer.kill_midway("dedup", prefix=layout.RUNS, max_writes=10)
    killer.run("dedup")
    for _ in range(2):
        kill_count += killer.kill_midway("upload", system=a, prefix=layout.DATA, max_writes=5)
    killer.run("upload", system=a)
    kill_count += killer.kill_midway("finalize", prefix=layout.SLOTS, max_writes=10)
    kill_count += killer.kill_midway("backup", b.source, system=b, prefix=layout.DATA, max_writes=5)
    killer.run("backup", b.source, system=b)
    assert_intact(fleet, [a, b])

    forget_snapshots(
        fleet.repository, lambda snapshots: [snapshot for snapshot in snapshots if snapshot.system == "a"]
    )
    kill_count += killer.kill_midway(
        "gc", "--grace", "0s", prefix=f"{layout.DATA}{layout.GC_UPLOADER}/", max_writes=5
    )
    assert b.restore_and_read(fleet.list_snapshots("b")[-1].id) == b.read_files()
    killer.run("gc", "--grace", "0s")
    assert_intact(fleet, [b])
    stored_bytes = sum(info.size_bytes for info in fleet.repository.store.list(layout.DATA))
    assert stored_bytes < 1.1 * sum(map(len, b.read_files().values()))
    assert kill_count >= 4


def test_a_killed_spark_driver_and_executor_lose_nothing(killer, java):
    fleet = killer.fleet
    systems = add_two_systems(fleet)
    for system in systems:
        system.submit()
    assert killer.kill_midway("dedup", "--master", "local[2]", prefix=layout.RUNS, max_writes=10)
    assert read_newest_commit(fleet.repository.store).lease_owner

    # The first driver's tasks may still be writing.
    rerun = killer.start("dedup", *SPARK)
    wait_until(lambda: rerun.poll() is not None or list_executors(rerun))
    run = read_newest_commit(fleet.repository.store).number
    killer.wait_for_writes(rerun, layout.make_run_object_key(run, "", "").removesuffix("-"), max_writes=10)
    os.kill(killer.random.choice(list_executors(rerun)), signal.SIGKILL)
    assert rerun.wait(TIMEOUT_SECONDS) == 0, killer.read_output()

    for system in systems:
        system.upload()
    fleet.finalize()
    assert_intact(fleet, systems)

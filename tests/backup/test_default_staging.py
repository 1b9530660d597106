"""A deferred upload does not depend on recently modified files, within a budget."""

import os
import shutil
import time
from types import SimpleNamespace

import pytest

from coldfold_agent import processes
from coldfold_agent.listing.entries import format_path
from coldfold_agent.listing.locations import iter_lost_paths
from coldfold_agent.submit import staging
from coldfold_agent.submit.submit import submit_snapshot
from coldfold_placement.policy import make_policy
from coldfold_storage import layout
from coldfold_storage.runtime import Runtime
from tests.harness import Fleet, make_random_bytes, read_files, run_coldfold, run_coldfold_json

MIB = 1 << 20


def run_jobs_and_upload(system):
    for _ in range(3):
        system.fleet.dedup()
        system.upload()
        system.fleet.finalize()


def limit_free_space(monkeypatch, free_bytes):
    def get_disk_usage(spool_path):
        return SimpleNamespace(free=free_bytes - spool_path.stat().st_size)

    monkeypatch.setattr(shutil, "disk_usage", get_disk_usage)


@pytest.mark.parametrize(("flags", "expected_state"), [((), "ready"), (("--no-stage",), "partial")])
def test_submit_stages_by_default(disk_system, flags, expected_state):
    files = disk_system.write_files(
        {"image": make_random_bytes(9 * MIB), "log": make_random_bytes(9000, 1)}
    ).read_files()
    location = disk_system.fleet.location
    snapshot_id = run_coldfold_json("submit", disk_system.source, *flags, repository=location)["id"]
    disk_system.write_files({"image": make_random_bytes(9 * MIB, 2), "log": None})
    disk_system.fleet.dedup()
    run_coldfold("upload", repository=location, expected_exit_code=3 if flags else 0)
    disk_system.fleet.dedup()
    assert disk_system.fleet.get_snapshot(snapshot_id).state == expected_state
    assert read_files(disk_system.restore(snapshot_id)[0]) == ({} if flags else files)


@pytest.mark.parametrize(
    ("priority_names", "expected_staged", "expected_lost"),
    [((), {"c", "f"}, {"a", "b", "d"}), (("a",), {"a", "c"}, {"b", "d", "e"})],
)
def test_the_budget_goes_to_the_newest_files(
    tmp_path, monkeypatch, priority_names, expected_staged, expected_lost
):
    nas_system = Fleet(tmp_path).add_system("nas")
    ages_in_hours = {"a": 6, "b": 5, "c": 1, "d": 4, "e": 3, "f": 2}
    for name, age in ages_in_hours.items():
        nas_system.write_files({name: make_random_bytes(2 * MIB, age)})
        os.utime(nas_system.source / name, (0, time.time() - age * 3600))
    limit_free_space(monkeypatch, 12 * MIB)
    priority_paths = [bytes(nas_system.source / name) for name in priority_names]
    snapshot_id = nas_system.submit(stage_recent=True, priority_paths=priority_paths)
    (spool,) = nas_system.state_dir.rglob("spool")
    assert spool.stat().st_size <= 6 * MIB
    nas_system.write_files(dict.fromkeys(ages_in_hours))
    run_jobs_and_upload(nas_system)
    lost = {
        os.path.basename(format_path(p))
        for p in iter_lost_paths(nas_system.agent, nas_system.fleet.get_snapshot(snapshot_id))
    }
    assert lost >= expected_lost
    assert not lost & expected_staged


def test_a_zero_budget_does_not_fail_the_submit(agent_system, monkeypatch):
    limit_free_space(monkeypatch, 0)
    snapshot_id = agent_system.write_files({"file": make_random_bytes(90_000)}).submit(stage_recent=True)
    run_jobs_and_upload(agent_system)
    assert agent_system.restore_and_read(snapshot_id) == agent_system.read_files()


@pytest.mark.parametrize("size_bytes", [4 * MIB, 48 * MIB])
def test_a_write_error_in_the_spool_fails_only_explicit_staging(disk_system, size_bytes):
    disk_system.write_files({"image": make_random_bytes(size_bytes)})
    options = {"repository": disk_system.fleet.location, "prefix": ("prlimit", f"--fsize={MIB}")}
    assert (
        "cannot use the spool"
        in run_coldfold("submit", disk_system.source, "--stage", expected_exit_code=1, **options).stderr
    )
    assert (
        run_coldfold("submit", disk_system.source, **options).stderr.count("continuing without staging") == 1
    )
    disk_system.fleet.dedup()
    run_coldfold("upload", repository=disk_system.fleet.location)
    disk_system.fleet.finalize()
    (snapshot,) = disk_system.fleet.list_snapshots()
    assert disk_system.restore_and_read(snapshot.id) == disk_system.read_files()


def test_an_unfinished_snapshots_cache_serves_only_files_that_are_not_staged(
    agent_system, reliable_signatures, monkeypatch
):
    def count_files_read():
        return submit_snapshot(
            agent_system.agent, agent_system.make_request(stage_recent=True)
        ).totals.files_read

    agent_system.write_files({"stored": make_random_bytes(3000)}).backup()
    agent_system.write_files({"pending": make_random_bytes(3000, 1)})
    assert [count_files_read(), count_files_read()] == [1, 1]
    monkeypatch.setattr(staging, "MAX_AGE_NS", -(10**9))
    assert count_files_read() == 0


def test_worker_processes_read_staged_files(tmp_path, reliable_signatures, monkeypatch):
    monkeypatch.setattr(processes, "MIN_FILES_TO_START", 0)
    monkeypatch.setattr(Runtime, "count_cores", lambda _: 2)
    call, calls = processes.TaskExecutor._run_in_worker, []
    monkeypatch.setattr(
        processes.TaskExecutor, "_run_in_worker", lambda *arguments: calls.append(1) or call(*arguments)
    )
    nas_system = Fleet(tmp_path, runtime=Runtime(), tiny=True).add_system("nas")
    files = nas_system.write_files(
        {f"{n}": make_random_bytes(500, n) + bytes(4000) + make_random_bytes(500, n + 99) for n in range(50)}
    ).read_files()
    snapshot_id = nas_system.submit(stage_recent=True)
    assert calls
    shutil.rmtree(nas_system.source)
    run_jobs_and_upload(nas_system)
    assert nas_system.restore_and_read(snapshot_id) == files


@pytest.mark.parametrize("is_source_deleted", [False, True])
def test_default_staging_allows_hotter_copies(tmp_path, is_source_deleted):
    fleet = Fleet(tmp_path, policy=make_policy("aws"))
    nas_system = fleet.add_system("nas").write_files({"file": make_random_bytes(MIB)})
    nas_system.backup(keep="5y", restores_per_year=0)
    snapshot_id = nas_system.submit(stage_recent=True, keep="1y", restores_per_year=1000)
    if is_source_deleted:
        nas_system.write_files({"file": None})
    run_jobs_and_upload(nas_system)
    classes = {o.storage_class for key, o in fleet.store.objects.items() if key.startswith(layout.DATA)}
    assert len(classes) == (1 if is_source_deleted else 2)
    assert nas_system.restore_and_read(snapshot_id) == {"file": make_random_bytes(MIB)}

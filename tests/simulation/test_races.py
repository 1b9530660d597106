"""Races that the seeded simulation found, each reduced to its few steps."""

import random
from pathlib import Path

import pytest

from coldfold_agent.listing.locations import iter_lost_paths
from coldfold_agent.restore.request import RestoreRequest
from coldfold_agent.restore.restore import restore_snapshot
from coldfold_common.errors import BusyError, ColdfoldError
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.finalize import run_finalize
from coldfold_jobs.gc.batch import run_batch_gc
from coldfold_jobs.retention import forget_snapshots
from coldfold_storage.repository import open_repository
from coldfold_storage.runtime import DAY
from tests.runtimes import ManualRuntime

SHARED, PRIVATE = (random.Random(seed).randbytes(3000) for seed in range(2))


def open_with_clock_offset(fleet, days):
    runtime = ManualRuntime(1, fleet.runtime.now() + days * DAY)
    runtime.shares_store_clock = True
    return open_repository("memory", runtime, fleet.store)


def test_a_wrong_clock_neither_fails_a_snapshot_nor_uses_up_its_undo_period(fleet):
    name = fleet.add_system("a").write_files({"f": SHARED}).submit()
    fleet.dedup()
    with pytest.raises(ColdfoldError, match="days ahead of"):
        run_finalize(open_with_clock_offset(fleet, 15))
    with pytest.raises(ColdfoldError, match="days behind"):
        forget_snapshots(open_with_clock_offset(fleet, -8), list)
    assert (fleet.get_snapshot(name).state, fleet.get_snapshot(name).forgotten_at) == ("uploading", None)


def run_gc(fleet):
    run_batch_gc(fleet.repository, LocalEngine(fleet.runtime), grace_seconds=0)


def stall_after(fleet, operation, key_substring, action):
    def observe(request):
        if request.operation == operation and key_substring in request.key:
            fleet.repository.metered.observer = None
            action()

    fleet.repository.metered.observer = observe


def test_a_fenced_job_reports_the_takeover_and_no_damage(fleet):
    system = fleet.add_system("a").write_files({"f": SHARED})
    system.submit()

    def take_over():
        fleet.runtime.sleep(DAY)
        system.backup()

    stall_after(fleet, "get", "recipes/", take_over)
    with pytest.raises(BusyError, match="took over"):
        fleet.dedup()


def test_an_upload_whose_plan_was_closed_and_swept_reports_no_damage(fleet):
    system = fleet.add_system("a").write_files({"f": SHARED})
    system.submit()
    fleet.dedup()
    stall_after(fleet, "get", "/catalogue-", lambda: (system.upload(), run_gc(fleet)))
    assert system.upload().problems == []


def list_omitted_names(system, name, target):
    report = restore_snapshot(
        system.agent, system.fleet.get_snapshot(name), RestoreRequest(target, flush=False)
    )
    assert not report.damage
    return [Path(omission.path).name for omission in report.omitted]


def test_a_partial_snapshot_restores_all_available_files_at_each_step_of_its_recovery(fleet, tmp_path):
    system = fleet.add_system("a").write_files({"private": PRIVATE, "shared": SHARED})
    name = system.submit()
    fleet.dedup()
    system.write_files({"private": None, "shared": None}).upload()
    fleet.finalize()
    supplier = fleet.add_system("b").write_files({"copy": SHARED})
    supplier.submit()
    fleet.dedup()
    assert list_omitted_names(system, name, tmp_path / "planned") == ["private", "shared"]
    assert len(list(iter_lost_paths(system.agent, fleet.get_snapshot(name)))) == 2
    supplier.upload()
    fleet.finalize()
    assert list_omitted_names(system, name, tmp_path / "delivered") == ["private"]


def test_restoring_a_snapshot_that_was_just_deleted_reports_no_damage(fleet, tmp_path):
    system = fleet.add_system("a").write_files({"f": SHARED})
    snapshot = fleet.get_snapshot(system.backup())
    forget_snapshots(fleet.repository, list)
    run_gc(fleet)
    with pytest.raises(ColdfoldError, match="was deleted while"):
        restore_snapshot(system.agent, snapshot, RestoreRequest(tmp_path / "out"))


def test_a_submit_that_was_swept_while_it_stalled_reports_no_damage(fleet):
    fleet.runtime.shares_store_clock = True
    system = fleet.add_system("a").write_files({"f": SHARED})
    stall_after(fleet, "create", "listings/", lambda: (fleet.runtime.sleep(30 * DAY), run_gc(fleet)))
    with pytest.raises(ColdfoldError, match="stalled for weeks"):
        system.submit()


def test_a_partial_snapshot_whose_recipe_was_replaced_under_a_restore_shows_no_damage(fleet, tmp_path):
    system = fleet.add_system("a").write_files({"private": PRIVATE, "shared": SHARED})
    name = system.submit()
    fleet.dedup()
    system.write_files({"private": None, "shared": None}).upload()
    fleet.finalize()
    supplier = fleet.add_system("b").write_files({"copy": SHARED})
    stall_after(fleet, "get", "listings/", lambda: (supplier.backup(), run_gc(fleet)))
    assert list_omitted_names(system, name, tmp_path / "out") == ["private"]

"""Restores concurrent with BatchGC, and from snapshots that are unfinished, partial or damaged."""

import os

import pytest
from msgspec.structs import replace

from coldfold_agent.browse import iter_omissions
from coldfold_agent.listing.reader import Listing
from coldfold_common.errors import ColdfoldError, DamageError, TransientError
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.gc.batch import run_batch_gc
from coldfold_jobs.retention import forget_snapshots
from coldfold_storage import layout
from coldfold_storage.recipes import ProcessedRecipe
from coldfold_storage.runtime import DAY
from tests.exit_codes import get_exit_code
from tests.harness import make_random_bytes, read_files
from tests.restore.support import flip_bit, get_omitted, list_keys, record_container_reads
from tests.restore.test_downloads import read_with_cat

FILES = {f"{n:02}": make_random_bytes(2500, n) for n in range(30)} | {
    "long": make_random_bytes(60_000, 99),
    "z": b"last",
}


def forget_and_collect(fleet, snapshot):
    forget_snapshots(fleet.repository, lambda snapshots: [item for item in snapshots if item.id == snapshot])
    fleet.runtime.sleep(DAY)
    for _ in range(2):
        run_batch_gc(fleet.repository, LocalEngine(fleet.runtime), grace_seconds=0)


def assert_restored_or_reported(report, target, agent_system, max_lost_count):
    restored, lost = read_files(target.get_path(agent_system)), set(get_omitted(report))
    assert get_exit_code(report) == 6 and 0 < len(lost) <= max_lost_count
    assert restored == {name: content for name, content in FILES.items() if name not in lost}


@pytest.mark.parametrize("after_reads", [0, 1, 5, 12])
@pytest.mark.parametrize("reader", ["restore", "cat"])
def test_readers_reload_the_recipe_after_gc_moves_blocks(
    fleet, agent_system, target, small_limits, after_reads, reader
):
    kept = b"".join(make_random_bytes(1500, n) for n in range(60))
    old = agent_system.write_files(
        {"file": b"".join(make_random_bytes(1500, n) + make_random_bytes(5000, -n - 100) for n in range(60))}
    ).backup()
    snapshot = fleet.get_snapshot(agent_system.write_files({"file": kept}).backup())
    containers = set(list_keys(fleet, layout.DATA))

    def move(_=None):
        if len(reads) == after_reads:
            fleet.repository.metered.observer = None
            forget_and_collect(fleet, old)

    reads = record_container_reads(fleet, move)
    move()
    if reader == "cat":
        assert read_with_cat(agent_system, snapshot.id, "file") == kept
    else:
        assert get_exit_code(target.restore(agent_system, snapshot)) == 0
        assert read_files(target.get_path(agent_system)) == {"file": kept}
    assert len(containers - set(list_keys(fleet, layout.DATA))) > len(containers) / 2


def test_concurrent_snapshot_deletion_is_not_reported_as_damage(fleet, agent_system, target, small_limits):
    snapshot = agent_system.write_files(FILES).backup()

    def delete(_):
        fleet.repository.metered.observer = None
        forget_and_collect(fleet, snapshot)

    record_container_reads(fleet, delete)
    with pytest.raises(ColdfoldError, match="was deleted while it was being read"):
        target.restore(agent_system, snapshot)


@pytest.mark.parametrize("container_index", [3, -3])
@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "swap"])
def test_a_damaged_container_omits_only_its_files(
    fleet, agent_system, target, small_limits, damage, container_index
):
    snapshot = agent_system.write_files(FILES).backup()
    keys, objects = list_keys(fleet, layout.DATA), fleet.store.objects
    key = keys[container_index]
    if damage == "flip":
        flip_bit(fleet, key, -5)
    elif damage == "cut":
        objects[key] = objects[key]._replace(data=objects[key].data[:-5])
    elif damage == "swap":
        objects[key] = objects[keys[0]]
    else:
        del objects[key]
    report = target.restore(agent_system, snapshot)
    assert_restored_or_reported(report, target, agent_system, 1 if damage in ("flip", "cut") else 3)
    assert all(key in item.reason for item in report.omitted)
    with pytest.raises(DamageError, match=key):
        read_with_cat(agent_system, snapshot, next(iter(get_omitted(report))))
    assert get_exit_code(target.restore(agent_system, snapshot, reuse=[agent_system.source])) == 0
    assert read_files(target.get_path(agent_system)) == FILES


def test_a_lost_slot_table_is_read_from_its_container(fleet, agent_system, target, small_limits):
    fleet.add_system("other").write_files(FILES).backup()
    snapshot = agent_system.write_files(FILES).backup()
    tables = list_keys(fleet, layout.SLOTS)
    flip_bit(fleet, tables[1], 30)
    fleet.store.delete([tables[2], tables[-4], list_keys(fleet, layout.DATA)[-4]])
    assert_restored_or_reported(target.restore(agent_system, snapshot), target, agent_system, 1)


@pytest.mark.parametrize("damage", ["flip", "delete", "other blocks"])
def test_a_damaged_or_wrong_recipe_yields_no_wrong_bytes(fleet, agent_system, target, damage):
    snapshot = agent_system.write_files(FILES).backup()
    key = fleet.get_snapshot(snapshot).parts[1].key
    addresses = ProcessedRecipe.read(fleet.store, key).expand_addresses()
    for copy in list_keys(fleet, layout.RUNS):
        if copy.startswith(key) and damage == "flip":
            flip_bit(fleet, copy, -1)
        elif copy.startswith(key):
            fleet.store.delete([copy])
    if damage == "other blocks":
        ProcessedRecipe.from_addresses(addresses[::-1].copy()).write(fleet.store, key)
    assert_restored_or_reported(target.restore(agent_system, snapshot), target, agent_system, 12)


def test_a_damaged_listing_page_omits_only_its_paths(fleet, agent_system, target, small_limits):
    snapshot = fleet.get_snapshot(agent_system.write_files(FILES).backup())
    pages = Listing(agent_system.agent.keys, snapshot.manifest).index.pages
    within_long = [page for page in pages if page.first_path == page.last_path]
    for page in (pages[0], within_long[0]):
        flip_bit(fleet, layout.make_listing_part_key("nas", snapshot.id, page.part), page.start + 20)
    report = target.restore(agent_system, snapshot)
    last_lost = os.path.basename(pages[0].last_path).decode()
    assert (
        get_exit_code(report) == 6
        and "are lost" in report.omitted[0].reason
        and "long" in get_omitted(report)
    )
    expected_files = {
        n: c for n, c in FILES.items() if n != "long" and (n > last_lost or last_lost not in FILES)
    }
    assert read_files(target.get_path(agent_system)) == expected_files


def test_a_partial_snapshot_restores_every_other_file(fleet, agent_system, user_target, small_limits):
    snapshot = agent_system.write_files(FILES).submit()
    agent_system.write_files({"long": make_random_bytes(50_000, 99) + make_random_bytes(10_000), "07": None})
    for _ in range(3):
        fleet.dedup()
        agent_system.upload()
        fleet.finalize()
    partial_snapshot = fleet.get_snapshot(snapshot)
    assert partial_snapshot.state == "partial"
    for dry_run in (True, False):
        report = user_target.restore(agent_system, snapshot, dry_run=dry_run)
        assert (get_exit_code(report), list(get_omitted(report))) == (3, ["07", "long"])
        assert report.downloaded_bytes < 130_000
    assert read_files(user_target.get_path(agent_system)) == {
        n: c for n, c in FILES.items() if n not in ("07", "long")
    }
    lost = iter_omissions(
        agent_system.agent, partial_snapshot, Listing(agent_system.agent.keys, partial_snapshot.manifest)
    )
    assert [os.path.basename(item.path) for item in lost] == [b"07", b"long"]
    with pytest.raises(ColdfoldError, match="its source changed") as error_info:
        read_with_cat(agent_system, snapshot, "07")
    assert get_exit_code(error_info.value) == 3
    assert get_exit_code(user_target.restore(agent_system, replace(partial_snapshot, state="damaged"))) == 6
    copy = user_target.directory / "copy"
    copy.write_bytes(FILES["07"])
    assert list(get_omitted(user_target.restore(agent_system, snapshot, reuse=[copy]))) == ["long"]


def test_an_unfinished_or_failed_snapshot_is_rejected_with_a_hint(fleet, agent_system, target):
    snapshot = agent_system.write_files({"file": b"1"}).submit()
    with pytest.raises(ColdfoldError, match=r"is submitted.*coldfold dedup"):
        target.restore(agent_system, snapshot)
    fleet.dedup()
    with pytest.raises(ColdfoldError, match=r"is uploading.*coldfold status"):
        read_with_cat(agent_system, snapshot, "file")
    with pytest.raises(ColdfoldError, match=r"is failed.*choose another"):
        target.restore(agent_system, replace(fleet.get_snapshot(snapshot), state="failed"))
    assert not target.root.exists()


def test_restore_retries_transient_get_errors(fleet, agent_system, user_target, monkeypatch):
    snapshot, get, calls = agent_system.write_files(FILES).backup(), fleet.store.get, []

    def get_unreliably(*arguments):
        calls.append(arguments)
        if len(calls) % 3:
            raise TransientError("the connection was reset")
        return get(*arguments)

    monkeypatch.setattr(fleet.store, "get", get_unreliably)
    assert get_exit_code(user_target.restore(agent_system, snapshot)) == 0
    assert read_files(user_target.get_path(agent_system)) == FILES

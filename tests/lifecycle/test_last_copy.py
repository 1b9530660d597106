"""No sequence of backups, expiry and gc removes the last complete copy of a source."""

import os
import shutil
import time

import pytest
from msgspec.structs import replace

from coldfold_agent.listing.writer import ListingWriter
from coldfold_agent.submit.streams import make_command_source
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.gc.batch import run_batch_gc
from coldfold_jobs.lifecycle import ingest
from coldfold_jobs.report import JobReport
from coldfold_jobs.retention import forget_snapshots
from coldfold_jobs.run import run_job
from coldfold_storage import layout
from coldfold_storage.lifecycle import TRANSITIONS, is_complete, mark_failed
from coldfold_storage.runtime import DAY, Runtime
from coldfold_storage.snapshots import Manifest
from tests.harness import Fleet, make_random_bytes, read_files, run_coldfold, run_coldfold_json

FILES = {f"file-{index}": make_random_bytes(2000, index) for index in range(8)}
CALENDAR = "daily=7,yearly=5"


@pytest.fixture
def directory_fleet(tmp_path, monkeypatch):
    fleet = Fleet(tmp_path, runtime=Runtime(), location=tmp_path / "repository")
    monkeypatch.setenv("COLDFOLD_REPOSITORY", fleet.location)
    return fleet


def list_ids(fleet):
    return [snapshot.id for snapshot in fleet.list_snapshots()]


def run_gc_after_expiry(fleet):
    fleet.runtime.sleep(30 * DAY)
    run_batch_gc(fleet.repository, LocalEngine(fleet.runtime))
    return list_ids(fleet)


def remove_files(system):
    shutil.rmtree(system.source)
    system.source.mkdir()


def test_an_emptied_source_keeps_its_last_snapshot_until_the_shrink_is_accepted(directory_fleet, tmp_path):
    system = directory_fleet.add_system("test").write_files(FILES)
    arguments = ("backup", system.source, "--keep", "1s")
    complete_id = run_coldfold_json(*arguments)["id"]
    remove_files(system)
    result = run_coldfold(*arguments, expected_exit_code=3)
    assert f"the source {system.source} is empty" in result.stderr and "--accept-shrink" in result.stderr
    empty_id = run_coldfold_json(*arguments, expected_exit_code=3)["id"]
    time.sleep(1)
    run_coldfold("gc", "--grace", "0s")
    rows = run_coldfold_json("snapshots")
    assert [(row["id"], row["complete"]) for row in rows] == [(complete_id, True), (empty_id, False)]
    assert str(system.source) not in rows[1]["shortfall"]
    run_coldfold("status", expected_exit_code=1)
    run_coldfold("restore", "latest", "--target", tmp_path / "restored")
    assert read_files(tmp_path / "restored" / system.source.relative_to("/")) == FILES

    accepted_id = run_coldfold_json(*arguments, "--accept-shrink")["id"]
    run_coldfold("gc", "--grace", "0s")
    assert list_ids(directory_fleet) == [accepted_id]


def test_the_last_complete_snapshot_expires_once_the_data_is_back(fleet, agent_system):
    agent_system.write_files(FILES).backup(keep="1d")
    remove_files(agent_system)
    agent_system.backup(keep="1d")
    newest_id = agent_system.write_files(FILES).backup(keep="1d")
    assert run_gc_after_expiry(fleet) == [newest_id]


@pytest.mark.parametrize(
    ("before", "after", "expected_shortfall"),
    [
        (FILES, {"file-0": FILES["file-0"], "large": make_random_bytes(9000)}, ""),
        (FILES, {"large": make_random_bytes(20_000)}, "it has 1 files"),
        (FILES, dict.fromkeys(FILES, b"truncated"), "under a quarter of the bytes"),
        ({}, {}, ""),
    ],
)
def test_a_snapshot_with_under_a_quarter_is_incomplete(
    fleet, agent_system, before, after, expected_shortfall
):
    first_id = agent_system.write_files(before).backup(keep="1d")
    remove_files(agent_system)
    second_id = agent_system.write_files(after).backup(keep="1d")
    assert expected_shortfall in fleet.get_snapshot(second_id).shortfall
    assert run_gc_after_expiry(fleet) == [first_id] * bool(expected_shortfall) + [second_id]


def test_a_snapshot_is_compared_with_one_that_awaits_the_jobs(fleet, agent_system):
    first_id = agent_system.write_files(FILES).submit(keep="1d", stage=True)
    remove_files(agent_system)
    second_id = agent_system.submit(keep="1d")
    fleet.dedup(), agent_system.upload(), fleet.finalize()
    assert run_gc_after_expiry(fleet) == [first_id, second_id]
    assert agent_system.restore_and_read(first_id) == FILES


def test_a_missing_mount_inside_a_source_makes_the_snapshot_incomplete(directory_fleet):
    system = directory_fleet.add_system("test").write_files(FILES)
    mount_point = system.source / "with space"
    mount_point.mkdir()
    # A user and mount namespace needs no privilege, and its mount ends with the command.
    script = 'mount -t tmpfs none "$0" && mkdir "$0/sub" && printf "only copy" >"$0/sub/small" && exec "$@"'
    with_mount = ("unshare", "--map-root-user", "--mount", "sh", "-c", script, mount_point)
    arguments = ("backup", system.source, "--keep", "1s")

    def list_ids_after_expiry():
        time.sleep(1)
        run_coldfold("gc", "--grace", "0s")
        return list_ids(directory_fleet)

    run_coldfold(*arguments, prefix=with_mount)
    mounted_id = run_coldfold_json(*arguments, prefix=with_mount)["id"]
    run_coldfold(*arguments, expected_exit_code=3)
    result = run_coldfold(*arguments, expected_exit_code=3)
    assert f"the mount point {mount_point} is empty" in result.stderr
    unmounted_id = list_ids(directory_fleet)[-1]
    assert list_ids_after_expiry() == [mounted_id, unmounted_id]
    system.write_files({"with space/sub/small": b"only copy"})
    copied_back_id = run_coldfold_json(*arguments)["id"]
    assert list_ids_after_expiry() == [copied_back_id]


@pytest.mark.parametrize(
    ("is_unmounted", "expected_shortfall"), [(True, "a mount point is empty"), (False, "")]
)
def test_a_missing_mount_is_told_from_a_deletion_after_a_snapshot_of_release_0_1(
    fleet, agent_system, monkeypatch, is_unmounted, expected_shortfall
):
    finish_listing = ListingWriter.finish

    def finish_without_mount_points(writer, *arguments):
        writer.index.mount_points = None
        return finish_listing(writer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ListingWriter, "finish", finish_without_mount_points)
        agent_system.write_files(FILES | {"mount/file": b"only copy"}).backup()
    agent_system.write_files({"mount/file": None})
    # An unmount uncovers a directory that was last modified before the mount.
    mtime = fleet.runtime.now() + (-DAY if is_unmounted else 1)
    os.utime(agent_system.source / "mount", (mtime, mtime))
    assert fleet.get_snapshot(agent_system.backup()).shortfall.partition(",")[0] == expected_shortfall


def test_a_source_that_is_emptied_or_dropped_counts_but_a_newer_dated_one_does_not(fleet, agent_system):
    def back_up_and_get_shortfall(*names):
        paths = [agent_system.source / name for name in ("large", *names)]
        return fleet.get_snapshot(agent_system.backup(*paths, series="files")).shortfall

    small_files = dict.fromkeys(("dump-2027-1-9/a", "dump-2027-1-10/a", "other/a"), b"a")
    agent_system.write_files({f"large/{name}": data for name, data in FILES.items()} | small_files)
    assert back_up_and_get_shortfall("dump-2027-1-9") == ""
    assert "is not backed up" in back_up_and_get_shortfall()
    assert "is not backed up" in back_up_and_get_shortfall("other")
    assert back_up_and_get_shortfall("dump-2027-1-10") == ""
    agent_system.write_files({"dump-2027-1-10/a": None})
    assert "a source is empty" in back_up_and_get_shortfall("dump-2027-1-10")


def test_omitting_a_saved_path_is_incomplete_but_omitting_a_new_one_is_not(fleet, agent_system, monkeypatch):
    unreadable_names, real_open = set(), os.open

    def open_unless_unreadable(path, *arguments, **options):
        if os.path.basename(os.fsdecode(path)) in unreadable_names:
            raise PermissionError(13, "Permission denied")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", open_unless_unreadable)
    agent_system.write_files(FILES | {"database": b"rows"}).backup(keep="1d")
    unreadable_names.add("never-saved")
    last_complete_id = agent_system.write_files({"never-saved": b"x"}).backup(keep="1d")
    assert is_complete(fleet.get_snapshot(last_complete_id))
    unreadable_names.add("database")
    agent_system.write_files({"database": b"more rows"}).backup(keep="1d")
    incomplete_id = agent_system.backup(keep="1d")
    assert "a path is omitted" in fleet.get_snapshot(incomplete_id).shortfall
    assert run_gc_after_expiry(fleet) == [last_complete_id, incomplete_id]
    after_deletion_id = agent_system.write_files({"database": None}).backup(keep="1d")
    assert run_gc_after_expiry(fleet) == [after_deletion_id]


def test_an_incomplete_snapshot_leaves_its_calendar_period_open_for_a_complete_one(fleet, agent_system):
    def get_lifetime_days(snapshot_id):
        manifest = fleet.get_snapshot(snapshot_id).manifest
        return round((manifest.expires - manifest.created) / DAY)

    agent_system.write_files(FILES).backup(keep=CALENDAR)
    fleet.runtime.sleep(370 * DAY)
    remove_files(agent_system)
    empty_ids = [agent_system.backup(keep=CALENDAR), agent_system.backup(keep=CALENDAR)]
    complete_ids = [agent_system.write_files(FILES).backup(keep=CALENDAR), agent_system.backup(keep=CALENDAR)]
    assert list(map(get_lifetime_days, empty_ids + complete_ids)) == [5 * 366, 1, 5 * 366, 1]


def test_different_sources_are_different_series(directory_fleet, tmp_path):
    system = directory_fleet.add_system("test").write_files({"home/a": b"a", "etc/b": b"b"})
    home, etc = system.source / "home", system.source / "etc"
    assert "starting the series auto-" in run_coldfold("backup", home, "--keep", "1s").stderr
    run_coldfold("backup", etc, "--keep", "1s")
    time.sleep(1)
    run_coldfold("gc")
    assert run_coldfold_json("forget", "--keep-last", "1")["forgotten"] == []
    home_row, etc_row = run_coldfold_json("snapshots")
    assert "starting" not in run_coldfold("backup", f"{home}/").stderr

    error = run_coldfold("restore", "latest", "--target", tmp_path / "restored", expected_exit_code=2).stderr
    assert home_row["series"] in error and etc_row["series"] in error
    assert f"{etc}/b" in run_coldfold("ls", "latest", "--series", etc_row["series"]).stdout
    held_series = {row["series"] for row in run_coldfold_json("hold", "latest")["snapshots"]}
    assert held_series == {home_row["series"], etc_row["series"]}


def test_different_commands_are_different_series(fleet, agent_system):
    ids = [
        agent_system.backup(stream=make_command_source("dump", ["echo", name]), keep="1d")
        for name in ("a", "b", "b")
    ]
    assert run_gc_after_expiry(fleet) == [ids[0], ids[2]]


def test_the_next_backup_migrates_the_default_series_of_release_0_1(fleet, agent_system):
    def downgrade(run):
        for snapshot in run.state.snapshots.values():
            snapshot.sequence, snapshot.shortfall = 0, ""
            snapshot.manifest = replace(
                snapshot.manifest, series="default", sources_label="", agent="", ordinal=0, shortfall=""
            )

    agent_system.write_files(
        {f"home/{name}": data for name, data in FILES.items()} | {"etc/a": b"a", "mount/a": b"a"}
    )
    home, etc, mount = (agent_system.source / name for name in ("home", "etc", "mount"))
    old_ids = [agent_system.backup(path, keep="1d") for path in (home, home, mount, etc)]
    old_ids += [agent_system.write_files({"mount/a": None}).backup(mount, keep="1d")]
    run_job(fleet.repository, JobReport("test"), downgrade)
    assert run_gc_after_expiry(fleet) == old_ids
    etc_id = agent_system.backup(etc, keep="1d")
    assert run_gc_after_expiry(fleet) == [old_ids[1], old_ids[2], old_ids[4], etc_id]
    assert len({snapshot.series_key for snapshot in fleet.list_snapshots()}) == 3


def test_snapshots_are_ordered_by_sequence_when_the_clock_goes_back(fleet, agent_system):
    agent_system.write_files(FILES).backup(keep="1d")
    for _ in range(5):
        fleet.runtime.sleep(-600)
        newest_id = agent_system.submit(keep="1d")
    assert list_ids(fleet)[-1] == newest_id
    fleet.dedup()
    assert run_gc_after_expiry(fleet) == [newest_id]


def test_too_many_submits_stop_no_job_and_no_other_system(fleet, agent_system, monkeypatch):
    monkeypatch.setattr("coldfold_storage.catalogue.MAX_MANIFESTS_PER_SYSTEM", 10)
    monkeypatch.setattr(ingest, "MAX_SNAPSHOTS_PER_SYSTEM", 20)
    for index in range(200):
        manifest = Manifest(f"{index:016x}", "flood", fleet.runtime.now(), series="flood")
        manifest.write(fleet.store, layout.make_manifest_key("flood", manifest.id))
    assert "190 manifests are deferred" in fleet.dedup().problems[0]
    first_id, second_id = agent_system.write_files(FILES).backup(), agent_system.backup()
    forget_snapshots(fleet.repository, lambda snapshots: [s for s in snapshots if s.id == first_id])
    report = run_batch_gc(fleet.repository, LocalEngine(fleet.runtime), grace_seconds=0)
    assert list(report.plan.snapshots_dropped) == [first_id]
    (problem,) = (problem for problem in report.problems if "flood has 20 snapshots" in problem)
    assert problem.endswith("`coldfold forget` and `coldfold gc` have dropped some")
    assert len(list(fleet.store.list(f"{layout.SUBMITS}flood/"))) == 180
    assert agent_system.restore_and_read(second_id) == FILES


def test_a_transition_outside_the_table_is_refused(fleet, agent_system):
    snapshot = fleet.get_snapshot(agent_system.write_files(FILES).backup())
    assert "failed" not in TRANSITIONS[snapshot.state]
    with pytest.raises(ValueError, match="from ready to failed"):
        mark_failed(snapshot, "reason")

"""forget, expire and a wrong clock, through the command line, on a directory repository."""

import time
from datetime import datetime

import pytest

from coldfold_storage.runtime import DAY
from tests.harness import Fleet, make_environment, run_coldfold, run_coldfold_json
from tests.lifecycle.prelude import run_with_prelude
from tests.runtimes import ManualRuntime

YEAR = 365 * DAY

SHIFT_CLOCK = """
import os, time
from coldfold_storage.store.filesystem import FilesystemStore
real_time, real_create = time.time, FilesystemStore.create
time.time = lambda: real_time() + {offset}
def create(self, key, *arguments):
    real_create(self, key, *arguments)
    os.utime(f"{{self.root}}/{{key}}", (time.time(), time.time()))
FilesystemStore.create = create
"""


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    fleet = Fleet(tmp_path, runtime=ManualRuntime(time=time.time() - 60), location=tmp_path / "repository")
    for name, value in make_environment(fleet.location).items():
        monkeypatch.setenv(name, value)
    return fleet


@pytest.fixture
def system(fleet):
    return fleet.add_system("test").write_files({"file": b"content"})


def list_ids(fleet):
    return [snapshot.id for snapshot in fleet.list_snapshots()]


def run_with_clock_offset(offset_seconds, *arguments, expected_exit_code=0):
    """Shift the process's clock and the directory's timestamps alike, as a wrong system clock does."""
    result = run_with_prelude(SHIFT_CLOCK.format(offset=offset_seconds), *map(str, arguments))
    assert result.returncode == expected_exit_code, result.stderr
    return result


def get_lifetime_days(row):
    lifetime = datetime.fromisoformat(row["expires"]) - datetime.fromisoformat(row["created"])
    return round(lifetime.total_seconds() / DAY)


def test_forget_does_not_count_an_expiring_snapshot_as_kept(fleet, system):
    oldest_id, lasting_id = system.backup(), system.backup()
    expiring_ids = [system.backup(keep="10s") for _ in range(3)]
    header, *lines = run_coldfold("forget", "--keep-last", "3", "--dry-run").stdout.splitlines()
    assert "EXPIRES" in header
    assert [line.split(None, 5)[5] for line in lines[:5]] == [
        *["keep (last)"] * 2,
        *["expires"] * 2,
        "keep (last, until superseded)",
    ]
    result = run_coldfold_json("forget", "--keep-last", "1")
    assert [row["id"] for row in result["forgotten"]] == [oldest_id, *expiring_ids[:2]]
    run_coldfold("gc", "--grace", "0s")
    assert list_ids(fleet) == [lasting_id, expiring_ids[2]]


def test_expire_extends_by_id_and_applies_a_calendar_to_a_series(fleet, system):
    ids = [system.backup(keep="1s", series="files") for _ in range(3)]
    (row,) = run_coldfold_json("expire", ids[0][:6], "--keep", "30d")["snapshots"]
    assert get_lifetime_days(row) == 30
    run_coldfold("expire", ids[1], "--keep", "forever", "--dry-run")
    run_coldfold("gc")
    assert list_ids(fleet) == [ids[0], ids[2]]
    run_coldfold("expire", "--series", "files", "--keep", "yearly=2")
    assert list(map(get_lifetime_days, run_coldfold_json("snapshots"))) == [732, 1]
    assert "give snapshots" in run_coldfold("expire", "--keep", "1d", expected_exit_code=2).stderr
    assert (
        "in the past" in run_coldfold("expire", ids[0], "--keep", "2001-01-01", expected_exit_code=2).stderr
    )


def test_a_shortened_expiry_can_be_undone_after_gc(fleet, system):
    ids = [system.backup(), system.backup()]
    run_coldfold("expire", ids[0], "--keep", "1s")
    remedy = f"to keep it, run `coldfold expire {ids[0]} --keep RULE` or `coldfold hold {ids[0]}`"
    assert remedy in run_coldfold("gc", "--dry-run").stdout
    assert run_coldfold_json("gc")["plan"]["snapshots_forgotten"] == ids[:1]
    assert list_ids(fleet) == ids[1:]
    run_coldfold("expire", ids[0], "--keep", "1y")
    run_coldfold("gc", "--grace", "0s")
    assert list_ids(fleet) == ids


def test_forget_honours_system_needs_a_long_prefix_and_names_an_emptied_series(fleet, system):
    other_id = fleet.add_system("other").write_files({"file": b"other"}).backup(series="files")
    assert (
        "at least 6 digits"
        in run_coldfold("forget", other_id[0], "--system", "other", expected_exit_code=2).stderr
    )
    for verb in ("forget", "hold"):
        assert (
            "belongs to other"
            in run_coldfold(verb, other_id, "--system", "test", expected_exit_code=1).stderr
        )
    assert list_ids(fleet) == [other_id]
    assert "series other/files has no complete snapshot left" in run_coldfold("forget", other_id).stderr


def test_forget_cancels_an_upload_but_not_one_that_only_awaits_finalize(fleet, system):
    uploaded_id = system.submit()
    fleet.dedup(), system.upload()
    pending_id = system.write_files({"more": b"new content"}).submit()
    assert run_coldfold("forget", uploaded_id, pending_id).stdout.count("cancels its upload") == 1
    assert [fleet.get_snapshot(name).state for name in (uploaded_id, pending_id)] == ["ready", "failed"]


@pytest.mark.parametrize("keep", ["0", "0s", "0d"])
def test_keep_zero_is_refused(fleet, system, keep):
    assert "at once" in run_coldfold("backup", system.source, "--keep", keep, expected_exit_code=2).stderr
    assert list_ids(fleet) == []


def test_a_clock_far_behind_is_refused_until_it_is_accepted(fleet, system):
    first_id = system.backup(keep="30d")
    for arguments in (("backup", system.source, "--keep", "30d"), ("gc",), ("gc",)):
        assert "--accept-clock" in run_with_clock_offset(-20 * YEAR, *arguments, expected_exit_code=1).stderr
    assert list_ids(fleet) == [first_id]

    run_with_clock_offset(-20 * YEAR, "finalize", "--accept-clock")
    system.write_files({"file": b"new content"})
    run_with_clock_offset(-20 * YEAR, "backup", system.source, "--keep", "30d")
    run_coldfold("gc")
    assert len(list_ids(fleet)) == 2
    assert run_coldfold("cat", "latest", system.source / "file").stdout == "new content"


def test_expiry_after_a_jump_ahead_is_undone_when_the_clock_is_corrected(fleet, system):
    ids = [system.backup(keep="30d") for _ in range(3)]
    run_with_clock_offset(YEAR, "backup", system.source, "--keep", "30d")
    assert "`coldfold hold " in run_with_clock_offset(YEAR + 8 * DAY, "gc").stdout
    run_with_clock_offset(YEAR + 14 * DAY, "gc")
    (future_id,) = list_ids(fleet)

    assert "behind the repository's newest commit" in run_coldfold("gc", expected_exit_code=1).stderr
    run_coldfold("gc", "--accept-clock")
    assert list_ids(fleet) == [*ids, future_id]
    system.write_files({"file": b"new content"})
    run_coldfold("backup", system.source)
    assert run_coldfold("cat", "latest", system.source / "file").stdout == "new content"


def test_expiry_after_a_long_pause_takes_effect_after_the_undo_period(fleet, system):
    ids = [system.backup(keep="30d") for _ in range(2)]
    run_with_clock_offset(YEAR, "gc")
    assert f"drop snapshot {ids[0]} (expired)" in run_with_clock_offset(YEAR + 7 * DAY + 60, "gc").stdout

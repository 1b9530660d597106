"""forget, hold, costs and gc as an administrator types them. None is given the passphrase."""

import random
import time

import pytest

from coldfold_placement.policy import make_policy
from coldfold_storage.runtime import DAY
from tests import harness
from tests.harness import Fleet, read_files
from tests.lifecycle.prelude import run_with_prelude
from tests.runtimes import ManualRuntime

FILE_BYTES = 200_000


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    """A backup on each of the last three days; each has a file of its own, and one in common."""
    rng, location = random.Random(1), tmp_path / "repository"
    runtime = ManualRuntime(time=time.time() - 3 * DAY)
    fleet = Fleet(tmp_path, runtime=runtime, location=location, policy=make_policy("aws", classes="STANDARD"))
    system = fleet.add_system("test").write_files({"common": rng.randbytes(FILE_BYTES)})
    for _ in range(3):
        system.write_files({"own": rng.randbytes(FILE_BYTES)}).backup()
        runtime.sleep(DAY)
    monkeypatch.setenv("COLDFOLD_REPOSITORY", str(location))
    return fleet


def coldfold(*arguments, **options):
    return harness.run_coldfold(*arguments, env={"COLDFOLD_PASSWORD": None}, **options)


def coldfold_json(*arguments):
    return harness.run_coldfold_json(*arguments, env={"COLDFOLD_PASSWORD": None})


def list_ids(fleet):
    return [row.id for row in fleet.list_snapshots()]


def test_forget_by_id_can_be_undone_even_after_a_gc(fleet):
    first, *rest = list_ids(fleet)
    assert "--undo" in coldfold("forget", first[:8]).stdout
    assert list_ids(fleet) == rest
    coldfold("gc")
    coldfold("forget", "--undo", first)
    assert list_ids(fleet) == [first, *rest]
    assert len(fleet.add_system("test").restore_and_read(first)["own"]) == FILE_BYTES


def test_forget_by_policy_matches_its_dry_run(fleet):
    first, *rest = list_ids(fleet)
    before = read_files(fleet.location)
    preview = coldfold_json("forget", "--keep-daily", 2, "--dry-run")
    assert [row["id"] for row in preview["forgotten"]] == [first]
    assert read_files(fleet.location) == before
    assert "keep (daily)" in coldfold("forget", "--keep-daily", 2).stdout
    assert list_ids(fleet) == rest


def test_forget_refuses_a_rule_that_keeps_nothing_and_a_list_with_an_unknown_id(fleet):
    before = read_files(fleet.location)
    assert len(coldfold("forget", "--keep-last", 0, expected_exit_code=2).stderr.splitlines()) == 1
    assert (
        "no snapshot matches"
        in coldfold("forget", list_ids(fleet)[0], "0123456789", expected_exit_code=1).stderr
    )
    assert read_files(fleet.location) == before


def test_a_held_snapshot_outlasts_forget_until_it_is_released(fleet):
    first, _, last = list_ids(fleet)
    coldfold("hold", first)
    assert "is held" in coldfold("forget", first, expected_exit_code=1).stderr
    coldfold("forget", "--keep-last", 1)
    assert list_ids(fleet) == [first, last]
    coldfold("hold", "--release", first)
    coldfold("forget", first)
    assert list_ids(fleet) == [last]


def test_costs_and_the_dry_run_predict_what_gc_frees(fleet):
    second = list_ids(fleet)[1]
    costs = coldfold_json("costs", second)
    assert sum(row["size_bytes"] for row in costs["classes"]) == pytest.approx(4 * FILE_BYTES, rel=0.04)
    assert costs["saved_by_dedup"]["size_bytes"] == pytest.approx(2 * FILE_BYTES, rel=0.04)
    assert costs["freed_by_forgetting"]["size_bytes"] == pytest.approx(FILE_BYTES, rel=0.04)
    assert "dedup saves" in coldfold("costs").stdout

    coldfold("forget", second)
    before = read_files(fleet.location)
    plan = coldfold_json("gc", "--dry-run", "--grace", "0s")["plan"]
    assert f"drop snapshot {second} (forgotten)" in coldfold("gc", "--dry-run", "--grace", "0s").stdout
    assert read_files(fleet.location) == before
    freed_bytes = coldfold_json("gc", "--grace", "0s")["counts"]["bytes_freed"]
    assert freed_bytes == plan["bytes_freed"] == costs["freed_by_forgetting"]["size_bytes"]


def test_gc_refuses_a_clock_that_is_far_off(fleet):
    fleet.add_system("test").backup(keep="30d")
    fleet.add_system("test").backup(keep="30d")
    before = list_ids(fleet)
    a_year_ahead = "import time; now = time.time; time.time = lambda: now() + 365 * 86400"
    refusal = run_with_prelude(a_year_ahead, "gc", "--grace", "0s")
    assert refusal.returncode == 1
    assert "clock is 365 days ahead of the store's" in refusal.stderr
    assert list_ids(fleet) == before

"""Repair after lost tables and prefixes, wrong invalidations and interruptions, and its dry run."""

import re
from contextlib import suppress

import deltalake
import pytest

from coldfold_agent.keys.passphrases import rotate_keys
from coldfold_common.errors import BusyError, DamageError
from coldfold_placement.policy import make_policy
from coldfold_storage import layout
from coldfold_storage.commits import find_newest_commit_number, read_newest_commit
from coldfold_storage.lease import acquire_lease
from coldfold_storage.runtime import DAY, HOUR
from tests.damage.fleets import (
    DamageableFleet,
    RecordingStore,
    build_fleet_with_every_kind,
    build_two_system_fleet,
    make_noise,
)
from tests.exit_codes import get_exit_code


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return build_two_system_fleet(tmp_path_factory.mktemp("repair"), bucket_entries=64)


@pytest.fixture(scope="module")
def busy_template(tmp_path_factory):
    return build_fleet_with_every_kind(tmp_path_factory.mktemp("busy"))


def get_state_keys(fleet):
    commit = read_newest_commit(fleet.store)
    return {
        "ledger": [commit.state_key],
        "views": [commit.root_key, *(key for key, _ in fleet.read_state().catalogues.values())],
    }


def count_blocks_of_new_backups(fleet, *systems):
    return sum(fleet.get_snapshot(fleet.backup(name)).new_blocks for name in systems)


@pytest.mark.parametrize(
    "deleted",
    [
        "tables/index/",
        "tables/containers/",
        "slots/",
        "commits/",
        "ledger",
        "views",
        "tables/ slots/ commits/ ledger configs/",
        "tables/ slots/ commits/ views",
    ],
)
def test_repair_rebuilds_deleted_derived_metadata_during_uploads(busy_template, deleted):
    fleet = busy_template.copy()
    scheduled_keys = {
        key for entry in fleet.read_state().pending_deletions for key in entry.read_keys(fleet.store)
    }
    next_container, keys_by_name = read_newest_commit(fleet.store).next_container_id, get_state_keys(fleet)
    fleet.remove_objects(
        *(key for name in deleted.split() for key in keys_by_name.get(name) or fleet.list_keys(name))
    )
    assert get_exit_code(fleet.check()) == 6

    before = dict(fleet.store.objects)
    assert fleet.repair(dry_run=True).steps
    assert fleet.store.objects == before
    assert fleet.repair().problems == []
    assert read_newest_commit(fleet.store).next_container_id >= next_container
    assert scheduled_keys.isdisjoint(fleet.read_state().iter_referenced_keys())
    assert fleet.check().containers == busy_template.check().containers
    assert fleet.repair().steps == []

    fleet.complete_uploads()
    assert count_blocks_of_new_backups(fleet, "nas", "web", "db", "mail") == 0
    fleet.gc()
    fleet.assert_intact()


def test_delta_readers_follow_a_rebuilt_table(tmp_path):
    fleet, *_ = build_two_system_fleet(tmp_path, location=tmp_path / "bucket")
    rows = fleet.read_state().index.row_count
    fleet.store.delete([fleet.read_state().index.files[0].key])
    fleet.repair()
    for name, expected in (
        ("index", rows),
        ("snapshots", 2),
        ("containers", len(fleet.list_keys(layout.DATA))),
    ):
        assert (
            deltalake.DeltaTable(tmp_path / "bucket/tables" / name).to_pyarrow_dataset().count_rows()
            == expected
        )


@pytest.mark.parametrize("action", ["check", "repair"])
@pytest.mark.parametrize(
    "removed_prefixes", ["data/", "data/ slots/", "data/ slots/ tables/", "listings/", "recipes"]
)
def test_snapshots_become_ready_when_their_objects_are_put_back(template, removed_prefixes, action):
    fleet = template[0].copy()
    recipes = [key for key in fleet.list_keys(layout.RUNS) if "/recipe-" in key]
    removed_objects = fleet.remove_objects(
        *(recipes if removed_prefixes == "recipes" else fleet.list_keys(*removed_prefixes.split()))
    )
    getattr(fleet, action)()
    assert set(fleet.get_states().values()) == {"damaged"}

    def run_late_gc():
        fleet.runtime.sleep(30 * DAY)
        with suppress(DamageError):
            fleet.gc()

    run_late_gc()
    fleet.store.objects.update(removed_objects)
    run_late_gc()
    assert fleet.repair().problems == []
    fleet.gc()
    fleet.assert_intact()
    assert count_blocks_of_new_backups(fleet, "nas", "web") == 0


def test_index_supplies_fingerprints_when_both_slot_tables_are_unreadable(template):
    fleet, _, web = template[0].copy(), *template[1:]
    key = fleet.locate_file(web, "site")[0]
    fleet.remove_objects(layout.make_slot_table_key(layout.parse_container_id(key)))
    fleet.flip_bit(key, 30)
    assert fleet.repair().damage_found
    assert fleet.restore(web)[1] == ["site"]
    fleet.backup("web")
    fleet.assert_intact()


def test_quarantine_ends_when_the_snapshots_are_healed(template):
    fleet = template[0].copy()
    key = fleet.list_keys("data/web/")[0]
    fleet.overwrite(key, bytes(len(fleet.store.get(key))))
    fleet.check("checksums")
    fleet.gc()
    assert key in fleet.store.objects
    fleet.backup("web")
    assert fleet.gc().problems == []
    assert key not in fleet.store.objects and fleet.read_state().damaged_slots == []


def test_slots_invalidated_with_an_outdated_keyring_are_restored_with_the_current_one(tmp_path):
    fleet, *_ = build_two_system_fleet(tmp_path)
    outdated = {key: fleet.store.objects[key] for key in fleet.list_keys(layout.KEYS)}
    rotate_keys(fleet.add_system("nas").agent.keys)
    newer = fleet.backup("nas", {"new": make_noise(9)})
    current = fleet.remove_objects(*fleet.list_keys(layout.KEYS))
    fleet.store.objects.update(outdated)
    assert [row.id for row in fleet.check("data").affected] == [newer]
    fleet.gc()

    fleet.store.objects.update(current)
    fleet.check("data")
    assert fleet.repair().problems == []
    fleet.assert_intact()


def test_reconstructed_state_does_not_reuse_invalid_slots(template):
    fleet, nas, _ = template[0].copy(), *template[1:]
    fleet.flip_bit(*fleet.locate_file(nas, "own"))
    fleet.check("checksums")
    fleet.remove_objects(read_newest_commit(fleet.store).state_key)
    fleet.repair()
    assert fleet.get_states()[nas] == "damaged"
    fleet.backup("nas")
    fleet.remove_objects(*fleet.list_keys(layout.make_table_prefix("index")))
    fleet.repair()
    fleet.backup("nas")
    fleet.assert_intact()


@pytest.mark.parametrize("count", [1, 2, 4])
def test_jobs_reject_an_older_state_when_the_newest_commits_are_missing(template, count):
    fleet = template[0].copy()
    fleet.remove_objects(*fleet.list_keys(layout.COMMITS)[:count])
    fleet.runtime.sleep(HOUR)
    with pytest.raises(DamageError, match="commits/"):
        fleet.gc()
    fleet.repair()
    fleet.gc()
    fleet.assert_intact()
    assert len(fleet.list_keys(layout.COMMITS)) == find_newest_commit_number(fleet.store) + 1


def test_repair_of_a_corrupt_lease_commit_fences_its_job(template):
    fleet = template[0].copy()
    lease, _ = acquire_lease(fleet.repository, "gc", 0, lambda _: True)
    fleet.flip_bit(layout.make_commit_key(lease.commit.number))
    fleet.repair()
    with pytest.raises(BusyError):
        lease.publish(None, None, 0)
    fleet.assert_intact()


def test_rollback_needs_its_option_and_never_passes_a_gc(template):
    fleet = template[0].copy()
    fleet.remove_objects(*fleet.list_keys(read_newest_commit(fleet.store).state_key.rpartition("/")[0] + "/"))
    with pytest.raises(DamageError, match="--roll-back"):
        fleet.repair()
    assert fleet.repair(roll_back=True).problems == []
    fleet.complete_uploads()
    fleet.gc()
    fleet.assert_intact()

    fleet.remove_objects(*fleet.list_keys(read_newest_commit(fleet.store).state_key.rpartition("/")[0] + "/"))
    with pytest.raises(DamageError, match="cannot roll back"):
        fleet.repair(roll_back=True)


class Crash(BaseException):
    pass


def test_a_repair_may_crash_at_any_write(template):
    damaged = template[0].copy()
    index = damaged.read_state().index
    damaged.flip_bit(read_newest_commit(damaged.store).state_key)
    for key in (damaged.list_keys(layout.COMMITS)[0], damaged.list_keys(layout.SLOTS)[0], index.files[0].key):
        damaged.flip_bit(key)
    for allowed_writes in range(100):
        fleet, writes = damaged.copy(RecordingStore), []

        def crash_after_writes(operation, key, writes=writes, allowed_writes=allowed_writes):
            writes += [key] * (operation in ("create", "delete"))
            if len(writes) > allowed_writes:
                raise Crash

        fleet.recorder.before = crash_after_writes
        try:
            fleet.repair()
            break
        except Crash:
            fleet.recorder.before = lambda *_: None
        fleet.runtime.sleep(HOUR)
        assert fleet.repair().problems == []
        assert get_exit_code(fleet.check("data")) == 0
        assert fleet.get_states() == dict.fromkeys(fleet.expected, "ready")
    assert 10 < allowed_writes < 99


def test_a_lost_hot_copy_is_healed_from_the_cold_one(tmp_path):
    fleet = DamageableFleet(tmp_path, tiny=False, policy=make_policy("aws", container_bytes=1 << 20))
    fleet.backup("nas", {"big": make_noise(1, 1 << 20)}, restores_per_year=0.001)
    hot = fleet.backup("web", {"big": make_noise(1, 1 << 20)}, restores_per_year=200, keep="30d")
    fleet.remove_objects(*fleet.list_keys("data/web/"))
    assert [row.id for row in fleet.check().affected] == [hot]
    assert fleet.repair().problems == []
    fleet.assert_intact()


def test_repair_restores_the_slots_of_a_partial_snapshot(tmp_path):
    fleet = DamageableFleet(tmp_path)
    name = fleet.submit("nas", {"kept": make_noise(1), "changed": make_noise(2)})
    fleet.add_system("nas").write_files({"changed": make_noise(3)})
    for _ in range(4):
        fleet.complete_uploads()
    assert fleet.get_states() == {name: "partial"} and get_exit_code(fleet.check("data")) == 0

    removed_objects = fleet.remove_objects(*fleet.list_keys(layout.DATA))
    fleet.check()
    fleet.store.objects.update(removed_objects)
    fleet.gc()
    fleet.repair()
    assert fleet.restore(name)[1] == ["changed"]


STEP_BY_WRITTEN_KEY = {
    r"config": "rewrite the config",
    r"keys/": "rewrite the keyring",
    r"slots/": "slot tables from containers",
    r"tables/index/.*(?<!checkpoint)\.parquet": "rebuild the index",
    r"tables/containers/.*(?<!checkpoint)\.parquet": "rebuild the containers table",
    r"runs/\d+/condemned-": "deletion lists",
    r"runs/\d+/catalogue-": "rewrite the catalogues",
}


@pytest.mark.parametrize(
    "damaged_key_pattern",
    [
        "config$",
        "keys/",
        "slots/",
        r"tables/index/.*(?<!checkpoint)\.parquet",
        r"tables/containers/.*(?<!checkpoint)\.parquet",
        "runs/.*/condemned-",
        "runs/.*/catalogue-",
        "runs/.*/ledger-",
        "runs/.*/recipe-.*-copy",
        "agents/",
    ],
)
def test_dry_run_announces_exactly_the_steps_that_run(busy_template, damaged_key_pattern):
    fleet = busy_template.copy(RecordingStore)
    state = fleet.read_state()
    scheduled_keys = {key for deletion in state.pending_deletions for key in deletion.read_keys(fleet.store)}
    referenced_keys = set(state.iter_referenced_keys())
    keys = [
        key for key in fleet.list_keys("") if re.match(damaged_key_pattern, key) and key not in scheduled_keys
    ]
    fleet.flip_bit(max(keys, key=lambda key: (key in referenced_keys, key)))

    announced_steps = fleet.repair(dry_run=True).steps
    report = fleet.repair()
    assert announced_steps and report.steps == announced_steps and report.problems == []
    written_keys = [key for operation, key in fleet.recorder.requests if operation == "create"]
    for pattern, description in STEP_BY_WRITTEN_KEY.items():
        is_written = any(re.match(pattern, key) for key in written_keys)
        assert is_written == any(description in step for step in announced_steps), description


def test_restoring_one_slot_table_announces_the_index_rebuild(template):
    fleet = template[0].copy()
    fleet.remove_objects(fleet.list_keys(layout.SLOTS)[0])
    index_files = fleet.read_state().index.files
    announced_steps = fleet.repair(dry_run=True).steps
    assert {"restore 1 slot tables from containers", "rebuild the index"} <= set(announced_steps)
    assert fleet.repair().steps == announced_steps
    assert set(index_files).isdisjoint(fleet.read_state().index.files)

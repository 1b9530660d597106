"""The default commands find missing and resized containers, and the same backup heals them."""

import io
import os
from contextlib import nullcontext

import pytest

from coldfold.workflows.completion import complete_with_local_jobs
from coldfold_agent.submit.request import StreamSource
from coldfold_agent.upload.upload import UploadReport
from coldfold_storage import layout
from coldfold_storage.runtime import DAY
from tests.damage.fleets import DamageableFleet, make_noise
from tests.exit_codes import get_exit_code
from tests.harness import Fleet, read_files, run_coldfold, run_coldfold_json

CONTENT = make_noise(1, 300_000)


def list_container_paths(repository_path):
    return sorted(path for path in (repository_path / layout.DATA).rglob("*") if path.is_file())


def damage_container(path, damage):
    data = path.read_bytes()
    if damage == "deleted":
        path.unlink()
    else:
        path.write_bytes(data[: len(data) // 2] if damage == "truncated" else b"prefix" + data)


def assert_all_restore(repository_path, output_directory, expected_count):
    snapshots = run_coldfold_json("snapshots", repository=repository_path)
    assert [snapshot["state"] for snapshot in snapshots] == ["ready"] * expected_count
    for snapshot in snapshots:
        target = output_directory / snapshot["id"]
        run_coldfold("restore", snapshot["id"], "--target", target, repository=repository_path)
        assert list(read_files(target).values()) == [CONTENT]


@pytest.fixture
def repository_path(tmp_path):
    Fleet(tmp_path, location=tmp_path / "repository")
    (tmp_path / "source").mkdir()
    (tmp_path / "source/file").write_bytes(CONTENT)
    os.utime(tmp_path / "source/file", (1e9, 1e9))
    return tmp_path / "repository"


@pytest.mark.parametrize(
    ("mode", "damage"),
    [("direct", "deleted"), ("direct", "truncated"), ("staged", "extended"), ("stream", "deleted")],
)
def test_backup_heals_a_lost_container(repository_path, tmp_path, mode, damage):
    arguments = {
        "direct": [tmp_path / "source"],
        "staged": [tmp_path / "source", "--stage"],
        "stream": ["--stdin-from-command", "--", "cat", tmp_path / "source/file"],
    }[mode]
    run_coldfold("backup", *arguments, repository=repository_path)
    (container_path,) = list_container_paths(repository_path)
    damage_container(container_path, damage)

    result = run_coldfold("backup", *arguments, repository=repository_path)
    assert str(container_path.relative_to(repository_path)) in result.stderr
    assert "Uploaded" in result.stdout
    assert_all_restore(repository_path, tmp_path / "restored", expected_count=2)
    run_coldfold("check", "--read-data", repository=repository_path)


@pytest.mark.parametrize("run_jobs", [True, False])
@pytest.mark.parametrize("source", ['paths = "source"', 'command = ["cat", "{}/source/file"]'])
def test_tick_heals_a_lost_container(repository_path, tmp_path, source, run_jobs):
    config_path = tmp_path / "sets.toml"
    config_path.write_text(f"run_jobs = {str(run_jobs).lower()}\n[sets.all]\n{source.format(tmp_path)}\n")
    tick = ("tick", "--config", config_path)

    def run_round(*options):
        for arguments in [(*tick, *options), *([] if run_jobs else [("dedup",), tick, ("finalize",)])]:
            run_coldfold(*arguments, repository=repository_path)

    run_round()
    list_container_paths(repository_path)[0].unlink()
    if run_jobs:
        run_round("--now")
    else:
        run_coldfold(
            "check", "--verify-budget=10", "--report", repository=repository_path, expected_exit_code=6
        )
        run_round()
    assert_all_restore(repository_path, tmp_path / "restored", expected_count=2)


def test_stream_heals_a_container_of_another_system(fleet):
    nas, database = fleet.add_system("nas").write_files({"file": make_noise(1)}), fleet.add_system("db")
    earlier_id = nas.backup()
    fleet.store.delete([info.key for info in fleet.store.list(layout.DATA)])
    database.backup(stream=StreamSource("dump", lambda: nullcontext(io.BytesIO(make_noise(1)).read)))
    assert nas.restore_and_read(earlier_id) == nas.read_files()


def test_resumed_snapshot_heals_a_lost_container(tmp_path):
    fleet = DamageableFleet(tmp_path)
    fleet.backup("nas", {"file": make_noise(1, 9000)})
    fleet.submit("nas")
    fleet.remove_objects(fleet.list_keys(layout.DATA)[0])
    complete_with_local_jobs(fleet.add_system("nas").agent, UploadReport())
    fleet.assert_intact()


def test_gap_in_a_listing_invalidates_no_slot(tmp_path, monkeypatch):
    fleet = DamageableFleet(tmp_path)
    fleet.backup("nas", {"file": make_noise(1, 9000)})
    list_objects = fleet.store.list
    with monkeypatch.context() as patch:
        patch.setattr(
            fleet.store, "list", lambda p: iter(()) if p.startswith(layout.DATA) else list_objects(p)
        )
        assert fleet.get_snapshot(fleet.backup("nas")).new_blocks == 0
    assert fleet.read_state().damaged_slots == []
    fleet.assert_intact()


def test_unchanged_backup_lists_only_its_uploaders_and_reads_no_container(tmp_path):
    fleet = DamageableFleet(tmp_path)
    fleet.backup("web", {"site": make_noise(2, 9000)})
    fleet.backup("nas", {"file": make_noise(1, 9000)})
    requests = []
    fleet.repository.metered.observer = requests.append
    fleet.backup("nas")
    data_requests = [(r.operation, r.key) for r in requests if r.key.startswith(layout.DATA)]
    assert data_requests == [("list", "data/nas/000000000/")]


def make_partial_snapshot(fleet):
    snapshot_id = fleet.submit("nas", {"kept": make_noise(1, 9000), "changed": make_noise(2)})
    fleet.add_system("nas").write_files({"changed": make_noise(3)})
    for _ in range(4):
        fleet.complete_uploads()
    assert fleet.get_states() == {snapshot_id: "partial"}
    return snapshot_id


def test_repair_returns_a_snapshot_to_partial_when_its_last_slot_is_restored(tmp_path):
    fleet = DamageableFleet(tmp_path)
    snapshot_id = make_partial_snapshot(fleet)
    problem = fleet.get_snapshot(snapshot_id).error
    last_container = fleet.remove_objects(fleet.locate_file(snapshot_id, "kept")[0])
    other_containers = fleet.remove_objects(*fleet.list_keys(layout.DATA))
    fleet.check()

    fleet.store.objects.update(other_containers)
    fleet.repair()
    fleet.runtime.sleep(30 * DAY)
    fleet.gc()
    assert fleet.get_states() == {snapshot_id: "damaged"}

    fleet.store.objects.update(last_container)
    assert fleet.repair().problems == []
    assert (fleet.get_snapshot(snapshot_id).state, fleet.get_snapshot(snapshot_id).error) == (
        "partial",
        problem,
    )
    assert fleet.restore(snapshot_id)[1] == ["changed"]
    assert get_exit_code(fleet.check("data")) == 0


def test_backup_returns_a_damaged_snapshot_to_partial(tmp_path):
    fleet = DamageableFleet(tmp_path)
    snapshot_id = make_partial_snapshot(fleet)
    fleet.remove_objects(*fleet.list_keys(layout.DATA))
    fleet.backup("nas")
    assert fleet.get_states()[snapshot_id] == "partial"
    assert fleet.restore(snapshot_id)[1] == ["changed"]


def test_snapshot_stays_damaged_while_a_block_from_a_second_planning_is_invalid(tmp_path):
    fleet = DamageableFleet(tmp_path)
    snapshot_id = fleet.submit("nas", {"first": make_noise(1), "second": make_noise(2)})
    fleet.add_system("nas").write_files({"first": None, "second": None})
    for _ in range(4):
        fleet.complete_uploads()
    fleet.backup("web", {"first": make_noise(1)})
    containers = fleet.remove_objects(*fleet.list_keys("data/web/"))
    fleet.check()
    fleet.repair()
    assert fleet.get_states()[snapshot_id] == "damaged"

    fleet.store.objects.update(containers)
    fleet.repair()
    assert fleet.get_states()[snapshot_id] == "partial"
    assert fleet.restore(snapshot_id)[1] == ["second"]


def test_repair_corrects_a_snapshot_that_release_0_1_0_left_damaged(tmp_path, monkeypatch):
    fleet = DamageableFleet(tmp_path)
    snapshot_id = make_partial_snapshot(fleet)
    containers = fleet.remove_objects(*fleet.list_keys(layout.DATA))
    fleet.check()
    fleet.store.objects.update(containers)
    with monkeypatch.context() as patch:
        # Release 0.1.0 writes the same recipes, and lacks only this transition.
        patch.setattr("coldfold_storage.lifecycle.mark_partial", lambda snapshot: None)
        fleet.repair()
    assert fleet.get_states() == {snapshot_id: "damaged"}
    assert fleet.repair().problems == []
    assert fleet.get_states() == {snapshot_id: "partial"}


def make_uploading_snapshot(fleet):
    """Return an uploading snapshot that alone uses the stored blocks of `stored`, which its source lacks."""
    earlier_id = fleet.backup("nas", {"stored": make_noise(1, 9000)})
    snapshot_id = fleet.submit("nas", {"new": make_noise(2)})
    fleet.dedup()
    fleet.forget(earlier_id)
    fleet.gc()
    assert fleet.get_states() == {snapshot_id: "uploading"}
    return snapshot_id


@pytest.mark.parametrize("gc_runs_first", [True, False])
def test_unfinished_snapshot_keeps_invalidated_blocks_in_quarantine(tmp_path, gc_runs_first):
    fleet = DamageableFleet(tmp_path)
    snapshot_id = make_uploading_snapshot(fleet)
    fleet.add_system("nas").write_files({"stored": None})
    containers = fleet.remove_objects(*fleet.list_keys(layout.DATA))
    assert fleet.check().recorded
    fleet.store.objects.update(containers)
    if gc_runs_first:
        fleet.gc()
    for _ in range(4):
        fleet.complete_uploads()
    assert fleet.get_states() == {snapshot_id: "damaged"}

    fleet.gc()
    assert containers.keys() <= fleet.store.objects.keys()
    assert fleet.repair().problems == []
    fleet.assert_intact()


@pytest.mark.parametrize(("changes", "expected_state"), [({}, "ready"), ({"new": None}, "partial")])
def test_unfinished_snapshot_that_resupplies_invalidated_blocks_is_not_damaged(
    tmp_path, changes, expected_state
):
    fleet = DamageableFleet(tmp_path)
    snapshot_id = make_uploading_snapshot(fleet)
    fleet.add_system("nas").write_files(changes)
    fleet.remove_objects(*fleet.list_keys(layout.DATA))
    assert fleet.check().recorded
    for _ in range(4):
        fleet.complete_uploads()
    assert fleet.get_states() == {snapshot_id: expected_state}
    assert not fleet.read_state().get_quarantined_containers()
    assert fleet.restore(snapshot_id)[1] == list(changes)

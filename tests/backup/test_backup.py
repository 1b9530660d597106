import pytest

from coldfold.workflows import backup as workflow
from coldfold.workflows.backup import run_backup
from coldfold.workflows.completion import complete_with_remote_jobs
from coldfold_agent.listing.reader import Listing
from coldfold_agent.submit import contents, reading
from coldfold_agent.upload.upload import UploadReport
from coldfold_common.errors import ColdfoldError, UsageError
from coldfold_placement.policy import make_policy
from coldfold_storage import layout
from coldfold_storage.runtime import DAY, Runtime
from tests.exit_codes import get_exit_code
from tests.harness import Fleet, make_random_bytes


@pytest.mark.parametrize("runtime", [None, Runtime()], ids=["inline", "threads"])
@pytest.mark.parametrize("stage", [False, True])
def test_two_systems_share_their_blocks(tmp_path, runtime, stage):
    fleet = Fleet(tmp_path, runtime=runtime, tiny=True)
    shared = {
        "shared": make_random_bytes(50_000),
        "empty": b"",
        "zeros": bytes(5000),
        "a/b/text": b"text " * 900,
    }
    nas_system, web_system = (
        fleet.add_system("nas").write_files(shared),
        fleet.add_system("web").write_files({**shared, "own": b"own"}),
    )
    first, second = nas_system.submit(stage=stage), web_system.submit(stage=stage)
    fleet.dedup()
    uploaded = nas_system.upload().stored_bytes + web_system.upload().stored_bytes
    fleet.finalize()
    assert (nas_system.restore_and_read(first), web_system.restore_and_read(second)) == (
        nas_system.read_files(),
        web_system.read_files(),
    )
    assert uploaded < 75_000


def test_an_agent_only_creates_below_its_prefixes_and_stores_no_plaintext_path(fleet, agent_system):
    requests = []
    agent_system.write_files({"secret-name": b"secret-content" + make_random_bytes(9000)})
    fleet.repository.metered.observer = requests.append
    agent_system.submit(stage=True)
    assert [r.key for r in requests if r.operation == "create"][-1].startswith(layout.SUBMITS)
    fleet.repository.metered.observer = None
    fleet.dedup()
    fleet.repository.metered.observer = requests.append
    agent_system.upload()
    own_prefixes = tuple(f"{prefix}nas/" for prefix in layout.AGENT_PREFIXES)
    assert all(r.key.startswith(own_prefixes) for r in requests if r.operation == "create")
    assert not any(r.operation == "delete" or r.key.startswith(layout.TABLES) for r in requests)
    assert not any(b"secret-" in stored.data for stored in fleet.store.objects.values())
    assert not any(b"secret-" in spool.read_bytes() for spool in agent_system.state_dir.rglob("spool"))
    assert agent_system.state_dir.stat().st_mode & 0o777 == 0o700


def test_a_large_file_spans_segments_and_parts(fleet, agent_system, monkeypatch, reliable_signatures):
    monkeypatch.setattr(reading, "SMALL_FILE_BYTES", 1000)
    monkeypatch.setattr(contents, "SEGMENT_BLOCKS", 10)
    agent_system.write_files(
        {
            "a": b"a",
            "image": make_random_bytes(30_000) + bytes(9000) + make_random_bytes(30_000, 1),
            "z": b"z",
        }
    )
    for _ in ("read", "cached"):
        snapshot = agent_system.backup()
        assert agent_system.restore_and_read(snapshot) == agent_system.read_files()
    manifest = fleet.get_snapshot(snapshot).manifest
    assert len(manifest.parts) > 2
    assert (
        sum(e.path.endswith(b"image") for e in Listing(agent_system.agent.keys, manifest).iter_entries()) > 10
    )


def test_containers_get_the_class_that_was_planned(tmp_path):
    fleet = Fleet(tmp_path, policy=make_policy("aws"))
    nas_system = fleet.add_system("nas").write_files({"file": make_random_bytes(1 << 20)})
    nas_system.backup(keep="5y", restores_per_year=0)
    classes = {o.storage_class for key, o in fleet.store.objects.items() if key.startswith(layout.DATA)}
    assert classes == {"GLACIER_IR"}


def test_sampling_estimates_the_stored_ratio(tmp_path):
    fleet = Fleet(tmp_path)
    nas_system = fleet.add_system("nas").write_files(
        {f"{n}": make_random_bytes(2048, n).hex().encode() for n in range(1000)}
    )
    assert 0.5 < fleet.get_snapshot(nas_system.submit()).manifest.parts[0].stored_ratio < 0.6


@pytest.mark.parametrize(("changes", "attempt_count"), [(1, 2), (9, 3)])
def test_a_changing_source_is_retried_and_finally_staged(
    fleet, agent_system, monkeypatch, changes, attempt_count
):
    seeds, submit, submitted = iter(range(1, changes + 1)), workflow.submit_snapshot, []

    def submit_then_change(agent, request):
        result = submit(agent, request)
        submitted.append(agent_system.read_files())
        if seed := next(seeds, None):
            agent_system.write_files({"restless": make_random_bytes(3000, seed)})
        return result

    monkeypatch.setattr(workflow, "submit_snapshot", submit_then_change)
    agent_system.write_files({"restless": make_random_bytes(3000), "still": make_random_bytes(3000, 99)})
    done = run_backup(agent_system.agent, agent_system.make_request())
    assert (get_exit_code(done), done.attempt_count) == (0, attempt_count)
    assert agent_system.restore_and_read(done.snapshot.id) == submitted[-1]
    assert [snapshot.id for snapshot in fleet.list_snapshots()] == [done.snapshot.id]
    assert not list(agent_system.state_dir.rglob("spool"))


def test_backup_takes_over_from_an_owner_without_progress_after_a_minute(fleet, agent_system):
    deleted_key = fleet.add_system("gone").write_files({"file": make_random_bytes(9000)})
    deleted_key.submit()
    fleet.dedup()
    agent_system.write_files(deleted_key.read_files())
    start_time = fleet.runtime.now()
    result = run_backup(agent_system.agent, agent_system.make_request())
    assert (get_exit_code(result), result.snapshot.state) == (0, "ready")
    assert any(line.startswith("no progress from gone for 60 s") for line in agent_system.warnings)
    assert 60 <= fleet.runtime.now() - start_time < 120
    assert agent_system.restore_and_read(result.snapshot.id) == agent_system.read_files()


def test_wait_uploads_a_new_plan_and_returns_when_the_snapshot_is_finished(fleet, agent_system, monkeypatch):
    snapshot = agent_system.write_files({"file": make_random_bytes(9000)}).submit()
    assert [
        candidate.state for candidate in complete_with_remote_jobs(agent_system.agent, UploadReport(), 60)
    ] == ["submitted"]
    jobs = iter([lambda: None, fleet.dedup, lambda: None, fleet.finalize])
    monkeypatch.setattr(fleet.runtime, "sleep", lambda _: next(jobs)())
    assert [
        (candidate.id, candidate.state)
        for candidate in complete_with_remote_jobs(agent_system.agent, UploadReport(), 60)
    ] == [(snapshot, "ready")]


def test_corrupt_job_output_does_not_fail_a_submit(fleet, agent_system):
    agent_system.write_files({"file": make_random_bytes(900)}).backup()
    fleet.store.delete([key for key in fleet.store.objects if key.startswith(layout.RUNS)])
    assert layout.make_manifest_key("nas", agent_system.submit(stage=True)) in fleet.store.objects
    assert any("missing" in line for line in agent_system.warnings)


def test_retention_is_recorded_in_the_manifest(fleet, agent_system):
    def manifest(**terms):
        return fleet.get_snapshot(agent_system.submit(**terms)).manifest

    first = manifest(keep="30d", tags=["a", "b", "a"], restores_per_year=4)
    assert (first.expires - first.created, first.tags, first.restores_per_year) == (30 * DAY, ("a", "b"), 4)
    assert (manifest().expires, manifest().restores_per_year) == (None, 1 / 3)
    fleet.runtime.sleep(5 * DAY)
    retention_days = []
    for _ in range(2):
        candidate = manifest(keep="daily=7,monthly=2", series="db")
        retention_days.append((candidate.expires - candidate.created) / DAY)
        fleet.runtime.sleep(DAY)
    assert retention_days == [62, 7]


@pytest.mark.parametrize(
    "terms",
    [
        {"keep": "2001-01-01"},
        {"keep": "daily=0"},
        {"keep": "soon"},
        {"series": ""},
        {"series": "\udcff"},
        {"tags": ["x" * 257]},
        {"tags": ["a\nb"]},
        {"tags": list(map(str, range(65)))},
        {"restores_per_year": float("nan")},
        {"restores_per_year": -1},
        {"excludes": ["[z-a]"]},
    ],
)
def test_invalid_retention_is_rejected_before_reading(fleet, agent_system, terms):
    before = dict(fleet.store.objects)
    with pytest.raises(UsageError):
        agent_system.submit(**terms)
    assert fleet.store.objects == before
    assert not agent_system.state_dir.exists()


def test_a_skewed_clock_creates_no_snapshot(disk_system, monkeypatch):
    monkeypatch.setattr(disk_system.fleet.runtime, "now", lambda: Runtime().now() - 400 * DAY)
    with pytest.raises(ColdfoldError, match=r"clock is .* behind"):
        disk_system.submit(keep="30d")
    assert not disk_system.fleet.list_snapshots()

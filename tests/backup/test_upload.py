import errno
import io
import os
import shutil
from contextlib import nullcontext

import pytest

from coldfold.workflows.completion import complete_with_local_jobs, get_snapshot_result
from coldfold_agent import paths
from coldfold_agent.locks import acquire_upload_lock
from coldfold_agent.submit.request import StreamSource
from coldfold_agent.upload.receipts import StoredContainers
from coldfold_agent.upload.upload import UploadReport
from coldfold_common.errors import ColdfoldError, TransientError
from coldfold_storage import layout
from coldfold_storage.catalogue import read_catalogue
from tests.exit_codes import get_exit_code
from tests.harness import make_random_bytes


@pytest.fixture
def planned(fleet, agent_system):
    snapshot = agent_system.write_files(
        {"a": make_random_bytes(20_000), "b": make_random_bytes(20_000, 1)}
    ).submit()
    fleet.dedup()
    return snapshot


def list_keys(fleet, prefix):
    return sorted(key for key in fleet.store.objects if key.startswith(prefix))


def finalize_snapshot(agent_system):
    complete_with_local_jobs(agent_system.agent, UploadReport())
    return get_snapshot_result(agent_system.agent, agent_system.fleet.list_snapshots(agent_system.name)[-1])


def make_stream(content):
    return StreamSource("dump", lambda: nullcontext(io.BytesIO(content).read))


def test_upload_needs_no_state_directory_and_is_idempotent(fleet, agent_system, planned):
    shutil.rmtree(agent_system.state_dir)
    assert agent_system.upload().containers == len(list_keys(fleet, layout.DATA)) > 5
    assert agent_system.upload() == UploadReport()
    fleet.finalize()
    assert agent_system.restore_and_read(planned) == agent_system.read_files()


def test_an_interrupted_upload_sends_only_the_rest(fleet, agent_system, planned, monkeypatch):
    create = fleet.store.create

    def create_three(key, *rest):
        if len(list_keys(fleet, layout.DATA)) == 3:
            raise ColdfoldError("disk full")
        create(key, *rest)

    with monkeypatch.context() as patch, pytest.raises(ColdfoldError, match="disk full"):
        patch.setattr(fleet.store, "create", create_three)
        agent_system.upload()
    uploaded = agent_system.upload()
    assert (uploaded.resumed_containers, uploaded.containers + 3) == (3, len(list_keys(fleet, layout.DATA)))
    fleet.finalize()
    assert agent_system.restore_and_read(planned) == agent_system.read_files()


def test_a_container_from_a_concurrent_upload_is_reused(fleet, agent_system, planned, monkeypatch):
    containers, files = agent_system.upload().containers, agent_system.read_files()
    fleet.store.delete(list_keys(fleet, layout.RECEIPTS))
    monkeypatch.setattr(StoredContainers, "__contains__", lambda *_: False)
    assert agent_system.upload().resumed_containers == containers
    fleet.finalize()
    assert agent_system.restore_and_read(planned) == files


@pytest.mark.parametrize("kept_bytes", [0, 50, -1])
def test_a_damaged_container_is_planned_again(fleet, agent_system, planned, kept_bytes):
    agent_system.upload()
    fleet.store.delete(list_keys(fleet, layout.RECEIPTS))
    key = list_keys(fleet, layout.DATA)[0]
    fleet.store.create(key, fleet.store.objects.pop(key).data[:kept_bytes])
    assert finalize_snapshot(agent_system).state == "ready"
    assert agent_system.restore_and_read(planned) == agent_system.read_files()


def test_a_stalled_upload_delays_the_next_by_seconds(fleet, agent_system, planned):
    start_time = fleet.runtime.now()
    with acquire_upload_lock(agent_system.agent):
        assert agent_system.upload().containers
    assert 0 < fleet.runtime.now() - start_time < 10


def test_a_slow_upload_writes_periodic_receipts(fleet, agent_system, planned):
    fleet.repository.metered.observer = lambda r: fleet.runtime.sleep(15 * r.key.startswith(layout.DATA))
    assert len(list_keys(fleet, layout.DATA)) == 0
    assert agent_system.upload().containers <= 2 * len(list_keys(fleet, layout.RECEIPTS))


@pytest.mark.parametrize("change", ["rewritten", "shrunk", "vanished", "fifo", "folder", "link"])
def test_a_file_that_changed_after_submit_is_reported_and_the_rest_restores(agent_system, planned, change):
    path, files = agent_system.source / "a", agent_system.read_files()
    path.rename(agent_system.source.parent / "elsewhere")
    {
        "rewritten": lambda: path.write_bytes(make_random_bytes(20_000, 2)),
        "shrunk": lambda: path.write_bytes(files["a"][:10_000]),
        "vanished": lambda: None,
        "fifo": lambda: os.mkfifo(path),
        "folder": path.mkdir,
        "link": lambda: path.symlink_to("../elsewhere"),
    }[change]()
    assert agent_system.upload().changed == [str(path)]
    finished_snapshot = finalize_snapshot(agent_system)
    assert (finished_snapshot.state, finished_snapshot.lost_paths, get_exit_code(finished_snapshot)) == (
        "partial",
        [str(path)],
        3,
    )
    directory, _ = agent_system.restore(planned)
    assert {item.name: item.read_bytes() for item in directory.iterdir()} == {"b": files["b"]}


def test_a_transient_error_invalidates_no_slot(fleet, agent_system, planned, monkeypatch):
    def raise_emfile(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch, pytest.raises(TransientError, match="Too many"):
        patch.setattr(paths, "open_source", raise_emfile)
        agent_system.upload()
    assert finalize_snapshot(agent_system).state == "ready"


def test_an_unreadable_plan_does_not_stop_the_others(fleet, agent_system, planned):
    plans = read_catalogue(fleet.repository, "nas").plans
    fleet.store.delete([plans[0].key])
    uploaded = agent_system.upload()
    assert (get_exit_code(uploaded), len(uploaded.problems)) == (6, 1)
    assert uploaded.containers == sum(end - start for plan in plans[1:] for start, end in plan.pending) > 0


def test_blocks_of_a_snapshot_without_a_listing_are_planned_for_another(fleet, agent_system, planned):
    web_system = fleet.add_system("web").write_files(agent_system.read_files())
    waiting = web_system.submit()
    fleet.dedup()
    fleet.store.delete(list_keys(fleet, layout.make_listing_prefix("nas", planned)))
    assert agent_system.upload().problems
    assert not list_keys(fleet, layout.DATA)
    assert finalize_snapshot(web_system).state == "ready"
    assert web_system.restore_and_read(waiting) == web_system.read_files()


def test_a_staged_snapshot_outlives_its_source_and_spools_only_what_is_new(
    fleet, agent_system, reliable_signatures
):
    agent_system.write_files({"old": make_random_bytes(300_000)}).backup()
    files = agent_system.write_files(
        {"new": make_random_bytes(9000, 1), "copy": make_random_bytes(300_000)}
    ).read_files()
    snapshot = agent_system.submit(stage=True)
    (spool,) = agent_system.state_dir.rglob("spool")
    assert spool.stat().st_size < 100_000
    shutil.rmtree(agent_system.source)
    assert finalize_snapshot(agent_system).state == "ready"
    assert agent_system.restore_and_read(snapshot) == files
    assert not spool.exists()


def test_staging_does_not_rely_on_a_snapshot_that_is_not_ready(fleet, agent_system, reliable_signatures):
    files = agent_system.write_files({"file": make_random_bytes(9000)}).read_files()
    agent_system.submit()
    staged = agent_system.submit(stage=True)
    shutil.rmtree(agent_system.source)
    assert finalize_snapshot(agent_system).state == "ready"
    assert agent_system.restore_and_read(staged) == files


@pytest.mark.parametrize(
    "damage",
    [
        lambda d: b"",
        lambda d: d[:20_000],
        lambda d: make_random_bytes(len(d)),
        lambda d: d[:-500] + bytes(500),
    ],
)
def test_a_damaged_spool_falls_back_on_the_source_and_a_stream_is_reported(agent_system, damage):
    staged = agent_system.write_files({"file": make_random_bytes(40_000)}).submit(stage=True)
    agent_system.submit(stream=make_stream(make_random_bytes(40_000, 1)))
    for spool in agent_system.state_dir.rglob("spool"):
        spool.write_bytes(damage(spool.read_bytes()))
    assert finalize_snapshot(agent_system).lost_paths == ["/dump"]
    assert agent_system.restore_and_read(staged) == agent_system.read_files()

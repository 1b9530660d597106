"""Every later release must open and restore the frozen repository of each format version."""

import tarfile

import pytest

from coldfold.workflows.backup import run_backup
from coldfold_agent.agent import Agent
from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.progress import Progress
from coldfold_agent.submit.request import SubmitRequest
from coldfold_agent.upload.upload import upload_containers
from coldfold_jobs.costs import compute_costs
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.finalize import run_finalize
from coldfold_jobs.gc.batch import run_batch_gc
from coldfold_storage.catalogue import list_snapshots
from coldfold_storage.envelope import FORMAT_VERSION
from coldfold_storage.repository import open_repository
from tests.formats.frozen import FILES, STREAM, get_archive_path
from tests.harness import PASSPHRASE, read_files, run_coldfold
from tests.runtimes import NEW_YEAR_2027, ManualRuntime


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_frozen_repository_opens_accepts_backups_and_restores(version, tmp_path):
    with tarfile.open(get_archive_path(version)) as tar:
        tar.extractall(tmp_path, filter="tar")
    location = str(tmp_path / "repository")
    runtime = ManualRuntime(seed=1, time=NEW_YEAR_2027 + 10 * 86_400)
    repository, engine = open_repository(location, runtime), LocalEngine(runtime)
    archive, busy, dump = list_snapshots(repository)
    assert [snapshot.state for snapshot in (archive, busy, dump)] == ["ready", "ready", "uploading"]
    assert all(class_costs.containers for class_costs in compute_costs(repository, engine).classes)

    agent = Agent(repository, UnlockedKeys(repository, PASSPHRASE), "busy", tmp_path / "state", Progress())
    upload_containers(agent)
    assert run_finalize(repository).counts["snapshots_ready"] == 1
    (tmp_path / "again").write_bytes(FILES["archive"]["text"])
    again = run_backup(
        agent, SubmitRequest([tmp_path / "again"], series="again", restores_per_year=0)
    ).snapshot
    assert again.state == "ready"
    assert list_snapshots(repository)[-1].new_blocks == 0, "it chunks and fingerprints as it did"
    assert run_batch_gc(repository, engine, grace_seconds=0).problems == []

    for snapshot in (archive, busy):
        target = tmp_path / snapshot.system
        run_coldfold("restore", snapshot.id, "--target", target, repository=location)
        restored = {name.split("/source/", 1)[1]: data for name, data in read_files(target).items()}
        assert restored == FILES[snapshot.system]
    assert run_coldfold("cat", dump.id, "dump", repository=location, text=False).stdout == STREAM
    run_coldfold("check", "--read-data", "--read-only", repository=location)

"""Thirty days of an ordinary home directory raise no false alarm and leave no storage pinned."""

import random
import shutil

from coldfold.workflows.backup import run_backup
from coldfold.workflows.status import gather_status
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.gc.batch import run_batch_gc
from coldfold_storage import layout
from coldfold_storage.lifecycle import is_complete
from coldfold_storage.runtime import DAY
from tests.exit_codes import get_exit_code
from tests.harness import Fleet


def change_home_directory(system, day, rng):
    """Edit a document, extend a log, replace cache and temporary files, and clear the cache once a week."""
    if day % 7 == 6:
        shutil.rmtree(system.source / ".cache")
    for path in (system.source / "tmp").glob("*"):
        path.unlink()
    system.write_files({f".cache/{day}/{index}": rng.randbytes(1500) for index in range(rng.randint(1, 6))})
    system.write_files({f"tmp/{day}-{index}.part": rng.randbytes(3000) for index in range(rng.randint(0, 4))})
    system.write_files({f"documents/{rng.randrange(30)}.txt": rng.randbytes(2000)})
    with open(system.source / ".history", "ab") as log:
        log.write(rng.randbytes(100))


def get_stored_bytes(fleet):
    return sum(info.size_bytes for info in fleet.store.list(layout.DATA))


def test_thirty_days_report_no_problem_and_pin_no_storage(fleet, agent_system, tmp_path):
    rng, engine = random.Random(0), LocalEngine(fleet.runtime)
    agent_system.write_files({f"documents/{index}.txt": rng.randbytes(2000) for index in range(30)})
    for day in range(30):
        change_home_directory(agent_system, day, rng)
        assert get_exit_code(run_backup(agent_system.agent, agent_system.make_request(keep="3d"))) == 0
        assert get_exit_code(run_batch_gc(fleet.repository, engine)) == 0
        fleet.runtime.sleep(DAY)
        assert gather_status(fleet.repository).ok
        assert len(fleet.list_snapshots()) <= 3
        assert all(map(is_complete, fleet.list_snapshots()))
    assert [
        line for line in agent_system.warnings if not line.startswith(("starting the series", "verif"))
    ] == []

    fleet.runtime.sleep(3 * DAY)
    run_batch_gc(fleet.repository, engine, grace_seconds=0)
    (last,) = fleet.list_snapshots()
    assert agent_system.restore_and_read(last.id) == agent_system.read_files()
    fresh_fleet = Fleet(tmp_path / "fresh", tiny=True)
    fresh_fleet.add_system("nas").write_files(agent_system.read_files()).backup()
    assert get_stored_bytes(fleet) < 1.1 * get_stored_bytes(fresh_fleet)

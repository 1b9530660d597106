import random

import pytest

from coldfold_agent.restore.request import RestoreRequest
from coldfold_agent.restore.restore import restore_snapshot
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.gc.batch import run_batch_gc
from coldfold_jobs.retention import forget_snapshots
from coldfold_storage import layout
from coldfold_storage.runtime import DAY, Runtime
from tests.exit_codes import get_exit_code
from tests.harness import Fleet, read_files, run_coldfold


def get_directory_size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def test_after_churn_a_repository_is_within_5_percent_of_a_fresh_one(tmp_path):
    rng, churned, fresh = random.Random(1), tmp_path / "churned", tmp_path / "fresh"
    system = Fleet(tmp_path, runtime=Runtime(), location=churned).add_system("test")
    system.write_files({f"f{n}": rng.randbytes(100_000) for n in range(100)})
    for _ in range(6):
        system.write_files({f"f{n}": rng.randbytes(100_000) for n in rng.sample(range(100), 25)}).backup()
    Fleet(tmp_path, runtime=Runtime(), location=fresh).add_system("test").backup()
    assert get_directory_size(churned) > 2 * get_directory_size(fresh)

    run_coldfold("forget", "--keep-last", 1, repository=churned)
    run_coldfold("gc", "--grace", "0s", repository=churned)
    print(f"churned: {get_directory_size(churned):,} bytes; fresh: {get_directory_size(fresh):,}")
    assert get_directory_size(churned) < 1.05 * get_directory_size(fresh)
    run_coldfold("restore", "latest", "--target", tmp_path / "out", repository=churned)
    assert read_files(tmp_path / "out" / system.source.relative_to("/")) == system.read_files()


@pytest.mark.parametrize("after_reading", [layout.LISTINGS, layout.RUNS, layout.SLOTS, layout.DATA])
def test_a_restore_finishes_although_gc_moves_its_blocks_and_deletes_the_old_ones(tmp_path, after_reading):
    rng, fleet = random.Random(1), Fleet(tmp_path, tiny=True)
    system = fleet.add_system("nas").write_files({f"f{n:02}": rng.randbytes(1000) for n in range(40)})
    old = system.backup()
    snapshot = fleet.get_snapshot(system.write_files({f"f{n:02}": None for n in range(0, 40, 2)}).backup())
    old_containers = {info.key for info in fleet.store.list(layout.DATA)}

    def collect_once(request):
        if request.operation == "get" and request.key.startswith(after_reading):
            fleet.repository.metered.observer = None
            forget_snapshots(
                fleet.repository, lambda snapshots: [item for item in snapshots if item.id == old]
            )
            for days in (8, 2):
                fleet.runtime.sleep(days * DAY)
                run_batch_gc(fleet.repository, LocalEngine(fleet.runtime))

    fleet.repository.metered.observer = collect_once
    report = restore_snapshot(system.agent, snapshot, RestoreRequest(tmp_path / "out", flush=False))
    assert len(old_containers & fleet.store.objects.keys()) < len(old_containers) / 4
    assert get_exit_code(report) == 0
    assert read_files(tmp_path / "out" / system.source.relative_to("/")) == system.read_files()

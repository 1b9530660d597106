"""Three systems with different retention, and a weekly BatchGC, for 400 days on an injected clock."""

import os
import random

import pytest
from deltalake import DeltaTable

from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.gc.batch import run_batch_gc
from coldfold_storage import layout
from coldfold_storage.runtime import DAY
from tests.harness import Fleet
from tests.simulation.policies import HOT_AND_COLD

STEP_DAYS = int(os.environ.get("LIFECYCLE_STEP_DAYS", "50"))
"""On real servers, which take milliseconds for each request. In memory, a step is a week."""
RETENTION_OPTIONS = {
    "web": {"keep": "14d", "restores_per_year": 400},
    "nas": {"keep": "weekly=4,monthly=3"},
    "vault": {"keep": "120d", "restores_per_year": 0},
}


def simulate_backups(fleet, step_days):
    """Return the files of each snapshot, and the bytes of metadata after each BatchGC."""
    rng, start = random.Random(1), fleet.runtime.now()
    shared = {"shared": rng.randbytes(3000)}
    systems = [
        fleet.add_system(name).write_files(shared | {f"f{n}": rng.randbytes(700) for n in range(4)})
        for name in RETENTION_OPTIONS
    ]
    contents, metadata_bytes = {}, {}
    for day in range(0, 400 + step_days, step_days):
        fleet.runtime.time = start + day * DAY
        for system in systems:
            system.write_files({f"f{rng.randrange(4)}": rng.randbytes(700)})
            contents[system.submit(**RETENTION_OPTIONS[system.name])] = system, system.read_files()
        fleet.dedup()
        for system in systems:
            system.upload()
        report = run_batch_gc(fleet.repository, LocalEngine(fleet.runtime))
        assert report.problems == []
        stored = fleet.repository.store.list("")
        metadata_bytes[day] = sum(
            i.size_bytes for i in stored if not i.key.startswith((layout.DATA, layout.COMMITS))
        )
    return contents, metadata_bytes


def assert_live_snapshots_restore(fleet, contents, step_days):
    snapshots, now = fleet.list_snapshots(), fleet.runtime.now()
    assert all(item.state == "ready" and item.manifest.expires > now - DAY for item in snapshots)
    assert len(fleet.list_snapshots("vault")) == 120 // step_days + 1
    for snapshot in snapshots:
        system, files = contents[snapshot.id]
        assert system.restore_and_read(snapshot.id) == files


def test_metadata_size_is_bounded_and_only_commits_grow(tmp_path):
    fleet = Fleet(tmp_path, tiny=True, policy=HOT_AND_COLD)
    contents, metadata_bytes = simulate_backups(fleet, 7)
    assert_live_snapshots_restore(fleet, contents, 7)
    middle, late = (
        max(size for day, size in metadata_bytes.items() if day in days)
        for days in (range(200, 300), range(300, 500))
    )
    commits = [info.size_bytes for info in fleet.repository.store.list(layout.COMMITS)]
    print(f"metadata: {middle:,} then {late:,} bytes; {len(commits)} commits of {sum(commits):,} bytes")
    assert late < 1.05 * middle
    assert len(commits) == 1 + 4 * len(metadata_bytes)
    assert max(commits) < 400


@pytest.mark.parametrize("name", ["moto", "seaweed"])
def test_objects_have_the_storage_classes_in_the_containers_table(name, tmp_path, request):
    server, location = (request.getfixturevalue(f"{name}_{item}") for item in ("server", "bucket"))
    fleet = Fleet(tmp_path, location=location, tiny=True, policy=HOT_AND_COLD)
    contents, _ = simulate_backups(fleet, STEP_DAYS)
    assert_live_snapshots_restore(fleet, contents, STEP_DAYS)
    fleet.runtime.sleep(2 * DAY)
    fleet.finalize()

    table = DeltaTable(f"{location}/tables/containers", storage_options={"AWS_ALLOW_HTTP": "true"})
    rows = table.to_pyarrow_dataset().to_table().to_pylist()
    expected = {
        layout.make_container_key(row["uploader"], row["container"]): row["storage_class"] for row in rows
    }
    classes = server.get_storage_classes(location)
    assert {key: item for key, item in classes.items() if key.startswith(layout.DATA)} == expected
    assert set(expected.values()) == {"STANDARD", "GLACIER_IR"}
    assert {item for key, item in classes.items() if key not in expected} == {"STANDARD"}

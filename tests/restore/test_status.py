import json
import subprocess
import sys

import pytest

from coldfold.workflows.metrics import collect_status_metrics, write_textfile
from coldfold.workflows.series_status import OverdueRules
from coldfold.workflows.snapshots import to_datetime
from coldfold.workflows.status import gather_status
from coldfold_common.errors import ColdfoldError, UsageError
from coldfold_placement.policy import make_policy
from coldfold_storage import layout
from coldfold_storage.catalogue import Catalogue, CatalogueRoot, list_snapshots
from coldfold_storage.commits import Commit
from coldfold_storage.config import Config
from coldfold_storage.repository import create_repository, open_repository
from coldfold_storage.runtime import DAY, HOUR
from coldfold_storage.snapshots import Manifest, OpenPlan, PartState, Snapshot
from tests.runtimes import ManualRuntime

NOW = 1_700_000_000.0
ODD_SERIES = 'we"ek\\l\ny'


def make_snapshot(index, system, age_seconds, state="ready", series="default", tags=(), **fields):
    manifest = Manifest(f"{index:016x}", system, NOW - age_seconds, series=series, tags=tags)
    return Snapshot(manifest, state, **fields)


@pytest.fixture
def repository(tmp_path):
    """db waits for web's upload, web's second series is stale, and new has only submitted."""
    config = Config("test", make_policy())
    repository = open_repository(str(tmp_path / "repository"), ManualRuntime(time=NOW), config=config)
    create_repository(repository, lambda _: None)
    waiting = {"state": "uploading", "deadline_start": NOW - HOUR, "inactivity_start": NOW - HOUR}
    catalogues = {
        "db": Catalogue(
            [
                make_snapshot(1, "db", DAY, tags=("nightly", "full")),
                make_snapshot(2, "db", 3 * HOUR, forgotten_at=NOW),
                make_snapshot(3, "db", 2 * HOUR, parts=[PartState("k", [(11, 12), (30, 31)])], **waiting),
            ]
        ),
        "web": Catalogue(
            [
                make_snapshot(4, "web", 5 * DAY, series=ODD_SERIES, tags=("nightly",)),
                make_snapshot(5, "web", 4 * DAY, "partial", series=ODD_SERIES),
                make_snapshot(6, "web", 4 * HOUR, parts=[PartState("k", [(10, 14)])], **waiting),
            ],
            [OpenPlan("p", f"{6:016x}", 0, [(10, 14)], 1000)],
        ),
        "idle": Catalogue([], [OpenPlan("p", "gone", 0, [(14, 30), (31, 40)], 1)]),
    }
    for system, catalogue in catalogues.items():
        catalogue.write(repository.store, f"runs/{system}")
    CatalogueRoot({system: f"runs/{system}" for system in catalogues}).write(repository.store, "runs/root")
    Commit(1, root_key="runs/root").write(repository.store, layout.make_commit_key(1))
    submitted = make_snapshot(7, "new", HOUR).manifest
    submitted.write(repository.store, layout.make_manifest_key("new", submitted.id))
    return repository


def list_overdue_systems(repository, *rules):
    systems = gather_status(repository, OverdueRules.parse(rules)).systems
    return [status.system for status in systems if status.overdue]


def test_a_pending_snapshot_reports_blocking_systems_and_deadlines(repository):
    db, new, web = gather_status(repository).systems
    (waiting,) = db.pending_snapshots
    assert (waiting.waits_for_systems, waiting.waits_for_job) == (["web"], None)
    assert (waiting.deadline, waiting.fails_at) == (to_datetime(NOW - HOUR + DAY), None)
    assert (web.pending_snapshots[0].deadline, web.pending_snapshots[0].fails_at) == (
        None,
        to_datetime(NOW - HOUR + 14 * DAY),
    )
    assert (web.pending_uploads.containers, web.pending_uploads.since) == (4, to_datetime(NOW - HOUR))
    assert new.pending_snapshots[0].waits_for_job == "dedup"
    assert db.series[0].last_ready == f"{1:016x}"


def test_the_most_specific_overdue_rule_applies(repository):
    assert list_overdue_systems(repository) == ["web"]
    assert list_overdue_systems(repository, "6d") == []
    assert list_overdue_systems(repository, "30min") == ["db", "new", "web"]
    assert list_overdue_systems(repository, "30min", "DB=never", "web=5h", f"web/{ODD_SERIES}=1w") == ["new"]
    with pytest.raises(UsageError, match=r"--overdue-after.*not a duration"):
        list_overdue_systems(repository, "db=soon")
    with pytest.raises(ColdfoldError, match="dv has no snapshot"):
        gather_status(repository, system="dv")


def test_metrics_escape_labels_and_replace_their_file(repository, tmp_path):
    path = tmp_path / "metrics" / "coldfold.prom"
    with pytest.raises(ColdfoldError, match="cannot write the metrics"):
        write_textfile(path, [])
    path.parent.mkdir()
    path.write_text("old")
    write_textfile(path, collect_status_metrics(gather_status(repository)))
    assert {
        r'coldfold_overdue{series="we\"ek\\l\ny",system="web"} 1.0',
        'coldfold_last_ready_timestamp_seconds{series="default",system="db"} 1.6999136e+09',
        'coldfold_last_ready_timestamp_seconds{series="default",system="new"} 0.0',
        'coldfold_oldest_pending_upload_age_seconds{system="web"} 3600.0',
        'coldfold_snapshots{state="ready",system="db"} 1.0',
    } <= set(path.read_text().splitlines())
    assert list(path.parent.iterdir()) == [path]
    assert path.stat().st_mode & 0o777 == 0o644


def run_command(repository, *arguments):
    command = [sys.executable, "-X", "importtime", "-m", "coldfold", *arguments, "-r", repository.location]
    result = subprocess.run(command, capture_output=True, text=True, env={"COLDFOLD_SYSTEM": "db"})
    assert "numpy" not in result.stderr and "pyarrow" not in result.stderr
    return result


@pytest.mark.parametrize(
    ("options", "expected_indexes"),
    [
        ((), [4, 5, 1, 6, 3, 7]),
        (("--system", "DB", "--forgotten"), [1, 2, 3]),
        (("--tag", "nightly", "--tag", "full"), [1]),
        (("--series", ODD_SERIES), [4, 5]),
    ],
)
def test_snapshots_are_filtered_only_by_flags(repository, options, expected_indexes):
    rows = json.loads(run_command(repository, "snapshots", "--json", *options).stdout)
    assert [int(row["id"], 16) for row in rows] == expected_indexes


def test_status_fails_when_a_series_is_overdue(repository):
    result = run_command(repository, "status")
    assert result.returncode == 1
    assert (
        "waits for `coldfold upload` on web; the jobs reassign the blocks at 2023-11-15T21:13:20Z"
        in result.stdout
    )
    assert "overdue: db/default, " in result.stderr
    assert run_command(repository, "status", "--system", "db", "--overdue-after", "never").returncode == 0


def test_a_damaged_manifest_is_dated_by_the_store_and_starts_no_series(repository):
    key = layout.make_manifest_key("broken", f"{8:016x}")
    repository.store.create(key, b"garbage")
    (failed,) = list_snapshots(repository, "broken")
    assert (failed.state, failed.manifest.created) == ("failed", repository.store.head(key).modified)
    [system] = gather_status(repository, system="broken").systems
    assert (system.series, [problem.kind for problem in system.problems]) == ([], ["unreadable_manifest"])

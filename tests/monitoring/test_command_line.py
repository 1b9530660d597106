import json
import subprocess
import sys

import pytest

from tests.harness import Fleet, run_coldfold
from tests.runtimes import ManualRuntime


@pytest.fixture
def run(tmp_path):
    """Run the command line on a new repository, beside a directory `source`."""
    location = Fleet(tmp_path, runtime=ManualRuntime(time=0), location=tmp_path / "repository").location
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "file").write_text("content")
    return lambda *arguments, **options: run_coldfold(
        *arguments, repository=location, cwd=tmp_path, **options
    )


def test_status_fails_for_a_set_that_has_never_succeeded_until_it_is_retired(run, tmp_path):
    assert "the repository has no snapshot" in run("status", expected_exit_code=1).stderr
    (tmp_path / "backup.toml").write_text(
        'run_jobs = true\n[sets.home]\npaths = "source"\nevery = "1w"\n'
        '[sets.database]\ncommand = ["sh", "-c", "echo secret >&2; exit 1"]\n'
    )
    run("tick", "--config", "backup.toml", expected_exit_code=1)
    result = run("status", "--prometheus", "coldfold.prom", expected_exit_code=1)
    assert result.stderr == "coldfold: never succeeded: test/database\n"
    assert "failing since" in result.stdout and "secret" not in result.stdout
    assert 'reason="never_succeeded",series="database"' in (tmp_path / "coldfold.prom").read_text()
    [system] = json.loads(run("status", "--json", expected_exit_code=1).stdout)["systems"]
    assert [series["period_seconds"] for series in system["series"]] == [86400, 7 * 86400]

    assert "no series matches 'test/db'" in run("retire", "test/db", expected_exit_code=1).stderr
    assert run("retire", "test/data*", "--dry-run").stdout.startswith("would retire test/database")
    run("status", expected_exit_code=1)
    run("retire", "test/data*")
    run("status")
    assert "names test/hme" in run("status", "--overdue-after", "test/hme=1d", expected_exit_code=1).stderr


def test_status_fails_when_every_snapshot_is_gone(run):
    run("backup", "source", "--series", "home")
    run("status")
    assert "no expiry date" in run("retire", "test", "--release").stdout
    run("backup", "source", "--series", "home")
    run("forget", *(row["id"] for row in json.loads(run("snapshots", "--json").stdout)))
    assert "every snapshot is gone" in run("status", expected_exit_code=1).stdout


def test_backup_and_the_jobs_do_not_import_the_metrics_library():
    modules = "coldfold.workflows.backup, coldfold.workflows.tick, coldfold.workflows.jobs"
    program = f"import sys, {modules}; assert 'prometheus_client' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)

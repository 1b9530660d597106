"""`restore` and `cat` report the backup's omissions, the snapshot, and the newer ones that they skip."""

import errno
import os

import pytest

from coldfold.cli.output import format_timestamp
from coldfold.workflows.snapshots import find_snapshot_to_restore
from coldfold_storage.runtime import Runtime
from tests.exit_codes import get_exit_code
from tests.harness import Fleet, read_files, run_coldfold, run_coldfold_json
from tests.restore.support import get_omitted


def back_up_with_omissions(system, monkeypatch):
    """The directory `locked` cannot be listed, and the file `public/unreadable` cannot be examined."""
    system.write_files(dict.fromkeys(["locked/deep/secret.txt", "public/file", "public/unreadable"], b"1"))

    def deny(call, suffix):
        def denying_call(path, *arguments, **options):
            if isinstance(path, bytes) and path.endswith(suffix):
                raise PermissionError(errno.EACCES, "Permission denied")
            return call(path, *arguments, **options)

        return denying_call

    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", deny(os.listdir, b"/locked"))
        patch.setattr(os, "lstat", deny(os.lstat, b"/unreadable"))
        return system.backup()


@pytest.fixture
def on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("COLDFOLD_REPOSITORY", str(tmp_path / "repository"))
    return Fleet(tmp_path, runtime=Runtime(), location=tmp_path / "repository").add_system("test")


@pytest.mark.parametrize(
    ("include", "exclude", "expected"),
    [
        ([], [], {"locked", "unreadable"}),
        (["SOURCE/public/file"], [], set()),
        (["SOURCE/public/unreadable"], [], {"unreadable"}),
        (["SOURCE/locked/deep/secret.txt"], [], {"locked"}),
        (["SOURCE/*/deep"], [], {"locked"}),
        (["SOURCE/p*/file"], [], set()),
        (["*.txt"], [], {"locked"}),
        (["file"], ["locked"], set()),
        ([], ["locked"], {"unreadable"}),
    ],
)
def test_restore_reports_the_omissions_in_its_selection(
    agent_system, monkeypatch, include, exclude, expected
):
    snapshot = back_up_with_omissions(agent_system, monkeypatch)
    include = [pattern.replace("SOURCE", str(agent_system.source)) for pattern in include]
    for dry_run in (True, False):
        _, report = agent_system.restore(snapshot, include=include, exclude=exclude, dry_run=dry_run)
        assert (set(get_omitted(report)), get_exit_code(report)) == (expected, 3 if expected else 0)


def test_commands_report_an_omission_and_exit_with_3(on_disk, tmp_path, monkeypatch):
    snapshot, source, target = (
        back_up_with_omissions(on_disk, monkeypatch),
        on_disk.source,
        tmp_path / "target",
    )
    report = run_coldfold_json("restore", snapshot, "-t", target, "--dry-run", expected_exit_code=3)
    assert [row["path"] for row in report["omitted"]] == [f"{source}/locked", f"{source}/public/unreadable"]
    result = run_coldfold("restore", snapshot, "-t", target, expected_exit_code=3)
    assert f"{source}/public/unreadable: omitted by the backup: Permission denied" in result.stderr
    assert list(read_files(target).values()) == [b"1"]
    for path, omission in (("public/unreadable", "public/unreadable"), ("locked/deep/secret.txt", "locked")):
        assert (
            f"{source / omission} was omitted"
            in run_coldfold("cat", snapshot, source / path, expected_exit_code=3).stderr
        )
    assert "has no" in run_coldfold("cat", snapshot, source / "typo", expected_exit_code=1).stderr


def test_restore_prints_the_series_the_date_and_skipped_snapshots(on_disk, tmp_path):
    complete = on_disk.write_files({"file": b"content"}).backup(series="home")
    incomplete = on_disk.write_files({"file": None}).backup(series="home")
    unfinished = on_disk.write_files({"file": b"new content"}).submit(series="home")
    on_disk.submit(series="other")
    created = format_timestamp(on_disk.fleet.get_snapshot(complete).manifest.created)
    result = run_coldfold("restore", "latest", "-t", tmp_path / "target")
    assert f"{complete} (series home, created {created})" in result.stdout
    assert f"{incomplete}, which is incomplete: " in result.stderr
    assert f"{unfinished}, which is unfinished" in result.stderr
    report = run_coldfold_json("restore", "latest", "-t", tmp_path / "target")
    assert (report["series"], report["created"]) == ("home", created)
    assert [row["id"] for row in report["passed_over"]] == [incomplete, unfinished]
    assert run_coldfold_json("restore", complete, "-t", tmp_path / "target")["passed_over"] == []


def test_finding_latest_downloads_no_object_twice(fleet, agent_system):
    agent_system.write_files({"file": b"content"}).backup()
    requests = []
    fleet.repository.metered.observer = requests.append
    find_snapshot_to_restore(agent_system.agent, "latest", None)
    keys = [request.key for request in requests if request.operation == "get"]
    assert keys and len(keys) == len(set(keys))

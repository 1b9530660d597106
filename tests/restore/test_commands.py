"""The restore, cat, ls, diff, key and demo commands, run as processes."""

import json
import os
import subprocess
import sys
import time
from signal import SIG_DFL, SIGINT, SIGKILL
from signal import signal as set_handler

import pytest

from coldfold_storage.runtime import Runtime
from tests.harness import PASSPHRASE, Fleet, make_random_bytes, read_files, run_coldfold, run_coldfold_json

ODD_NAME = os.fsdecode(b"\xff\x1b[2J\n")
LARGE = make_random_bytes(400_000)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The system `test`, with two snapshots."""
    directory = tmp_path_factory.mktemp("history")
    system = Fleet(directory, runtime=Runtime(), location=directory / "repository").add_system("test")
    system.write_files(
        {"edited": b"one", "gone": b"", "large": LARGE, "mode": b"", "type": b"", ODD_NAME: b"odd"}
    )
    old = system.backup()
    system.write_files({"edited": b"two", "gone": None, "type": None, "new/file": b"new"})
    (system.source / "mode").chmod(0o600)
    (system.source / "type").symlink_to("edited")
    return system, old, system.backup()


@pytest.fixture
def system(history, monkeypatch):
    monkeypatch.setenv("COLDFOLD_REPOSITORY", history[0].fleet.location)
    return history[0]


def test_restore_matches_its_dry_run_and_keeps_differing_files(system, history, target):
    plan = run_coldfold_json("restore", "latest", "--target", target.root, "--dry-run")
    assert not target.root.exists()
    report = run_coldfold_json("restore", "latest", "--target", target.root)
    assert report | {"notes": []} == plan | {"dry_run": False}
    assert read_files(target.get_path(system)) == system.read_files()
    target.write(system, {ODD_NAME: b"mine"})
    kept = run_coldfold(
        "restore", history[1][:6], "-t", target.root, "--exclude", "type", expected_exit_code=3
    )
    assert r"/\xff\x1b[2J\n: the target has a different one" in kept.stderr and "\x1b" not in kept.stderr
    assert "2 were already there; 2 not restored" in kept.stdout


@pytest.mark.parametrize("signal", [SIGINT, SIGKILL])
def test_a_killed_restore_publishes_no_incomplete_file_and_resumes(system, target, signal):
    arguments = ["restore", "latest", "--system", "test", "-t", target.root]
    command = [sys.executable, "-m", "coldfold", *arguments, "--limit-download", "10KiB"]
    environment = os.environ | {"COLDFOLD_PASSWORD": PASSPHRASE}
    # A shell without job control starts background commands with Ctrl-C ignored.
    options = {"stderr": subprocess.PIPE, "preexec_fn": lambda: set_handler(SIGINT, SIG_DFL)}
    with subprocess.Popen(command, env=environment, **options) as restore:
        while restore.poll() is None and not any(target.root.rglob("*.partial")):
            time.sleep(0.02)
        restore.send_signal(signal)
        assert restore.wait(15) == (130 if signal == SIGINT else -SIGKILL)
        assert b"Traceback" not in restore.stderr.read()
    assert not (target.get_path(system) / "large").exists()
    run_coldfold(*arguments)
    assert read_files(target.get_path(system)) == system.read_files()


def test_cat_streams_a_range_and_rejects_other_paths(system):
    result = run_coldfold(
        "cat", "latest", system.source / "large", "--offset", "100KiB", "--length", "70000", text=False
    )
    assert result.stdout == LARGE[102_400:172_400]
    assert (
        "is a directory, not a file"
        in run_coldfold("cat", "latest", system.source, expected_exit_code=1).stderr
    )
    assert "has no /absent" in run_coldfold("cat", "latest", "absent", expected_exit_code=1).stderr


def test_cat_exits_silently_on_a_closed_pipe(system):
    command = [sys.executable, "-m", "coldfold", "cat", "latest", system.source / "large", "--system", "test"]
    environment = os.environ | {"COLDFOLD_PASSWORD": PASSPHRASE}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as cat:
        assert cat.stdout.read(10) == LARGE[:10]
        cat.stdout.close()
        assert cat.stderr.read() == b""


def test_ls_escapes_names_for_the_terminal_and_keeps_them_in_json(system):
    lines = run_coldfold("ls", "latest", "--long", system.source).stdout.splitlines()
    assert lines[-1].endswith(r"/\xff\x1b[2J\n") and lines[-2].endswith("/type -> edited")
    rows = {
        os.path.basename(row["path"]): row for row in run_coldfold_json("ls", "latest", f"{system.source}/*")
    }
    assert list(rows) == ["edited", "large", "mode", "new", "file", "type", ODD_NAME]
    assert (rows["large"]["size_bytes"], rows["mode"]["mode"], rows["new"]["type"]) == (
        400_000,
        0o600,
        "folder",
    )
    assert "matches '/absent'" in run_coldfold("ls", "latest", "/absent", expected_exit_code=1).stderr


def test_diff_classifies_changes(system, history):
    result = run_coldfold("diff", history[1], "latest")
    assert result.stdout.replace(f"{system.source}/", "").splitlines() == [
        *("M edited", "- gone", "+ new/", "+ new/file", "T type")
    ]
    (row,) = run_coldfold_json("diff", history[1], "latest", "--metadata", system.source / "mode")
    assert row["change"] == "metadata"


def test_keys_are_added_rotated_and_removed(tmp_path, target):
    system = Fleet(tmp_path, runtime=Runtime(), location=tmp_path / "repository").add_system("test")
    system.write_files({"old": b"1"}).backup()
    first = {"repository": system.fleet.location}
    second = first | {"env": {"COLDFOLD_PASSWORD": "another passphrase"}}
    run_coldfold(
        "key", "add", "--label", "nas-7", **first, env={"COLDFOLD_NEW_PASSWORD": "another passphrase"}
    )
    assert run_coldfold_json("key", "rotate", **first) == {"epoch": 1}
    slots = run_coldfold_json("key", "list", **second)
    assert [(row["label"], row["current"]) for row in slots] == [("init", False), ("nas-7", True)]
    run_coldfold("key", "remove", slots[0]["id"], **second)
    error_info = run_coldfold("--json", "restore", "latest", "-t", target.root, **first, expected_exit_code=4)
    assert "wrong passphrase" in json.loads(error_info.stderr)["error"]
    run_coldfold("restore", "latest", "-t", target.root, **second)
    assert read_files(target.get_path(system)) == {"old": b"1"}


def test_demo_needs_no_configuration_and_leaves_no_files(tmp_path):
    environment = {
        "COLDFOLD_PASSWORD": None,
        "TMPDIR": tmp_path,
        "HOME": tmp_path,
        "COLDFOLD_STATE_DIR": None,
    }
    report = run_coldfold_json("demo", env=environment)
    first, second, *_ = backups = report["backups"]
    assert report["compared_files"] == sum(row["files"] for row in backups) > 1000
    assert second["uploaded_bytes"] < first["uploaded_bytes"]
    assert report["stored_bytes"] < report["size_bytes"] / 10
    assert report["assisted_restore_bytes"] < report["full_restore_bytes"] / 4
    assert not list(tmp_path.iterdir())

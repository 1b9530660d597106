"""A new repository is private and has a strong passphrase. Existing ones keep working."""

import os
import stat
import subprocess

import pytest

from coldfold.workflows import init
from tests import harness
from tests.harness import Fleet, run_coldfold


def collect_modes(root):
    return {stat.filemode(path.stat().st_mode) for path in (root, *root.rglob("*"))}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "file").write_bytes(b"content")
    return tmp_path / "file"


@pytest.mark.parametrize("exists", [False, True])
def test_a_new_repository_is_private(tmp_path, source, exists):
    root = tmp_path / "repository"
    if exists:
        root.mkdir(0o755)
    run_coldfold("init", repository=root, umask=0)
    run_coldfold("backup", source, repository=root, umask=0)
    assert collect_modes(root) == {"drwx------", "-rw-------"}


@pytest.mark.parametrize(
    ("change", "umask", "expected"),
    [
        ("g+rwX", 0o077, {"drwxrwx---", "-rw-rw----"}),
        ("g+rX", 0, {"drwxr-x---", "-rw-r-----"}),
        ("go+rX", 0o022, {"drwxr-xr-x", "-rw-r--r--"}),
    ],
    ids=["group-writes", "group-reads", "release-0.1.0"],
)
def test_new_objects_follow_the_mode_of_config(tmp_path, source, change, umask, expected):
    root = tmp_path / "repository"
    Fleet(tmp_path, location=root)
    subprocess.run(["chmod", "-R", change, root], check=True)
    run_coldfold("backup", source, repository=root, umask=umask)
    assert collect_modes(root) == expected


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change owners")
def test_a_backup_by_root_does_not_lock_out_the_owner(tmp_path, source):
    root = tmp_path / "repository"
    Fleet(tmp_path, location=root)
    subprocess.run(["chown", "-R", "1234:4321", root], check=True)
    run_coldfold("backup", source, repository=root)
    assert {(path.stat().st_uid, path.stat().st_gid) for path in root.rglob("*")} == {(1234, 4321)}


@pytest.mark.parametrize(
    "passphrase", ["a", "elevenchars", "a" * 40 + "b", "passwordpassword", "secret" + " " * 9]
)
def test_init_refuses_a_weak_passphrase(tmp_path, passphrase):
    result = run_coldfold(
        "init", repository=tmp_path, env={"COLDFOLD_PASSWORD": passphrase}, expected_exit_code=2
    )
    assert "at least 12 characters" in result.stderr
    assert not list(tmp_path.iterdir())


def test_an_existing_weak_passphrase_opens_but_adds_only_a_strong_one(tmp_path, monkeypatch):
    monkeypatch.setattr(init, "check_new_passphrase", lambda _: None)
    monkeypatch.setattr(harness, "PASSPHRASE", "a")
    root = Fleet(tmp_path, location=tmp_path / "repository").location
    result = run_coldfold(
        "key", "add", repository=root, env={"COLDFOLD_NEW_PASSWORD": "b"}, expected_exit_code=2
    )
    assert "too weak" in result.stderr
    run_coldfold("key", "add", repository=root, env={"COLDFOLD_NEW_PASSWORD": "a long passphrase"})
    run_coldfold("key", "list", repository=root, env={"COLDFOLD_PASSWORD": "a long passphrase"})

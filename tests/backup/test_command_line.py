import os
import pty
import signal
import subprocess
import time

import pytest

from coldfold.cli.unlock import read_passphrase
from coldfold_common.errors import ColdfoldError, UsageError
from coldfold_common.units import parse_bandwidth
from coldfold_placement.policy import make_policy
from coldfold_storage.repository import open_repository
from coldfold_storage.store.memory import MemoryStore
from tests.harness import COMMAND, Fleet, make_environment, make_random_bytes, run_coldfold, run_coldfold_json
from tests.runtimes import ManualRuntime

WITHOUT_PRIVILEGE = ("setpriv", "--bounding-set=-dac_override,-dac_read_search") if os.geteuid() == 0 else ()


@pytest.fixture
def run(disk_system):
    return lambda *arguments, **options: run_coldfold(
        *arguments, repository=disk_system.fleet.location, **options
    )


def test_init_stores_its_settings_and_never_replaces_a_repository(tmp_path):
    flags = "--provider aws --classes standard --container-size 1MiB --max-block 8MiB --deadline 6h"
    assert run_coldfold_json("init", *flags.split(), repository=tmp_path)["classes"] == ["STANDARD"]
    config = open_repository(str(tmp_path)).config
    assert (config.policy.container_bytes, config.chunking.max_bytes) == (1 << 20, 8 << 20)
    assert config.timeouts.deadline_seconds == 6 * 3600
    assert "already holds" in run_coldfold("init", repository=tmp_path, expected_exit_code=1).stderr


@pytest.mark.parametrize(
    ("flags", "passphrase", "cause"),
    [("", "", "empty"), ("", None, "COLDFOLD_PASSWORD"), ("--max-block 9MiB", "x", "--max-block")],
)
def test_init_refuses_before_it_writes(tmp_path, flags, passphrase, cause):
    result = run_coldfold(
        "init",
        *flags.split(),
        repository=tmp_path,
        env={"COLDFOLD_PASSWORD": passphrase},
        expected_exit_code=2,
    )
    assert cause in result.stderr
    assert not list(tmp_path.iterdir())


def test_init_detects_an_unsupported_storage_class(tmp_path):
    class OneClass(MemoryStore):
        def create(self, key, data, storage_class=None):
            if storage_class not in (None, "STANDARD"):
                raise ColdfoldError("InvalidStorageClass")
            super().create(key, data)

    store = OneClass(ManualRuntime())
    with pytest.raises(ColdfoldError, match="refuses the class GLACIER_IR"):
        Fleet(tmp_path, store, policy=make_policy("aws"))
    assert not store.objects


@pytest.mark.parametrize("content", [b"pass word", b"pass word\n", b"\xef\xbb\xbfpass word\r\n\r\n"])
def test_a_password_file_is_independent_of_encoding_and_line_endings(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    assert read_passphrase(tmp_path / "file") == "pass word"


def test_a_bandwidth_limit_needs_its_unit():
    assert parse_bandwidth("2 MiB/s") == 2 << 20
    with pytest.raises(UsageError, match="needs a unit"):
        parse_bandwidth("5000")


def test_a_wrong_passphrase_has_its_own_exit_code(run, disk_system):
    result = run("backup", disk_system.source, env={"COLDFOLD_PASSWORD": "wrong"}, expected_exit_code=4)
    assert result.stderr.count("\n") == 1


def test_unreadable_paths_are_reported_with_control_characters_escaped(run, disk_system):
    source = disk_system.write_files({"fine": b"1", "\x1b[2J\udcff": b"2", "closed/file": b"3"}).source
    for name in ("\x1b[2J\udcff", "closed"):
        (source / name).chmod(0)
    options = {"repository": disk_system.fleet.location, "prefix": WITHOUT_PRIVILEGE, "expected_exit_code": 3}
    assert r"\x1b[2J\xff: Permission denied" in run_coldfold("submit", source, **options).stderr
    result = run_coldfold_json("backup", source, **options)
    (source / "closed").chmod(0o700)
    assert [item["path"] for item in result["omitted"]] == [f"{source}/\x1b[2J\udcff", f"{source}/closed"]
    assert (result["state"], result["files"]) == ("ready", 1)


def test_streams_are_saved_under_their_names(run, disk_system):
    content = make_random_bytes(9 << 20)
    run("backup", "--stdin", "--stdin-filename", "db/dump", input=content, text=False)
    assert run("cat", "latest", "/db/dump", text=False).stdout == content
    run(
        "backup",
        "--series",
        "sh",
        "--stdin-from-command",
        "--",
        "sh",
        "-c",
        "echo ${COLDFOLD_PASSWORD-unset}",
    )
    assert run("cat", "latest", "/stdin", "--series", "sh").stdout == "unset\n"


@pytest.mark.parametrize(
    ("script", "cause"),
    [("echo half; exit 7", "exit code 7"), ("echo half; kill -9 $$", "signal 9"), (":", "empty")],
)
def test_a_producer_that_fails_leaves_no_snapshot(run, disk_system, script, cause):
    assert (
        cause in run("submit", "--stdin-from-command", "--", "sh", "-c", script, expected_exit_code=1).stderr
    )
    assert not disk_system.fleet.list_snapshots()
    assert [name for _, _, names in os.walk(os.environ["COLDFOLD_STATE_DIR"]) for name in names] == [
        ".agent.json"
    ]


@pytest.mark.parametrize("flags", [[], ["--stage"]], ids=["repository", "spool"])
def test_a_full_disk_is_one_line_and_a_rerun_finishes(run, disk_system, flags):
    disk_system.write_files({"file": make_random_bytes(2 << 20)})
    result = run(
        "backup",
        disk_system.source,
        "--series",
        "files",
        *flags,
        prefix=("prlimit", "--fsize=500000"),
        expected_exit_code=1,
    )
    assert result.stderr.count("\n") == 1
    run("backup", disk_system.source, "--series", "files", *flags)
    assert {item.state for item in disk_system.fleet.list_snapshots()} == {"ready"}


def test_ctrl_c_on_a_terminal_stops_at_once_and_the_next_run_finishes(run, disk_system):
    snapshot = disk_system.write_files({"file": make_random_bytes(1 << 20)}).submit()
    disk_system.fleet.dedup()
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "upload", "--limit-upload", "1KiB"],
        env=make_environment(disk_system.fleet.location, {"TERM": "xterm"}),
        stderr=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(terminal)
        output = b""
        while b"Uploading" not in output:
            output += os.read(screen, 4096)
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        while b"interrupted" not in output:
            output += os.read(screen, 4096)
        assert process.wait(30) == 130
    os.close(screen)
    assert (
        "waits for `coldfold finalize`"
        in run("upload", "--wait", "--timeout", "0", expected_exit_code=3).stdout
    )
    disk_system.fleet.finalize()
    assert disk_system.restore_and_read(snapshot) == disk_system.read_files()

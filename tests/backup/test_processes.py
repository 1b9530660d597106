"""Many short files go through worker processes, with the same results as in one process."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from coldfold_agent import processes
from coldfold_agent.processes import TaskExecutor
from coldfold_agent.submit.submit import submit_snapshot
from coldfold_common.errors import ColdfoldError
from coldfold_storage import layout
from tests.harness import make_random_bytes, read_files, run_coldfold

FILES = {f"{n % 7}/file-{n}": make_random_bytes(n * 13 % 1500, n) for n in range(120)}
FILES |= {
    "twin": FILES["2/file-100"],
    "zeros": bytes(5000),
    "\udcff": make_random_bytes(300) + bytes(4000) + make_random_bytes(9),
}


@pytest.fixture
def worker_packages(fleet, reliable_signatures, monkeypatch):
    """The subpackages whose task functions ran in workers."""
    names, call = set(), TaskExecutor._run_in_worker

    def record_call(self, function, request):
        names.add(function.__module__.split(".")[1])
        return call(self, function, request)

    monkeypatch.setattr(TaskExecutor, "_run_in_worker", record_call)
    monkeypatch.setattr(processes, "MIN_FILES_PER_TASK", 0)
    monkeypatch.setattr(processes, "MIN_FILES_TO_START", 0)
    monkeypatch.setattr(fleet.runtime, "count_cores", lambda: 2)
    return names


def list_child_pids(pid):
    paths = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in paths for child in path.read_text().split()]


def test_workers_restore_content_and_metadata(agent_system, worker_packages):
    before = set(list_child_pids(os.getpid()))
    agent_system.write_files(FILES)
    (agent_system.source / "link").symlink_to("twin")
    (agent_system.source / "1/file-1").chmod(0o640)
    os.setxattr(agent_system.source / "1/file-1", "user.note", b"kept")
    directory, report = agent_system.restore(agent_system.backup())
    assert worker_packages == {"submit", "upload", "restore"}
    assert (read_files(directory), report.omitted, report.files) == (FILES, [], len(FILES) + 1)
    assert os.readlink(directory / "link") == "twin"
    assert os.getxattr(directory / "1/file-1", "user.note") == b"kept"
    for name in FILES:
        restored_stat, source_stat = (directory / name).stat(), (agent_system.source / name).stat()
        assert (restored_stat.st_mode, restored_stat.st_mtime_ns) == (
            source_stat.st_mode,
            source_stat.st_mtime_ns,
        )
    assert set(list_child_pids(os.getpid())) <= before


def test_workers_chunk_like_the_parent(agent_system, worker_packages, monkeypatch):
    agent_system.write_files(FILES).backup()
    monkeypatch.setattr(agent_system.fleet.runtime, "count_cores", lambda: 1)
    worker_packages.clear()
    assert agent_system.fleet.get_snapshot(agent_system.backup(force=True)).new_blocks == 0
    assert not worker_packages


def test_a_file_that_changed_after_submit_is_reported(agent_system, worker_packages):
    agent_system.write_files(FILES).submit()
    agent_system.fleet.dedup()
    agent_system.write_files({"3/file-3": make_random_bytes(39, 999), "4/file-4": None})
    assert agent_system.upload().changed == [
        f"{agent_system.source}/3/file-3",
        f"{agent_system.source}/4/file-4",
    ]
    assert "upload" in worker_packages


def test_a_source_that_only_the_parent_can_reach(agent_system, worker_packages):
    descriptor = os.open(agent_system.write_files(FILES).source, os.O_RDONLY)
    try:
        snapshot = agent_system.submit(Path(f"/dev/fd/{descriptor}"))
        agent_system.fleet.dedup()
        assert agent_system.upload().invalid_slot_count == 0
    finally:
        os.close(descriptor)
    agent_system.fleet.finalize()
    assert agent_system.fleet.get_snapshot(snapshot).state == "ready"
    assert "upload" in worker_packages


def test_a_damaged_block_omits_only_its_file(agent_system, worker_packages):
    snapshot, store = agent_system.write_files(FILES).backup(), agent_system.fleet.store
    key = next(store.list(layout.DATA)).key
    data = bytes(store.get(key))
    store.delete([key])
    store.create(key, data[:-1] + bytes([data[-1] ^ 1]))
    directory, report = agent_system.restore(snapshot)
    (omitted,) = report.omitted
    assert report.damage and "fails authentication" in omitted.reason
    assert read_files(directory) == {
        n: c for n, c in FILES.items() if f"{agent_system.source}/{n}" != omitted.path
    }
    assert "restore" in worker_packages


def test_a_worker_that_dies_is_an_error_and_leaves_no_snapshot(agent_system, worker_packages, monkeypatch):
    monkeypatch.setattr(processes, "_WORKER_SCRIPT", "import os; os.kill(os.getpid(), 9)")
    with pytest.raises(ColdfoldError, match="a worker process ended with status -9"):
        submit_snapshot(agent_system.write_files(FILES).agent, agent_system.make_request())
    assert not agent_system.fleet.list_snapshots()


def test_a_worker_ends_with_a_parent_that_is_killed():
    script = """
import sys
from coldfold_storage.runtime import Runtime
from coldfold_agent.processes import TaskExecutor
from coldfold_agent.sealing import compute_padded_size
workers = TaskExecutor(Runtime())
print(workers.run(compute_padded_size, 1024, in_worker=True), flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        assert parent.stdout.readline() == b"1024\n"
        assert len(list_child_pids(parent.pid)) == 1
        parent.send_signal(signal.SIGKILL)
        # The worker holds this pipe too, so its end is the worker's.
        assert parent.communicate(timeout=30)[1] == b""


@pytest.mark.parametrize("module_name", ["numpy", "coldfold_agent", "struct"])
def test_workers_import_nothing_from_the_working_directory(
    agent_system, worker_packages, tmp_path, monkeypatch, module_name
):
    (directory := tmp_path / "cwd").mkdir()
    (directory / f"{module_name}.py").write_text("open('imported', 'w').close()")
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", ["", ".", str(directory), *sys.path])
    monkeypatch.setenv("PYTHONPATH", ".")
    agent_system.write_files(FILES).submit()
    assert worker_packages == {"submit"}
    assert not (directory / "imported").exists()


def test_the_command_line_without_standard_input(disk_system, tmp_path):
    disk_system.write_files(
        {f"{n // 100}/{n}": b"%d" % n for n in range(processes.MIN_FILES_TO_START + 1500)}
    )
    time.sleep(0.1)
    options = {"repository": disk_system.fleet.location, "prefix": ("sh", "-c", 'exec "$@" <&-', "sh")}
    run_coldfold("backup", disk_system.source, **options)
    run_coldfold("restore", "latest", "--target", tmp_path / "out", **options)
    assert read_files(tmp_path / "out" / disk_system.source.relative_to("/")) == disk_system.read_files()

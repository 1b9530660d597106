"""Files that are written through `mmap`, rewritten without pause, appended to or deleted during a backup."""

import mmap
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from coldfold.workflows.backup import run_backup
from coldfold_agent.submit import scan
from tests.exit_codes import get_exit_code
from tests.harness import Fleet, make_random_bytes

PAGE_BYTES = 4096
REWRITER = """
import itertools, mmap, os, sys
descriptor = os.open(sys.argv[1], os.O_RDWR)
size_bytes = os.fstat(descriptor).st_size
mapping = mmap.mmap(descriptor, 0)
for generation in itertools.count(1):
    data = generation.to_bytes(8)
    for offset in range(0, size_bytes, 4096):
        if sys.argv[2] == "mmap":
            mapping[offset : offset + 8] = data
        else:
            os.pwrite(descriptor, data, offset)
    if generation == 1:
        print(flush=True)
"""
APPENDER = """
import itertools, sys, time
with open(sys.argv[1], "ab", buffering=0) as log:
    for line_number in itertools.count():
        log.write(b"line %d\\n" % line_number)
        if not line_number:
            print(flush=True)
        time.sleep(0.0005)
"""


@pytest.fixture(params=["disk", "tmpfs"])
def system(request, tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if request.param == "tmpfs" else tmp_path) as directory:
        yield Fleet(Path(directory)).add_system("nas")


@contextmanager
def run_writer(program, *arguments):
    with subprocess.Popen([sys.executable, "-c", program, *arguments], stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline()
            time.sleep(0.1)
            yield
        finally:
            writer.kill()


@pytest.mark.parametrize("size_bytes", [PAGE_BYTES, 9 << 20])
def test_a_second_write_to_a_dirty_mapped_page_is_in_the_next_snapshot(system, size_bytes):
    system.write_files({"database": make_random_bytes(size_bytes)})
    with open(system.source / "database", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        for content in (b"first", b"again", b"third"):
            mapping[:5] = content
            time.sleep(0.1)
            assert system.restore_and_read(system.backup())["database"][:5] == content


@pytest.mark.parametrize("method", ["mmap", "pwrite"])
@pytest.mark.parametrize("size_bytes", [4 << 20, 24 << 20])
def test_a_file_whose_writer_never_pauses_is_not_saved_torn(system, method, size_bytes):
    system.write_files({"database": make_random_bytes(size_bytes), "other": b"other"})
    with run_writer(REWRITER, system.source / "database", method):
        result = run_backup(system.agent, system.make_request(stage=True))
    restored = system.restore(result.snapshot.id)[0]
    assert (restored / "other").read_bytes() == b"other"
    if result.totals.omitted:
        assert get_exit_code(result) == 3
        assert "dump" in result.totals.omitted[0].reason
        assert not (restored / "database").exists()
    else:
        # The scheduler paused the writer. The content must be a state that the file really had.
        content = (restored / "database").read_bytes()
        generations = [int.from_bytes(content[n : n + 8]) for n in range(0, size_bytes, PAGE_BYTES)]
        assert generations == sorted(generations, reverse=True)
        assert generations[0] - generations[-1] <= 1


@pytest.mark.parametrize("size_bytes", [1000, 9 << 20])
def test_a_log_whose_writer_never_pauses_is_saved(system, size_bytes):
    system.write_files({"log": make_random_bytes(size_bytes)})
    with run_writer(APPENDER, system.source / "log"):
        snapshot_id = system.backup()
    saved = system.restore_and_read(snapshot_id)["log"]
    assert len(saved) > size_bytes
    assert system.read_files()["log"].startswith(saved)


def delete_after_call(monkeypatch, owner, function_name, trigger_path, deleted_path):
    """Delete `deleted_path` when the function has returned for `trigger_path`."""
    function = getattr(owner, function_name)

    def call_then_delete(path, *arguments, **options):
        result = function(path, *arguments, **options)
        if path == bytes(trigger_path):
            monkeypatch.setattr(owner, function_name, function)
            if deleted_path.is_dir():
                shutil.rmtree(deleted_path)
            else:
                deleted_path.unlink()
        return result

    monkeypatch.setattr(owner, function_name, call_then_delete)


@pytest.mark.parametrize("recent_ns", [0, 60 * 10**9])
@pytest.mark.parametrize(
    ("owner", "function_name", "trigger", "deleted"),
    [
        (scan, "_list_directory", "", "cache"),
        (scan, "_list_directory", "cache", "cache"),
        (scan, "_list_directory", "cache", "cache/file"),
        (scan, "_read_xattrs", "cache", "cache"),
        (os, "lstat", "cache", "cache"),
        (os, "lstat", "cache/file", "cache"),
        (os, "lstat", "cache/file", "cache/file"),
        (os, "lstat", "cache/link", "cache/link"),
    ],
)
def test_a_vanished_path_is_a_deletion(
    agent_system, monkeypatch, owner, function_name, trigger, deleted, recent_ns
):
    monkeypatch.setattr(scan, "_RECENT_NS", recent_ns)
    agent_system.write_files({"cache/file": b"temporary", "document": b"permanent"})
    (agent_system.source / "cache/link").symlink_to("absent")
    delete_after_call(
        monkeypatch, owner, function_name, agent_system.source / trigger, agent_system.source / deleted
    )
    result = run_backup(agent_system.agent, agent_system.make_request())
    assert not os.path.lexists(agent_system.source / deleted)
    assert (get_exit_code(result), result.totals.omitted) == (0, [])
    assert agent_system.restore_and_read(result.snapshot.id) == agent_system.read_files()


@pytest.mark.parametrize("source_name", ["cache", "cache/file"])
def test_a_vanished_source_is_an_omission(agent_system, monkeypatch, source_name):
    agent_system.write_files({"cache/file": b"content"})
    delete_after_call(
        monkeypatch, scan, "_read_xattrs", agent_system.source / "cache", agent_system.source / source_name
    )
    result = run_backup(agent_system.agent, agent_system.make_request(agent_system.source / source_name))
    assert get_exit_code(result) == 3
    assert [omitted.path for omitted in result.totals.omitted] == [str(agent_system.source / source_name)]


def test_enoent_for_a_listed_name_or_an_unmounted_device_is_no_deletion(agent_system, monkeypatch):
    monkeypatch.setattr(scan, "_RECENT_NS", 0)
    source, device = (
        bytes(agent_system.write_files({"listed": b"content"}).source),
        agent_system.source.stat().st_dev,
    )
    assert scan.is_deleted(source + b"/absent", FileNotFoundError(), source, device)
    assert not scan.is_deleted(source + b"/absent", FileNotFoundError(), source, device + 1)
    assert not scan.is_deleted(source + b"/listed", FileNotFoundError(), source, device)

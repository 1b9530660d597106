import os
import time
from pathlib import Path

import pytest

from coldfold.workflows.backup import run_backup
from coldfold_agent import state_directory
from coldfold_agent.submit import cache, consistent_reads, reading
from coldfold_agent.submit.submit import preview_submit, submit_snapshot
from tests.exit_codes import get_exit_code
from tests.harness import make_random_bytes

FILES = {
    name: make_random_bytes(2000, seed)
    for seed, name in enumerate(["a/b", "a-b", "a.b/c", "a0", "file", "z"])
}


def count_files_read(agent_system, **options):
    return submit_snapshot(agent_system.agent, agent_system.make_request(**options)).totals.files_read


def rewrite_keeping_times(path, content):
    stat_result = path.stat()
    while path.stat().st_ctime_ns == stat_result.st_ctime_ns:
        path.write_bytes(content)
    os.utime(path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))


def test_only_what_changed_is_read(agent_system, reliable_signatures):
    assert count_files_read(agent_system.write_files(FILES)) == 6
    assert count_files_read(agent_system) == 0
    assert count_files_read(agent_system.write_files({"a/a": b"new", "a/b": None, "a0": b"changed"})) == 2
    assert count_files_read(agent_system, force=True) == 6
    assert agent_system.restore_and_read(agent_system.backup()) == agent_system.read_files()
    assert len(state_directory.list_snapshot_directories(agent_system.agent)) == 1


def test_a_dry_run_reports_files_to_read_and_writes_nothing(fleet, agent_system, reliable_signatures):
    agent_system.write_files(FILES).backup()
    objects, reported_paths = dict(fleet.store.objects), {}
    totals = preview_submit(
        agent_system.write_files({"new": b"new"}).agent,
        agent_system.make_request(),
        reported_paths.__setitem__,
    )
    assert (totals.file_count, totals.files_read, totals.bytes_read) == (7, 1, 3)
    assert [path for path, is_read in reported_paths.items() if is_read] == [str(agent_system.source / "new")]
    assert fleet.store.objects == objects


@pytest.mark.parametrize("change", ["in place", "swapped", "attribute"])
def test_a_change_with_the_same_size_and_mtime_is_detected(agent_system, reliable_signatures, change):
    file, other = agent_system.write_files(FILES).source / "file", agent_system.source / "z"
    os.utime(other, ns=(0, file.stat().st_mtime_ns))
    agent_system.backup()
    if change == "in place":
        rewrite_keeping_times(file, make_random_bytes(2000, 9))
    elif change == "swapped":
        other.rename(file)
    else:
        time.sleep(0.02)
        os.setxattr(file, "user.note", b"new")
    assert count_files_read(agent_system) == 1
    assert agent_system.restore_and_read(agent_system.backup()) == agent_system.read_files()


def test_a_file_written_in_the_clock_tick_of_the_scan_is_read_again(agent_system, monkeypatch):
    monkeypatch.setattr(reading, "_TICK_NS", 60 * 10**9)
    assert count_files_read(agent_system.write_files(FILES)) == count_files_read(agent_system) == 6


@pytest.mark.parametrize("damage", [lambda d: d[:-1], lambda d: b"", lambda d: d[:300] + b"x" * 9 + d[309:]])
def test_a_corrupt_cache_is_ignored(agent_system, reliable_signatures, damage):
    agent_system.write_files(FILES).submit()
    (path,) = agent_system.state_dir.rglob("cache")
    path.write_bytes(damage(path.read_bytes()))
    assert count_files_read(agent_system) == 6


def test_upload_deletes_a_stale_cache(agent_system, reliable_signatures, monkeypatch):
    for module in (cache, consistent_reads, reading):
        monkeypatch.setattr(module, "get_file_signature", lambda stat_result: (stat_result.st_size, 0, 0, 0))
    agent_system.write_files(FILES).submit()
    rewrite_keeping_times(agent_system.source / "file", make_random_bytes(2000, 9))
    result = run_backup(agent_system.agent, agent_system.make_request())
    assert (get_exit_code(result), result.attempt_count) == (0, 2)
    assert agent_system.restore_and_read(result.snapshot.id) == agent_system.read_files()


def test_a_full_state_directory_discards_only_the_cache(agent_system, monkeypatch):
    real_open = Path.open
    monkeypatch.setattr(
        Path,
        "open",
        lambda p, *arguments, **keywords: real_open(
            Path("/dev/full") if p.name == "cache.new" else p, *arguments, **keywords
        ),
    )
    assert agent_system.restore_and_read(agent_system.write_files(FILES).backup()) == FILES
    assert "No space left" in agent_system.warnings[0]


def test_clean_up_removes_the_state_of_a_killed_submit_but_not_of_a_running_one(agent_system):
    with state_directory.create_snapshot_directory(agent_system.agent, 0, "sources", "0" * 16) as directory:
        agent_system.backup()
        assert directory.path.exists()
    agent_system.upload()
    assert not directory.path.exists()

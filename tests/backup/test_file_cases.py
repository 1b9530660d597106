"""What real file systems hold, from the source to the restored copy."""

import itertools
import os
import socket
import stat
import struct
import subprocess
import sys

import pytest

from coldfold.workflows.backup import run_backup
from coldfold_agent.listing.entries import format_path, make_path_sort_key
from coldfold_agent.listing.reader import Listing
from coldfold_agent.submit import reading, scan
from coldfold_common.errors import ColdfoldError, UsageError
from tests.exit_codes import get_exit_code
from tests.harness import Fleet, make_random_bytes, read_files

ACL = struct.pack("<I", 2) + b"".join(
    struct.pack("<HHi", *entry) for entry in [(1, 6, -1), (2, 4, 1234), (4, 4, -1), (16, 4, -1), (32, 0, -1)]
)


def read_entries(system, snapshot):
    """By path from the source, for those inside it."""
    actual = list(Listing(system.agent.keys, system.fleet.get_snapshot(snapshot).manifest).iter_entries())
    paths = [entry.path for entry in actual if not entry.offset]
    assert paths == sorted(set(paths), key=make_path_sort_key)
    inside = f"{system.source}/"
    return {
        format_path(e.path).removeprefix(inside): e for e in actual if format_path(e.path).startswith(inside)
    }


def test_names_and_targets_are_kept_byte_for_byte(agent_system):
    names = [
        "\udcff\udcfe",
        "new\nline",
        "\x1b[31m",
        "caf\u00e9",
        "cafe\u0301",
        "A",
        "a",
        " ",
        "x" * 255,
        "\x01/\\",
    ]
    agent_system.write_files({name: os.fsencode(name) for name in names})
    os.symlink(b"\xff\n", agent_system.source / "link")
    directory, _ = agent_system.restore(agent_system.backup())
    assert read_files(directory) == agent_system.read_files()
    assert os.readlink(bytes(directory / "link")) == b"\xff\n"


def test_metadata_is_kept(agent_system, reliable_signatures):
    source = agent_system.write_files({"file": b"content", "empty": b""}).source
    (source / "folder").mkdir(0o1750)
    os.mkfifo(source / "fifo")
    os.link(source / "file", source / "twin")
    os.setxattr(source / "empty", "system.posix_acl_access", ACL)
    os.setxattr(source / "folder", b"user.\xff", b"\0\1")
    os.chmod(source / "file", 0o6755)
    for name, time_ns in (("file", -(10**18) + 1), ("empty", 15 * 10**18), ("folder", 123_456_789)):
        os.utime(source / name, ns=(0, time_ns))

    def describe_path(directory):
        return {
            path.name: (
                s.st_mode,
                s.st_uid,
                s.st_mtime_ns,
                s.st_nlink,
                [os.getxattr(path, x) for x in os.listxattr(path)],
            )
            for path in directory.iterdir()
            for s in [path.lstat()]
        }

    for _ in ("read", "cached"):
        assert describe_path(agent_system.restore(agent_system.backup())[0]) == describe_path(source)


def test_devices_are_saved_as_nodes_and_one_file_system_skips_mounts(agent_system):
    def saved(**options):
        snapshot = agent_system.backup("/dev", excludes=["*", "!null", "!pts", "!ptmx"], **options)
        return {
            e.path: e
            for e in Listing(
                agent_system.agent.keys, agent_system.fleet.get_snapshot(snapshot).manifest
            ).iter_entries()
        }

    assert saved()[b"dev/null"].device == os.stat("/dev/null").st_rdev
    assert saved().keys() - saved(one_file_system=True).keys() == {b"dev/pts/ptmx"}


def test_a_socket_is_skipped_with_a_warning(agent_system, monkeypatch):
    monkeypatch.chdir(agent_system.source)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
    assert read_entries(agent_system, agent_system.backup()) == {}
    assert "socket" in agent_system.warnings[0]


def test_paths_may_exceed_path_max(agent_system):
    directory = os.open(agent_system.source, os.O_RDONLY)
    for _ in range(60):
        os.mkdir("d" * 200, dir_fd=directory)
        outer, directory = directory, os.open("d" * 200, os.O_RDONLY, dir_fd=directory)
        os.close(outer)
    with open(os.open("file", os.O_WRONLY | os.O_CREAT, dir_fd=directory), "wb") as file:
        file.write(b"deep")
    os.symlink("file", "link", dir_fd=directory)
    os.close(directory)
    result = run_backup(agent_system.agent, agent_system.make_request())
    *_, file, link = read_entries(agent_system, result.snapshot.id).values()
    assert (get_exit_code(result), result.uploaded.blocks, file.size_bytes, link.target) == (0, 1, 4, b"file")


def test_a_huge_sparse_file_stores_only_its_data(tmp_path):
    nas_system = Fleet(tmp_path).add_system("nas")
    with open(nas_system.source / "image", "wb") as image:
        image.seek(1 << 39)
        image.write(make_random_bytes(100_000))
        image.truncate(1 << 40)
    result = run_backup(nas_system.agent, nas_system.make_request())
    assert result.uploaded.stored_bytes < 110_000
    restored = nas_system.restore(result.snapshot.id)[0] / "image"
    assert restored.stat().st_size == 1 << 40
    assert restored.stat().st_blocks * 512 < 1 << 20
    with open(restored, "rb") as image:
        assert os.pread(image.fileno(), 100_002, (1 << 39) - 1) == b"\0" + make_random_bytes(100_000) + b"\0"


def test_a_long_run_of_one_block_is_stored_once(tmp_path):
    nas_system = Fleet(tmp_path).add_system("nas").write_files({"run": b"\xff" * (20 << 20)})
    result = run_backup(nas_system.agent, nas_system.make_request())
    assert result.uploaded.blocks == 1
    assert nas_system.restore_and_read(result.snapshot.id) == nas_system.read_files()


@pytest.fixture(params=["short", "long"])
def concurrent_changes(request, monkeypatch, reliable_signatures):
    """Calls the next of the changes in the middle of each pass over the file."""
    changes = []
    if request.param == "long":
        monkeypatch.setattr(reading, "SMALL_FILE_BYTES", 100)

    def intercept_read(read):
        def read_in_halves(descriptor, size_bytes, offset=0):
            if not changes or os.fstat(descriptor).st_ino != changes[0][0].stat().st_ino or offset:
                return (
                    os_pread(descriptor, size_bytes, offset)
                    if read is os_pread
                    else read(descriptor, size_bytes)
                )
            first = os_pread(descriptor, 1000, 0)
            path, content = changes.pop(0)
            before = path.stat().st_ctime_ns
            while path.stat().st_ctime_ns == before:
                path.write_bytes(content)
            return first + os_pread(descriptor, size_bytes - 1000, 1000)

        return read_in_halves

    os_pread = os.pread
    monkeypatch.setattr(os, "read", intercept_read(os.read))
    monkeypatch.setattr(os, "pread", intercept_read(os.pread))
    return changes


@pytest.mark.parametrize("size", [1500, 4000, 9000])
@pytest.mark.parametrize("change_count", [1, 2])
def test_a_file_that_changes_while_read_is_read_again(agent_system, concurrent_changes, size, change_count):
    agent_system.write_files({"file": make_random_bytes(4000)})
    concurrent_changes += [
        (agent_system.source / "file", make_random_bytes(size + seed, seed + 1))
        for seed in range(change_count)
    ]
    assert agent_system.restore_and_read(agent_system.backup(stage=True)) == agent_system.read_files()
    assert not concurrent_changes


def test_a_file_that_keeps_changing_is_omitted(agent_system, concurrent_changes):
    agent_system.write_files({"file": make_random_bytes(4000), "other": b"other"})
    concurrent_changes += [
        (agent_system.source / "file", make_random_bytes(4000 + seed, seed)) for seed in range(1, 20)
    ]
    result = run_backup(agent_system.agent, agent_system.make_request())
    assert (get_exit_code(result), result.snapshot.state) == (3, "ready")
    assert [item.reason for item in result.totals.omitted] == [
        "it kept changing while it was read; back up a dump of it, or a file-system snapshot"
    ]
    assert list(read_entries(agent_system, result.snapshot.id)) == ["other"]


def test_a_growing_log_is_saved_as_a_prefix(agent_system, concurrent_changes):
    log = make_random_bytes(9000)
    agent_system.write_files({"log": log[:4000]})
    concurrent_changes += [(agent_system.source / "log", log[:size]) for size in range(4100, 9000, 100)]
    saved = agent_system.restore_and_read(agent_system.backup())["log"]
    assert len(saved) >= 4000
    assert log.startswith(saved)


@pytest.mark.parametrize("replace", [os.mkfifo, os.mkdir])
def test_a_file_whose_type_changes_between_scan_and_read_is_omitted(agent_system, monkeypatch, replace):
    path, walk = agent_system.write_files({"file": b"content"}).source / "file", scan.Scanner.__iter__

    def walk_then_remove(self):
        items = list(walk(self))
        path.unlink()
        replace(path)
        return iter(items)

    monkeypatch.setattr(scan.Scanner, "__iter__", walk_then_remove)
    result = run_backup(agent_system.agent, agent_system.make_request())
    assert (get_exit_code(result), [item.path for item in result.totals.omitted]) == (3, [str(path)])
    listing = Listing(agent_system.agent.keys, agent_system.fleet.get_snapshot(result.snapshot.id).manifest)
    assert [format_path(omission.path) for omission in listing.iter_omissions()] == [str(path)]


def test_a_file_that_a_file_server_has_leased_is_waited_for(agent_system):
    path = agent_system.write_files({"file": b"content"}).source / "file"
    lease_script = """if True:
        import fcntl, os, signal, sys, time
        signal.signal(signal.SIGIO, lambda *_: time.sleep(0.2) or os._exit(0))
        fcntl.fcntl(os.open(sys.argv[1], os.O_RDWR), fcntl.F_SETLEASE, fcntl.F_WRLCK)
        print(flush=True)
        time.sleep(60)
    """
    with subprocess.Popen([sys.executable, "-c", lease_script, path], stdout=subprocess.PIPE) as server:
        assert server.stdout.readline()
        assert agent_system.restore_and_read(agent_system.backup()) == {"file": b"content"}


def test_a_file_with_a_wrong_st_size_is_read_to_its_end(agent_system):
    agent_system.restore(agent_system.backup("/proc/version"))
    (restored,) = agent_system.source.parent.glob("restored-*/proc/version")
    with open("/proc/version", "rb") as version:
        assert restored.read_bytes() == version.read()


def test_a_named_block_device_is_saved_as_an_image(agent_system, monkeypatch):
    disk = agent_system.write_files({"disk": make_random_bytes(9000)}).source / "disk"
    (agent_system.source / "volume").symlink_to("disk")
    inode = disk.stat().st_ino

    def wrap_as_device(call):
        def get_stat_result(*arguments, **options):
            real = call(*arguments, **options)
            fields = (stat.S_IFBLK | 0o660, *real[1:6], 0, *real[7:])
            extra_fields = {
                name: getattr(real, name) for name in ("st_mtime_ns", "st_ctime_ns", "st_blocks", "st_rdev")
            }
            return os.stat_result(fields, extra_fields) if real.st_ino == inode else real

        return get_stat_result

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", wrap_as_device(os.stat))
        patch.setattr(os, "fstat", wrap_as_device(os.fstat))
        agent_system.backup(agent_system.source / "volume")
        disk.write_bytes(make_random_bytes(9000, 1))
        snapshot = agent_system.backup(agent_system.source / "volume")
        writes = itertools.count()
        patch.setattr(reading, "_read_write_counters", lambda _: next(writes))
        assert (
            run_backup(
                agent_system.agent, agent_system.make_request(agent_system.source / "volume")
            ).totals.omission_count
            == 1
        )
    assert agent_system.restore_and_read(snapshot) == {"volume": make_random_bytes(9000, 1)}


def test_overlapping_sources_are_saved_once(agent_system, monkeypatch):
    agent_system.write_files({"a/b/file": b"1", "a/other": b"2", "outside": b"3"})
    monkeypatch.chdir(agent_system.source)
    snapshot = agent_system.backup("a/b", "a/", f"/{agent_system.source}/a", "./a/b/../b/file")
    assert list(read_entries(agent_system, snapshot)) == ["a", "a/b", "a/b/file", "a/other"]


def test_a_named_link_is_followed_unless_its_target_is_saved_too(agent_system):
    source = agent_system.write_files({"real/file": b"1", "far/file": b"2"}).source
    (source / "link").symlink_to("real")
    (source / "real/out").symlink_to("../far")
    assert agent_system.restore_and_read(agent_system.backup(source / "link")) == {"link/file": b"1"}
    assert (
        read_entries(agent_system, agent_system.backup(source / "link", source / "real"))["link"].target
        == b"real"
    )
    hidden = agent_system.backup(source / "real/out", source / "link", source, excludes=["far", "real"])
    assert agent_system.restore_and_read(hidden) == agent_system.read_files()
    both = read_entries(agent_system, agent_system.backup(source / "real", source / "real/out/file"))
    assert list(both) == ["far", "far/file", "real", "real/file", "real/out"]


def test_the_repository_and_the_state_directory_are_skipped(disk_system, tmp_path):
    snapshot = disk_system.write_files({"file": b"content"}).backup(tmp_path)
    listing = Listing(disk_system.agent.keys, disk_system.fleet.get_snapshot(snapshot).manifest)
    assert [format_path(e.path) for e in listing.iter_entries() if e.is_file] == [
        str(disk_system.source / "file")
    ]
    with pytest.raises(UsageError, match="is the repository"):
        disk_system.submit(tmp_path / "repository")


def test_a_missing_or_special_source_creates_no_snapshot(fleet, agent_system):
    with pytest.raises(ColdfoldError, match="absent: No such file") as raised:
        agent_system.submit(agent_system.source, agent_system.source / "absent")
    assert get_exit_code(raised.value) == 1
    os.mkfifo(agent_system.source / "pipe")
    with pytest.raises(UsageError, match="--stdin"):
        agent_system.submit(agent_system.source / "pipe")
    assert not fleet.list_snapshots()

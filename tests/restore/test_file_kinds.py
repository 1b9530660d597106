"""File types, names and metadata, restored as root and as an ordinary user."""

import os
import stat
import struct

import pytest

from tests.exit_codes import get_exit_code
from tests.harness import Fleet, make_random_bytes, read_files
from tests.restore.support import describe_tree, forge_listing, get_omitted, make_field_editor

ODD_NAMES = [
    b"\xff\xfe",
    b"new\nline",
    b"\x1b[31m",
    b" ",
    b"-rf",
    b"*",
    b"n" * 255,
    "é".encode(),
    b"e\xcc\x81",
]
MIB = 1 << 20


def encode_acl(user_permissions):
    """Owner rwx, user 1234 as given, group r-x, mask rwx, others nothing."""
    rules = [(1, 7, -1), (2, user_permissions, 1234), (4, 5, -1), (16, 7, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *rule) for rule in rules)


def test_names_and_link_targets_are_restored_byte_for_byte(agent_system, user_target):
    for index, name in enumerate(ODD_NAMES):
        agent_system.write_files({os.fsdecode(b"%s/%s" % (name, name)): name})
        os.symlink(b"/nowhere/" + name, agent_system.source / f"link{index}")
    report = user_target.restore(agent_system, agent_system.backup())
    assert (get_exit_code(report), report.files) == (0, 2 * len(ODD_NAMES))
    assert describe_tree(user_target.get_path(agent_system)) == describe_tree(agent_system.source)


def test_modes_times_attributes_and_special_files(agent_system, user_target, small_limits):
    agent_system.write_files(
        {"closed/read-only": make_random_bytes(9000), "empty": b"", "shared/acl": b"a", "shared/plain": b"b"}
    )
    source = agent_system.source
    (source / "hollow").mkdir()
    os.mkfifo(source / "fifo", 0o640)
    os.symlink("empty", source / "link")
    os.link(source / "closed/read-only", source / "shared/hard")
    os.link(source / "link", source / "link-too", follow_symlinks=False)
    os.setxattr(source / "closed/read-only", "user.note", b"\0\xff")
    os.setxattr(source / "shared/acl", "system.posix_acl_access", encode_acl(4))
    os.setxattr(source / "shared", "system.posix_acl_default", encode_acl(7))
    if user_target.uid != os.geteuid():
        # Group permissions are restored only together with the group.
        for name in ("fifo", "hollow", "shared/acl"):
            os.chown(source / name, -1, user_target.uid)
    for name, mode in (("closed/read-only", 0o400), ("closed", 0o500), ("hollow", 0o1777)):
        (source / name).chmod(mode)
    for name, time_ns in (("empty", -(10**18) + 1), ("link", 123_456_789), ("closed", 8 * 10**18)):
        os.utime(source / name, ns=(0, time_ns), follow_symlinks=False)
    snapshot = agent_system.backup()
    assert get_exit_code(user_target.restore(agent_system, snapshot)) == 0
    assert describe_tree(user_target.get_path(agent_system)) == describe_tree(source)
    for overwrite in (False, True):
        second_report = user_target.restore(agent_system, snapshot, overwrite=overwrite)
        assert (get_exit_code(second_report), second_report.files, second_report.unchanged_files) == (0, 0, 8)
        assert describe_tree(user_target.get_path(agent_system)) == describe_tree(source)
    (source / "closed").chmod(0o700)


def test_owners_and_devices_are_restored_only_by_root(agent_system, user_target):
    agent_system.write_files({"program": b"#!/bin/sh", "null": b""})
    changes = {
        "program": {"uid": 1234, "gid": 4321, "mode": 0o106755},
        "null": {"mode": stat.S_IFCHR | 0o666, "device": os.makedev(1, 3)},
    }
    report = user_target.restore(
        agent_system, forge_listing(agent_system, agent_system.backup(), make_field_editor(changes))
    )
    program = (user_target.get_path(agent_system) / "program").stat()
    if user_target.is_root:
        assert (program.st_uid, program.st_gid, program.st_mode) == (1234, 4321, 0o106755)
        assert (user_target.get_path(agent_system) / "null").stat().st_rdev == os.makedev(1, 3)
        assert (get_exit_code(report), report.notes) == (0, [])
    else:
        assert (program.st_uid, program.st_mode) == (user_target.uid, 0o100755)
        assert (get_exit_code(report), get_omitted(report)) == (3, {"null": "Operation not permitted"})
        assert [note.split()[0] for note in report.notes] == ["owner", "setuid"]


def test_paths_with_mode_zero_are_restored(agent_system, user_target, small_limits):
    agent_system.write_files(
        {
            "locked/a": make_random_bytes(9000),
            **{f"m{n}": make_random_bytes(4000, n + 1) for n in range(15)},
            "z": make_random_bytes(9000),
        }
    )
    changes = {"locked": {"mode": stat.S_IFDIR}, "a": {"mode": stat.S_IFREG}}
    assert (
        get_exit_code(
            user_target.restore(
                agent_system, forge_listing(agent_system, agent_system.backup(), make_field_editor(changes))
            )
        )
        == 0
    )
    for name in ("locked", "locked/a"):
        assert stat.S_IMODE((user_target.get_path(agent_system) / name).stat().st_mode) == 0
        (user_target.get_path(agent_system) / name).chmod(0o700)
    assert read_files(user_target.get_path(agent_system)) == agent_system.read_files()


def test_a_default_acl_of_the_target_is_not_inherited(agent_system, user_target):
    agent_system.write_files({"folder/private": b"secret"})
    os.setxattr(user_target.directory, "system.posix_acl_default", encode_acl(7))
    user_target.restore(agent_system, agent_system.backup())
    assert describe_tree(user_target.get_path(agent_system)) == describe_tree(agent_system.source)


def test_values_that_the_target_rejects_are_reported(agent_system, user_target):
    agent_system.write_files({"late": b"1", "later": b"2", "n": b"3", "z": b"4"})
    changes = {
        "late": {"mtime_seconds": 1 << 70 - 8},
        "later": {"xattrs": ((b"unknown.space", b"1"),)},
        "n": {"path": os.fsencode(agent_system.source / ("n" * 300))[1:]},
    }
    report = user_target.restore(
        agent_system, forge_listing(agent_system, agent_system.backup(), make_field_editor(changes))
    )
    assert get_omitted(report) == {"n" * 300: "File name too long"}
    assert any(note.startswith("extended attribute not restored") for note in report.notes)
    kept_time = (user_target.get_path(agent_system) / "late").stat().st_mtime_ns == 10**9 << 62
    assert kept_time or any(note.startswith("time not restored") for note in report.notes)
    assert read_files(user_target.get_path(agent_system)) == {"late": b"1", "later": b"2", "z": b"4"}


def test_paths_longer_than_path_max_are_restored(agent_system, user_target):
    def descend(start, make):
        directory = os.open(start, os.O_RDONLY)
        for _ in range(300):
            if make:
                os.mkdir("d" * 30, dir_fd=directory)
            parent, directory = directory, os.open("d" * 30, os.O_RDONLY, dir_fd=directory)
            os.close(parent)
        return open(os.open("file", os.O_RDWR | os.O_CREAT, dir_fd=directory), "r+b")

    with descend(agent_system.source, make=True) as file:
        file.write(b"deep")
    assert get_exit_code(user_target.restore(agent_system, agent_system.backup())) == 0
    with descend(user_target.get_path(agent_system), make=False) as file:
        assert file.read() == b"deep"


def test_holes_stay_sparse_and_written_zeros_stay_allocated(tmp_path, user_target):
    nas = (
        Fleet(tmp_path)
        .add_system("nas")
        .write_files({"dense": make_random_bytes(5000) + bytes(MIB) + make_random_bytes(5000) + bytes(MIB)})
    )
    offsets = [0, 16_384, 1 << 30, 1 << 39]
    with (nas.source / "sparse").open("wb") as file:
        for offset in offsets:
            os.pwrite(file.fileno(), make_random_bytes(4096, offset), offset)
        file.truncate(1 << 40)
    assert get_exit_code(user_target.restore(nas, nas.backup())) == 0
    sparse, dense = user_target.get_path(nas) / "sparse", user_target.get_path(nas) / "dense"
    assert sparse.stat().st_size == 1 << 40
    assert sparse.stat().st_blocks <= (nas.source / "sparse").stat().st_blocks + 8
    with sparse.open("rb") as file:
        for offset in offsets:
            assert os.pread(file.fileno(), 8192, offset) == make_random_bytes(4096, offset) + bytes(4096)
    assert dense.read_bytes() == (nas.source / "dense").read_bytes()
    assert dense.stat().st_blocks * 512 >= dense.stat().st_size


@pytest.mark.parametrize("is_first_kept", [False, True])
def test_hard_links_are_restored_without_their_first_path(agent_system, user_target, is_first_kept):
    agent_system.write_files({"a": make_random_bytes(2000)})
    for name in "bc":
        os.link(agent_system.source / "a", agent_system.source / name)
    if is_first_kept:
        user_target.write(agent_system, {"a": make_random_bytes(2000, 1)})
    report = user_target.restore(
        agent_system, agent_system.backup(), exclude=[] if is_first_kept else [str(agent_system.source / "a")]
    )
    restored = user_target.get_path(agent_system)
    assert list(get_omitted(report)) == ["a"] * is_first_kept
    assert (restored / "b").read_bytes() == make_random_bytes(2000)
    assert (restored / "b").samefile(restored / "c") and (restored / "b").stat().st_nlink == 2


def test_hard_links_become_copies_if_link_fails(agent_system, user_target, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    os.link(agent_system.write_files({"a": make_random_bytes(2000)}).source / "a", agent_system.source / "b")
    snapshot = agent_system.backup()
    monkeypatch.setattr(os, "link", refuse)
    report = user_target.restore(agent_system, snapshot)
    assert (get_exit_code(report), report.files, read_files(user_target.get_path(agent_system))) == (
        0,
        2,
        agent_system.read_files(),
    )
    assert any(note.startswith("hard link restored as a copy") for note in report.notes)

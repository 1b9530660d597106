"""Existing files at the target, resumed restores, and listings with unsafe paths."""

import errno
import fcntl
import os
import stat
import unicodedata

import pytest
from msgspec.structs import replace

from coldfold_agent.listing.entries import Entry
from coldfold_agent.restore import target as target_module
from coldfold_agent.restore.target import PARTIAL_NAME, make_partial_name
from coldfold_common.errors import BusyError, ColdfoldError
from tests.exit_codes import get_exit_code
from tests.harness import make_random_bytes, read_files
from tests.restore.support import (
    describe_tree,
    forge_listing,
    get_omitted,
    make_field_editor,
    record_container_reads,
    sum_read_bytes,
)


def test_existing_files_are_kept_without_overwrite(agent_system, user_target):
    agent_system.write_files(
        {
            "same": make_random_bytes(3000),
            "differs": make_random_bytes(3000, 1),
            "longer": b"abc",
            "new": b"new",
        }
    )
    present = {
        "same": make_random_bytes(3000),
        "differs": make_random_bytes(2999, 1) + b"!",
        "longer": b"abc\0",
        "extra": b"mine",
    }
    user_target.write(agent_system, present)
    snapshot = agent_system.backup()
    report = user_target.restore(agent_system, snapshot)
    assert (get_exit_code(report), list(get_omitted(report))) == (3, ["differs", "longer"])
    assert (report.files, report.unchanged_files) == (1, 1)
    assert read_files(user_target.get_path(agent_system)) == present | {"new": b"new"}
    assert get_exit_code(user_target.restore(agent_system, snapshot, overwrite=True)) == 0
    restored = describe_tree(user_target.get_path(agent_system))
    assert restored.pop(b"extra") and restored == describe_tree(agent_system.source)


def test_an_existing_directory_keeps_its_mode_without_overwrite(agent_system, user_target):
    snapshot = agent_system.write_files({"folder/file": b"1"}).backup()
    user_target.write(agent_system, {"folder/mine": b"2"})
    directory = user_target.get_path(agent_system) / "folder"
    directory.chmod(0o700)
    user_target.restore(agent_system, snapshot)
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    user_target.restore(agent_system, snapshot, overwrite=True)
    assert directory.stat().st_mode == (agent_system.source / "folder").stat().st_mode


@pytest.mark.parametrize("overwrite", [False, True])
def test_nothing_is_written_through_a_link_or_over_another_file_type(agent_system, user_target, overwrite):
    agent_system.write_files(
        {"a/b/link/file": b"1", "file": b"2", "hard": b"3", "folder/file": b"4", "plain": b"5", "z": b"6"}
    )
    outside, inside = user_target.directory / "outside", user_target.get_path(agent_system)
    user_target.write(agent_system, {"a/b/other": b"", "folder": b"a file", "plain/file": b"in a folder"})

    def prepare():
        outside.mkdir()
        (outside / "victim").write_bytes(b"untouched")
        (inside / "a/b/link").symlink_to(outside)
        (inside / "file").symlink_to(outside / "victim")
        (inside / os.fsdecode(make_partial_name(b"z"))).symlink_to(outside / "victim")
        os.link(outside / "victim", inside / "hard")
        os.link(outside / "victim", inside / os.fsdecode(make_partial_name(b"hard")))

    user_target.run(prepare)
    before = (outside / "victim").stat()
    report = user_target.restore(agent_system, agent_system.backup(), overwrite=overwrite)
    assert set(get_omitted(report)) == {"link", "file", "folder", "plain"} | (
        set() if overwrite else {"hard"}
    )
    assert "a directory, but the target has a symbolic link" in get_omitted(report)["link"]
    assert read_files(outside) == {"victim": b"untouched"}
    assert (outside / "victim").stat().st_mtime_ns == before.st_mtime_ns
    assert (inside / "z").read_bytes() == b"6"


@pytest.mark.parametrize(
    "path", ["../escaped", "a/../../escaped", "{outside}/escaped", "..", ".", "", "a\0b"]
)
def test_a_listing_cannot_lead_out_of_the_target(agent_system, user_target, path):
    forged = os.fsencode(path.format(outside=user_target.directory))
    snapshot = forge_listing(
        agent_system,
        agent_system.write_files({"bad": b"1", "good": b"2"}).backup(),
        make_field_editor({"bad": {"path": forged}}),
    )
    report = user_target.restore(agent_system, snapshot, overwrite=True)
    assert (get_exit_code(report), len(report.omitted)) == (6, 1)
    assert list(read_files(user_target.directory).values()) == [b"2"]


def test_a_listing_cannot_write_through_its_own_links(agent_system, user_target):
    outside = user_target.directory / "outside"
    user_target.run(lambda: (outside.mkdir(), (outside / "secret").write_bytes(b"x")))

    def edit(entries):
        file = entries[-1]
        link = Entry(b"a", stat.S_IFLNK | 0o777, 0, 0, 0, 0, target=os.fsencode(outside))
        return [
            link,
            replace(file, path=b"a/through"),
            replace(link, path=b"b"),
            replace(file, path=b"b"),
            replace(file, path=b"c", hard_link=b"../outside/secret"),
            replace(file, path=b"d", hard_link=b"a/secret"),
        ]

    report = user_target.restore(
        agent_system, forge_listing(agent_system, agent_system.write_files({"file": b"1"}).backup(), edit)
    )
    assert set(get_omitted(report)) == {"a", "b"}
    assert read_files(outside) == {"secret": b"x"} and (outside / "secret").stat().st_nlink == 1
    assert read_files(user_target.root) == {"a/through": b"1", "c": b"1", "d": b"1"}


def ignore_case_and_form(monkeypatch):
    """Makes the target like an SMB share or an APFS volume, which cannot be mounted here."""

    def fold_arguments(call):
        def folded_call(*arguments, **options):
            if "dir_fd" in options or "src_dir_fd" in options:
                arguments = [
                    unicodedata.normalize("NFC", argument.decode()).lower()
                    if isinstance(argument, bytes)
                    else argument
                    for argument in arguments
                ]
            return call(*arguments, **options)

        return folded_call

    for name in ("open", "stat", "mkdir", "rename", "unlink"):
        monkeypatch.setattr(os, name, fold_arguments(getattr(os, name)))
    monkeypatch.setattr(target_module, "rename_noreplace", lambda *_: False)


def test_names_that_collide_are_reported_and_never_merged(agent_system, user_target, monkeypatch):
    names = ["DIR/one", "dir/two", "FILE", "file", "e\u0301", "\xe9", "MIX", "mix/three"]
    snapshot = agent_system.write_files({name: name.encode() for name in names}).backup()
    with monkeypatch.context() as patch:
        ignore_case_and_form(patch)
        for overwrite in (False, True, True):
            report = user_target.restore(agent_system, snapshot, overwrite=overwrite)
            assert (get_exit_code(report), set(get_omitted(report))) == (3, {"dir", "file", "\xe9", "MIX"})
            assert set(read_files(user_target.root).values()) == {
                name.encode() for name in ("DIR/one", "FILE", "e\u0301", "mix/three")
            }


def fail_writes(monkeypatch, after_bytes, error):
    def limit_bytes(call):
        def write(*arguments):
            nonlocal after_bytes
            if after_bytes <= 0:
                raise error
            after_bytes -= (written := call(*arguments))
            return written

        return write

    for name in ("pwrite", "pwritev"):
        monkeypatch.setattr(os, name, limit_bytes(getattr(os, name)))


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_an_interrupted_restore_resumes_inside_a_long_file(
    agent_system, user_target, small_limits, monkeypatch, error
):
    agent_system.write_files(
        {
            **{f"a/{n}": make_random_bytes(1000, n) for n in range(20)},
            "long": make_random_bytes(100_000, 99),
            "z": b"z",
        }
    )
    snapshot = agent_system.backup()
    with monkeypatch.context() as patch, pytest.raises((ColdfoldError, KeyboardInterrupt)) as error_info:
        fail_writes(patch, 100_000, error)
        user_target.restore(agent_system, snapshot)
    assert error_info.type is KeyboardInterrupt or "free some space and run the same command" in str(
        error_info.value
    )
    remaining = read_files(user_target.get_path(agent_system))
    published = {
        n: c for n, c in remaining.items() if not PARTIAL_NAME.fullmatch(os.path.basename(n).encode())
    }
    assert published and "long" not in published and published.items() <= agent_system.read_files().items()
    report = user_target.restore(agent_system, snapshot)
    assert get_exit_code(report) == 0 and report.size_bytes - report.reused_bytes < 22_000
    assert describe_tree(user_target.get_path(agent_system)) == describe_tree(agent_system.source)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_partial_file_of_another_snapshot_is_fully_overwritten(agent_system, target, small_limits, sparse):
    content = make_random_bytes(20_000) + bytes(20_000) + make_random_bytes(5000, 1) + bytes(9000)
    snapshot = forge_listing(
        agent_system,
        agent_system.write_files({"file": content}).backup(),
        make_field_editor({"file": {"sparse": sparse}}),
    )
    target.write(
        agent_system,
        {
            os.fsdecode(make_partial_name(b"file")): make_random_bytes(15_000)
            + make_random_bytes(5000, 1)
            + make_random_bytes(60_000, 2)
        },
    )
    os.setxattr(target.get_path(agent_system) / os.fsdecode(make_partial_name(b"file")), "user.stale", b"1")
    assert target.restore(agent_system, snapshot).reused_bytes > 10_000
    assert "user.stale" not in os.listxattr(target.get_path(agent_system) / "file")
    assert read_files(target.get_path(agent_system)) == {"file": content}


def test_the_file_system_is_flushed_before_and_after_renaming(agent_system, target, monkeypatch):
    states, sync = [], target_module.sync_file_system
    monkeypatch.setattr(
        target_module,
        "sync_file_system",
        lambda fd: (states.append(read_files(target.get_path(agent_system))), sync(fd)),
    )
    target.restore(agent_system, agent_system.write_files({"file": b"1"}).backup(), flush=True)
    assert states == [{os.fsdecode(make_partial_name(b"file")): b"1"}, {"file": b"1"}]


def test_a_concurrently_created_file_is_kept(fleet, agent_system, target):
    snapshot = agent_system.write_files({"file": b"old"}).backup()
    reads = record_container_reads(fleet, lambda _: target.write(agent_system, {"file": b"newcomer"}))
    assert "taken" in get_omitted(target.restore(agent_system, snapshot))["file"] and sum_read_bytes(reads)
    assert read_files(target.get_path(agent_system)) == {"file": b"newcomer"}


def test_a_target_that_is_busy_or_a_file_is_refused(agent_system, target):
    snapshot = agent_system.write_files({"file": b"1"}).backup()
    target.root.write_bytes(b"")
    with pytest.raises(ColdfoldError, match=r"cannot restore to .*: Not a directory"):
        target.restore(agent_system, snapshot)
    target.root.unlink()
    target.root.mkdir()
    other = os.open(target.root, os.O_RDONLY)
    fcntl.flock(other, fcntl.LOCK_EX)
    with pytest.raises(BusyError, match="another restore"):
        target.restore(agent_system, snapshot)
    os.close(other)

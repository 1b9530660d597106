"""A restore leaves no access wider than saved, or else it reports the path and exits with 3."""

import errno
import os
import stat
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coldfold_agent.restore.metadata import ACCESS_ACL, Access
from coldfold_storage.runtime import Runtime
from tests.exit_codes import get_exit_code
from tests.harness import Fleet, run_coldfold, run_coldfold_json
from tests.restore.support import IS_ROOT, forge_listing, make_field_editor, record_container_reads

requires_root = pytest.mark.skipif(not IS_ROOT, reason="only root can change owners")


def encode_acl(*, user=0, group=0, mask=7, other=0):
    """`user` is the permission of uid 1234."""
    rules = [(1, 7, -1), (2, user, 1234), (4, group, -1), (16, mask, -1), (32, other, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *rule) for rule in rules)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def get_error_names(report):
    return [os.path.basename(error.path) for error in report.permission_errors]


def fail_with(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


def test_command_resets_wider_paths_and_reports_a_shared_ancestor(tmp_path):
    location = tmp_path / "repository"
    system = (
        Fleet(tmp_path, runtime=Runtime(), location=location)
        .add_system("test")
        .write_files({"key": b"secret"})
    )
    for path, mode in ((system.source.parent, 0o700), (system.source, 0o700), (system.source / "key", 0o600)):
        path.chmod(mode)
    arguments = ("restore", system.backup(), "-r", location, "-t", tmp_path / "target")
    restored = tmp_path / "target" / system.source.relative_to("/")
    (restored.parent / "neighbour").mkdir(parents=True)
    restored.mkdir()
    (restored / "key").write_bytes(b"secret")
    (restored / "extra").touch()
    paths = {restored.parent: 0o755, restored: 0o755, restored / "key": 0o666}
    for path, mode in paths.items():
        path.chmod(mode)
    errors = run_coldfold_json(*arguments, "--dry-run", expected_exit_code=3)["permission_errors"]
    assert [error["path"] for error in errors] == [str(system.source.parent)]
    assert list(map(get_mode, paths)) == [0o755, 0o755, 0o666]
    assert (
        f"{system.source.parent}: access is wider than saved"
        in run_coldfold(*arguments, expected_exit_code=3).stderr
    )
    assert list(map(get_mode, paths)) == [0o755, 0o700, 0o600]
    run_coldfold(*arguments, "--overwrite")
    assert list(map(get_mode, paths)) == [0o700, 0o700, 0o600]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_directory_is_private_before_content_is_downloaded(fleet, agent_system, target, overwrite):
    agent_system.write_files({"key": b"secret"}).source.chmod(0o700)
    snapshot = agent_system.backup()
    target.write(agent_system, {"extra": b""})
    target.get_path(agent_system).chmod(0o755)
    modes = set()
    record_container_reads(fleet, lambda _: modes.add(get_mode(target.get_path(agent_system))))
    assert get_exit_code(target.restore(agent_system, snapshot, overwrite=overwrite)) == 0
    assert modes == {0o700}


def test_a_sticky_shared_directory_is_reported_and_unchanged(agent_system, target):
    agent_system.write_files({"key": b"secret"}).source.chmod(0o700)
    target.get_path(agent_system).mkdir(parents=True)
    target.get_path(agent_system).chmod(0o1777)
    report = target.restore(agent_system, agent_system.backup())
    assert (get_exit_code(report), get_error_names(report), get_mode(target.get_path(agent_system))) == (
        3,
        ["source"],
        0o1777,
    )


def test_equal_files_lose_extra_modes_and_acls_but_their_other_links_do_not(agent_system, user_target):
    agent_system.write_files(dict.fromkeys(["acl", "linked", "mode", "stricter"], b"1"))
    user_target.write(agent_system, agent_system.read_files())
    restored, outside = user_target.get_path(agent_system), user_target.directory / "outside"
    for name, mode in (("acl", 0o666), ("linked", 0o666), ("mode", 0o666), ("stricter", 0o400)):
        (agent_system.source / name).chmod(0o600)
        (restored / name).chmod(mode)
    os.link(agent_system.source / "linked", agent_system.source / "linked-too")
    os.link(restored / "linked", restored / "linked-too")
    os.link(restored / "linked", outside)
    os.setxattr(restored / "acl", ACCESS_ACL, encode_acl(user=4))
    assert get_exit_code(user_target.restore(agent_system, agent_system.backup())) == 0
    modes = {path.name: get_mode(path) for path in restored.iterdir()}
    assert modes == {"acl": 0o600, "linked": 0o600, "linked-too": 0o600, "mode": 0o600, "stricter": 0o400}
    assert ACCESS_ACL.decode() not in os.listxattr(restored / "acl")
    assert (restored / "linked").samefile(restored / "linked-too") and get_mode(outside) == 0o666


@requires_root
def test_a_wrong_owner_is_reset_or_reported(agent_system, user_target):
    user_target.write(agent_system, agent_system.write_files({"file": b"1"}).read_files())
    os.chown(user_target.get_path(agent_system) / "file", 1234, 4321)
    report = user_target.restore(agent_system, agent_system.backup())
    uid = (user_target.get_path(agent_system) / "file").stat().st_uid
    expected = (0, [], 0) if user_target.is_root else (3, ["file"], 1234)
    assert (get_exit_code(report), get_error_names(report), uid) == expected


def test_group_permissions_do_not_pass_to_another_group(agent_system, user_target):
    changes = {"file": {"gid": 4321, "mode": stat.S_IFREG | 0o664}}
    report = user_target.restore(
        agent_system,
        forge_listing(
            agent_system, agent_system.write_files({"file": b"1"}).backup(), make_field_editor(changes)
        ),
    )
    assert get_exit_code(report) == 0
    assert get_mode(user_target.get_path(agent_system) / "file") == (0o664 if user_target.is_root else 0o644)


@pytest.mark.parametrize(
    ("acl", "expected_mode"),
    [(encode_acl(user=6, group=0), 0o700), (encode_acl(user=0, group=4, other=4), 0o700)],
    ids=["mask-exceeds-group", "user-is-denied"],
)
def test_a_rejected_acl_is_reported_and_widens_nothing(agent_system, target, monkeypatch, acl, expected_mode):
    os.setxattr(agent_system.write_files({"file": b"1"}).source / "file", ACCESS_ACL, acl)
    snapshot = agent_system.backup()
    monkeypatch.setattr(os, "setxattr", fail_with(errno.EOPNOTSUPP))
    for _ in range(2):
        report = target.restore(agent_system, snapshot, overwrite=True)
        assert (get_exit_code(report), get_error_names(report)) == (3, ["file"])
        assert get_mode(target.get_path(agent_system) / "file") == expected_mode


def test_an_inherited_acl_that_cannot_be_removed_is_masked(agent_system, target, monkeypatch):
    (agent_system.write_files({"file": b"1"}).source / "file").chmod(0o640)
    snapshot = agent_system.backup()
    os.setxattr(target.directory, "system.posix_acl_default", encode_acl(user=7))
    monkeypatch.setattr(os, "removexattr", fail_with(errno.EPERM))
    assert "file" in get_error_names(target.restore(agent_system, snapshot))
    assert get_mode(target.get_path(agent_system) / "file") == 0o600


def test_a_file_system_that_ignores_modes_is_reported(agent_system, target, monkeypatch):
    (agent_system.write_files({"private": b"1", "public": b"2"}).source / "private").chmod(0o600)
    (agent_system.source / "public").chmod(0o644)
    snapshot, open_file = agent_system.backup(), os.open
    monkeypatch.setattr(
        os, "open", lambda path, flags, _=0, **options: open_file(path, flags, 0o644, **options)
    )
    monkeypatch.setattr(os, "chmod", lambda *_: None)
    report = target.restore(agent_system, snapshot)
    assert (get_exit_code(report), get_error_names(report)) == (3, ["private"])


@st.composite
def draw_access(draw):
    user, group, mask, other = (draw(st.integers(0, 7)) for _ in range(4))
    acl = encode_acl(user=user, group=group, mask=mask, other=other) if draw(st.booleans()) else b""
    return Access(0o700 | mask << 3 | other, draw(st.sampled_from([1, 2])), acl)


def evaluate_access(access, uid, gids):
    """The access check algorithm of acl(5), for a user who is not the owner."""
    mask = access.mode >> 3 & 7
    bits = {tag: bits for tag, bits, _ in struct.iter_unpack("<HHi", access.acl[4:])}
    if bits and uid == 1234:
        return bits[2] & mask
    return bits.get(4, 7) & mask if access.gid in gids else access.mode & 7


@given(draw_access(), draw_access())
def test_restricted_access_exceeds_neither_input(actual, saved):
    assert saved.restrict_to(saved) == saved
    restricted = actual.restrict_to(saved)
    for uid in (1234, 5678):
        for gids in ((), (1,), (2,), (1, 2)):
            limit = evaluate_access(saved, uid, gids) & evaluate_access(actual, uid, gids)
            assert not evaluate_access(restricted, uid, gids) & ~limit

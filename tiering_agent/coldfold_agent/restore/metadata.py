"""Applies and compares owners, modes, ACLs, extended attributes and times, never granting more than saved.

A mode is treated as the POSIX ACL with the same effect. The owner's bits are ignored, since an owner can
change them.
"""

import os
import stat
import struct
from contextlib import suppress
from functools import reduce
from operator import and_
from typing import NamedTuple, Self

from coldfold_agent.listing.entries import Entry
from coldfold_agent.restore.request import RestoreTracker

type FileHandle = int | str
"""A descriptor, or the /proc path of one that was opened with O_PATH."""

_ACL_NAMES = ("system.posix_acl_access", "system.posix_acl_default")
_PORTABLE_MTIME_SECONDS = range(315_619_200, 1 << 31)
ACCESS_ACL = b"system.posix_acl_access"

_HEADER = struct.pack("<I", 2)
_RULE = struct.Struct("<HHI")
_USER, _OWNING_GROUP, _GROUP, _MASK, _OTHER = 2, 4, 8, 16, 32
_ALL_BITS = 0o7


class _AclEntry(NamedTuple):
    tag: int
    bits: int
    id: int = 0


class Access(NamedTuple):
    """Who other than the owner can access a path."""

    mode: int
    gid: int
    acl: bytes = b""
    """The value of `ACCESS_ACL`. With an ACL, the group bits of `mode` are its mask."""

    @classmethod
    def from_entry(cls, entry: Entry) -> Self:
        return cls(entry.mode, entry.gid, dict(entry.xattrs).get(ACCESS_ACL, b""))

    def restrict_to(self, saved: Access) -> Self:
        """Return a copy without the permissions that `saved` denies to any user whom they would reach."""
        users, groups = saved._get_grants()
        current_users, current_groups = self._get_grants()
        # Group memberships are unknown, so a user or group that `saved` does not name gets the minimum.
        minimum = _intersect(saved.mode, *users.values(), *groups.values())
        # Users and groups that only `saved` names fall through to the group and other rules.
        group_limit = _intersect(*(bits for uid, bits in users.items() if uid not in current_users))
        other_limit = _intersect(
            saved.mode, group_limit, *(bits for gid, bits in groups.items() if gid not in current_groups)
        )

        def restrict(rule: _AclEntry) -> _AclEntry:
            if rule.tag == _USER:
                limit = users.get(rule.id, minimum)
            elif rule.tag in (_OWNING_GROUP, _GROUP):
                limit = groups.get(rule.id if rule.tag == _GROUP else self.gid, minimum) & group_limit
            else:
                return rule._replace(bits=rule.bits & other_limit) if rule.tag == _OTHER else rule
            return rule._replace(bits=rule.bits & (limit | ~self._get_mask()))

        rules = list(map(restrict, self._get_rules()))
        mode = self.mode & (~_ALL_BITS | other_limit)
        if self._has_acl():
            return self._replace(mode=mode, acl=_HEADER + b"".join(_RULE.pack(*rule) for rule in rules))
        return self._replace(mode=mode & ~stat.S_IRWXG | rules[0].bits << 3)

    def _has_acl(self) -> bool:
        return self.acl.startswith(_HEADER) and len(self.acl) % _RULE.size == len(_HEADER)

    def _get_mask(self) -> int:
        return self.mode >> 3 & _ALL_BITS

    def _get_rules(self) -> list[_AclEntry]:
        if self._has_acl():
            return [_AclEntry(*fields) for fields in _RULE.iter_unpack(self.acl[len(_HEADER) :])]
        return [_AclEntry(_OWNING_GROUP, self._get_mask())]

    def _get_grants(self) -> tuple[dict[int, int], dict[int, int]]:
        """Return the effective permission bits by uid and by gid."""
        users: dict[int, int] = {}
        groups: dict[int, int] = {}
        for rule in self._get_rules():
            bits = rule.bits & self._get_mask()
            if rule.tag == _USER:
                users[rule.id] = bits
            elif rule.tag in (_OWNING_GROUP, _GROUP):
                gid = rule.id if rule.tag == _GROUP else self.gid
                groups[gid] = groups.get(gid, 0) | bits
        return users, groups


def describe_wider_access(handle: FileHandle, entry: Entry) -> str:
    """Return how `handle` grants access that `entry` does not, or "".

    Root and the restoring user can read the snapshot anyway, so either may be the owner.
    """
    if stat.S_ISLNK(entry.mode):
        return ""
    actual = os.stat(handle)
    try:
        acl = os.getxattr(handle, ACCESS_ACL)
    except OSError:
        acl = b""
    access = Access(actual.st_mode, actual.st_gid, acl)
    if entry.is_directory:
        has_unsafe_flag = entry.mode & ~actual.st_mode & stat.S_ISVTX and actual.st_mode & 0o022
    else:
        same_ids = stat.S_ISUID * (actual.st_uid == entry.uid) | stat.S_ISGID * (actual.st_gid == entry.gid)
        has_unsafe_flag = actual.st_mode & (stat.S_ISUID | stat.S_ISGID) & ~(entry.mode & same_ids)
    saved = Access.from_entry(entry)
    has_foreign_owner = actual.st_uid not in (entry.uid, 0, os.geteuid())
    is_within_saved = access == saved or access.restrict_to(saved) == access
    if is_within_saved and not (has_unsafe_flag or has_foreign_owner):
        return ""
    return (
        f"access is wider than saved: it has {_format_access(access, actual.st_uid)}, "
        f"expected {_format_access(saved, entry.uid)}"
    )


def _format_access(access: Access, uid: int) -> str:
    acl_text = " with an ACL" if access.acl else ""
    return f"mode {stat.S_IMODE(access.mode):04o}{acl_text} and owner {uid}:{access.gid}"


def _intersect(*permissions: int) -> int:
    return reduce(and_, permissions, _ALL_BITS)


class InheritedMetadata(NamedTuple):
    """What a new file gets from its creator and its directory. It is equal for all files of a directory."""

    owner: tuple[int, int]
    acls: list[str]
    is_private: bool
    """Files are created private, so False for a new file means that the file system ignores modes."""

    @classmethod
    def from_handle(cls, handle: FileHandle) -> Self:
        actual = os.stat(handle)
        return cls((actual.st_uid, actual.st_gid), _list_acls(handle), not actual.st_mode & 0o077)


def _list_acls(handle: FileHandle) -> list[str]:
    try:
        return [name for name in os.listxattr(handle) if name in _ACL_NAMES]
    except OSError:
        return []


def has_metadata(handle: FileHandle, entry: Entry, *, owner: bool) -> bool:
    """Return True if `handle` has the saved metadata. Extra attributes other than ACLs are ignored."""
    actual = os.stat(handle)
    if (actual.st_mode, actual.st_mtime_ns) != (entry.mode, entry.mtime_ns):
        return False
    if owner and (actual.st_uid, actual.st_gid) != (entry.uid, entry.gid):
        return False
    if set(map(os.fsencode, _list_acls(handle))) - dict(entry.xattrs).keys():
        return False
    with suppress(OSError, ValueError):
        return all(os.getxattr(handle, name) == value for name, value in entry.xattrs)
    return False


def apply_metadata(
    handle: FileHandle, entry: Entry, tracker: RestoreTracker, inherited: InheritedMetadata | None = None
) -> None:
    """Apply the permissions and the modification time of `entry`, recording what fails in `tracker`."""
    apply_permissions(handle, entry, tracker, inherited)
    try:
        mtime_ns = entry.mtime_ns
        os.utime(handle, ns=(mtime_ns, mtime_ns))
        # The kernel silently clamps a time to the file system's range.
        if entry.mtime_seconds not in _PORTABLE_MTIME_SECONDS and (
            os.stat(handle).st_mtime_ns // 10**9 != entry.mtime_seconds
        ):
            raise OverflowError("it is outside the file system's range")
    except (OSError, OverflowError) as error:
        _record_failure(tracker, entry, "time", error)


def apply_permissions(
    handle: FileHandle, entry: Entry, tracker: RestoreTracker, inherited: InheritedMetadata | None = None
) -> None:
    """Set the owner, extended attributes and mode, and withhold what would reach other users than it did.

    The order matters: a change of owner clears capabilities and setuid, and an ACL changes the mode.
    """
    inherited = inherited or InheritedMetadata.from_handle(handle)
    mode, gid, needs_check = entry.mode & 0o7777, entry.gid, not inherited.is_private
    if inherited.owner != (entry.uid, entry.gid):
        uid, gid = _set_owner(handle, entry, inherited, tracker)
        # A program must not run as the user who restored it.
        if withheld := mode & (stat.S_ISUID * (uid != entry.uid) | stat.S_ISGID * (gid != entry.gid)):
            mode &= ~withheld
            reason = "setuid or setgid not restored, since the owner is not the saved one"
            tracker.record_warning(entry.path, reason)
        needs_check |= uid not in (entry.uid, os.geteuid())
    if gid != entry.gid or inherited.acls or entry.xattrs:
        mode = _set_xattrs(handle, entry, mode, gid, inherited.acls, tracker)
    try:
        if not entry.target:
            os.chmod(handle, mode)
    except OSError as error:
        _record_failure(tracker, entry, "mode", error)
        needs_check = True
    if needs_check and (difference := describe_wider_access(handle, entry)):
        tracker.record_permission_error(entry.path, difference)


def _set_owner(
    handle: FileHandle, entry: Entry, inherited: InheritedMetadata, tracker: RestoreTracker
) -> tuple[int, int]:
    """Return the uid and gid that `handle` has afterwards."""
    try:
        os.chown(handle, entry.uid, entry.gid)
        return entry.uid, entry.gid
    except (OSError, OverflowError) as error:
        _record_failure(tracker, entry, "owner", error)
    if inherited.owner[1] != entry.gid:
        with suppress(OSError, OverflowError):
            os.chown(handle, -1, entry.gid)
            return inherited.owner[0], entry.gid
    return inherited.owner


def _set_xattrs(
    handle: FileHandle, entry: Entry, mode: int, gid: int, inherited_acls: list[str], tracker: RestoreTracker
) -> int:
    """Return the part of `mode` that is safe with the group `gid` and the ACL that `handle` ends up with."""
    saved = Access.from_entry(entry)
    access = Access(mode, gid, saved.acl)
    if gid != entry.gid and not entry.target:
        unrestricted, access = access, access.restrict_to(saved)
        if access != unrestricted:
            tracker.record_warning(entry.path, "permissions reduced, since the group is not the saved one")
    mode = access.mode
    # An ACL inherited from the target directory could grant more than the saved permissions.
    for acl in inherited_acls:
        try:
            os.removexattr(handle, acl)
        except OSError as error:
            reason = f"the target's ACL was not removed ({error.strerror})"
            tracker.record_permission_error(entry.path, reason)
            mode &= ~stat.S_IRWXG  # The ACL's mask.
    for name, value in sorted(entry.xattrs, key=lambda xattr: xattr[0].startswith(b"system.")):
        try:
            os.setxattr(handle, name, access.acl if name == ACCESS_ACL else value)
        except (OSError, ValueError) as error:
            if not name.startswith(b"system."):
                _record_failure(tracker, entry, "extended attribute", error)
                continue
            if name == ACCESS_ACL:
                # Without the ACL, the bits of its mask would go to the owning group.
                mode = Access(mode, gid).restrict_to(saved).mode
            cause = error.strerror if isinstance(error, OSError) else error
            tracker.record_permission_error(entry.path, f"ACL not restored ({cause}); its mode is {mode:04o}")
    return mode


def _record_failure(tracker: RestoreTracker, entry: Entry, attribute: str, error: Exception) -> None:
    cause = error.strerror if isinstance(error, OSError) else error
    tracker.record_warning(entry.path, f"{attribute} not restored ({cause})")

"""The system calls that make a file's creation atomic and durable."""

import errno
import os
from functools import cache
lazy import ctypes

from coldfold_common.errors import ColdfoldError

_UNSUPPORTED = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)
_AT_FDCWD = -100
_RENAME_NOREPLACE = 1


def sync_directory(path: str) -> None:
    """Make the entries of directory `path` durable, if it exists."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return  # A concurrent delete removed it.
    try:
        os.fsync(descriptor)
    except OSError as error:
        # SMB and some FUSE mounts have no such call: their server decides when a name is durable.
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def publish_file(source: str, target: str) -> None:
    """Give a file its final name atomically, or raise FileExistsError. The old name may remain."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        # exFAT and SMB have no hard links. A plain rename would replace a concurrent writer's object.
        if not rename_noreplace(os.fsencode(source), os.fsencode(target)):
            raise ColdfoldError(
                f"the file system of {os.path.dirname(target)} has neither hard links nor a rename that "
                "refuses to overwrite, so it cannot hold a repository safely: use another one"
            ) from None


def rename_noreplace(source: bytes, target: bytes, directory_descriptor: int = _AT_FDCWD) -> bool:
    """Rename atomically, or raise FileExistsError. Return False if RENAME_NOREPLACE is not supported."""
    renameat2 = getattr(load_libc(), "renameat2", None)
    if renameat2 is None:
        return False
    if not renameat2(directory_descriptor, source, directory_descriptor, target, _RENAME_NOREPLACE):
        return True
    if (code := ctypes.get_errno()) in _UNSUPPORTED:
        return False
    raise OSError(code, os.strerror(code), os.fsdecode(target))


@cache
def load_libc() -> ctypes.CDLL:
    """Return the C library, whose calls set `ctypes.get_errno`."""
    return ctypes.CDLL(None, use_errno=True)

"""Opens source files, including those whose paths exceed PATH_MAX."""

import errno
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Concatenate, Never

MAX_PATH_BYTES = 4000
_READAHEAD_FILES = 32
_READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
_TRANSIENT_ERRNOS = frozenset(
    (
        *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN, errno.EBUSY),
        *(errno.ETIMEDOUT, errno.ENOTCONN, errno.ECONNRESET, errno.ECONNABORTED, errno.ESTALE),
        *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
    )
)


class Descriptor(int):
    """A file descriptor that is closed at the end of a `with` statement."""

    def __enter__(self) -> int:
        return int(self)

    def __exit__(self, *_: object) -> None:
        os.close(self)


def support_long_paths[**Rest, Result](
    function: Callable[Concatenate[bytes, Rest], Result],
) -> Callable[Concatenate[bytes, Rest], Result]:
    """Wrap `function`, whose first argument is a path, so that the path may exceed PATH_MAX."""

    def wrapper(path: bytes, /, *arguments: Rest.args, **options: Rest.kwargs) -> Result:
        if len(path) <= MAX_PATH_BYTES:
            return function(path, *arguments, **options)
        with ExitStack() as stack:
            while len(path) > MAX_PATH_BYTES and (end := path.find(b"/", MAX_PATH_BYTES // 2)) > 0:
                ancestor = Descriptor(os.open(path[:end], os.O_PATH | os.O_DIRECTORY))
                stack.close()  # Closes the previous ancestor.
                path = b"/proc/self/fd/%d%s" % (stack.enter_context(ancestor), path[end:])
            return function(path, *arguments, **options)

    return wrapper


def open_source(path: bytes, follow_symlink: bool) -> int:
    """Open `path` for reading, without blocking on a FIFO and, if permitted, without updating its atime."""
    open_path = os.open if len(path) <= MAX_PATH_BYTES else support_long_paths(os.open)
    flags = _READ_FLAGS if follow_symlink else _READ_FLAGS | os.O_NOFOLLOW
    try:
        try:
            return open_path(path, flags | os.O_NOATIME)
        except PermissionError:
            return open_path(path, flags)
    except BlockingIOError:
        # A Samba or NFS client holds a file lease (`F_SETLEASE`), so wait until the kernel has broken it.
        return open_path(path, flags & ~os.O_NONBLOCK)


def open_with_readahead(file_ranges: Sequence[tuple[bytes, bool, int, int]]) -> Generator[Callable[[], int]]:
    """Open the file of each (path, follow_symlink, offset, length), and yield a getter of its descriptor.

    The getter raises the OSError of a failed open; its descriptor is valid until the generator is advanced.
    Readahead starts for several files before the first is read, so that one thread keeps a disk busy.
    """
    for start in range(0, len(file_ranges), _READAHEAD_FILES):
        getters: list[Callable[[], int]] = []
        descriptors = []
        try:
            for path, follow_symlink, offset, length in file_ranges[start : start + _READAHEAD_FILES]:
                try:
                    descriptors.append(descriptor := open_source(path, follow_symlink))
                    os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)
                    getters.append(partial(int, descriptor))
                except OSError as error:
                    getters.append(partial(_raise_error, error))
            yield from getters
        finally:
            for descriptor in descriptors:
                os.close(descriptor)


def _raise_error(error: OSError) -> Never:
    raise error


def is_transient_error(error: OSError) -> bool:
    """Return True if `error` comes from this process's limits or the network, not from the file."""
    return error.errno in _TRANSIENT_ERRNOS

"""Resolves and publishes names below the target directory.

Paths are resolved one component at a time, never through a symbolic link. A file has a partial name until it
is complete and flushed, so not even a power failure leaves an incomplete file under its final name.
"""

import ctypes
import errno
import os
import re
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Self

from xxhash import xxh3_64_hexdigest

from coldfold_agent.paths import Descriptor
from coldfold_agent.restore.request import PathError, RestoreTracker
from coldfold_common.errors import ColdfoldError
lazy from coldfold_agent.processes import TaskExecutor
lazy from coldfold_storage.runtime import Runtime
lazy from coldfold_storage.store.atomic_files import load_libc, rename_noreplace

UNFINISHED_DIRECTORY_MODE = 0o1700
"""Private and otherwise unused, so a resumed restore recognises the directories that lack their metadata."""
PARTIAL_NAME = re.compile(rb"\.coldfold-[0-9a-f]{16}\.partial")

_SAFE_NAME = rb"(?!\.\.?(?:/|\Z))[^/\0]++"
_SAFE_PATH = re.compile(_SAFE_NAME + rb"(?:/" + _SAFE_NAME + rb")*")
_DIRECTORY_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_OPEN_ANCESTORS = 16
_ROUND_BYTES = 64 << 20
_ROUND_FILES = 8192
_MAX_PENDING_FILES = 65_536
_NAME_TAKEN = (
    "its name is taken: the path appeared during the restore, or the target ignores case or Unicode form"
)

CompletedFile = tuple[bytes, int | None]
"""A path whose partial file is complete, and the inode that it may replace."""


def make_partial_name(name: bytes) -> bytes:
    """Return the name that a file has until it is complete and flushed."""
    return f".coldfold-{xxh3_64_hexdigest(name)}.partial".encode()


def make_partial_path(path: bytes) -> bytes:
    """Return `path` with `make_partial_name` applied to its last component."""
    directory, slash, name = path.rpartition(b"/")
    return directory + slash + make_partial_name(name)


def make_proc_path(descriptor: int) -> str:
    """Return a path that resolves to the inode of an O_PATH descriptor, even if that is a symbolic link."""
    return f"/proc/self/fd/{descriptor}"


def is_safe_path(path: bytes) -> bool:
    """Return True if `path` is relative and has no empty, `.` or `..` component and no NUL."""
    return _SAFE_PATH.fullmatch(path) is not None


def open_at(directory: int, name: bytes, flags: int) -> Descriptor:
    """Open `name` in `directory` without following a symbolic link or blocking on a FIFO."""
    return Descriptor(os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=directory))


def stat_at(directory: int, name: bytes) -> os.stat_result | None:
    """Return the lstat result of `name` in `directory`, or None if it does not exist."""
    try:
        return os.stat(name, dir_fd=directory, follow_symlinks=False)
    except FileNotFoundError:
        return None


class DirectoryCursor:
    """One thread's current directory below `root`. Its ancestors stay open, so nearby moves are cheap.

    With `create`, it creates missing directories, whose entries may be on an unreadable listing page.
    """

    def __init__(self, root: int, *, create: bool = False) -> None:
        self._root, self._create = root, create
        self._ancestors: deque[tuple[bytes, int]] = deque()
        self._path, self._descriptor = b"", root

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._move_to(b"")

    def open_parent(self, path: bytes) -> tuple[int, bytes]:
        """Return the descriptor of the parent of `path`, valid until the next call, and the name in it."""
        directory, _, name = path.rpartition(b"/")
        if directory != self._path:
            self._move_to(directory)
        return self._descriptor, name

    def _move_to(self, directory: bytes) -> None:
        if directory and not is_safe_path(directory):
            raise OSError(errno.EINVAL, "its path leads out of the target")
        ancestors, destination = self._ancestors, directory + b"/" if directory else b""
        while ancestors and not destination.startswith(ancestors[-1][0]):
            os.close(ancestors.pop()[1])
        prefix, self._descriptor = ancestors[-1] if ancestors else (b"", self._root)
        try:
            for name in destination[len(prefix) :].split(b"/")[:-1]:
                self._descriptor = self._open_child(name)
                prefix += name + b"/"
                ancestors.append((prefix, self._descriptor))
                if len(ancestors) > _MAX_OPEN_ANCESTORS:
                    os.close(ancestors.popleft()[1])
        finally:
            self._path = prefix[:-1]

    def _open_child(self, name: bytes) -> int:
        try:
            return os.open(name, _DIRECTORY_FLAGS, dir_fd=self._descriptor)
        except FileNotFoundError:
            if not self._create:
                raise
        with suppress(FileExistsError):
            os.mkdir(name, UNFINISHED_DIRECTORY_MODE, dir_fd=self._descriptor)
        return os.open(name, _DIRECTORY_FLAGS, dir_fd=self._descriptor)


class FilePublisher:
    """Renames partial files on a background thread, in rounds that each begin with one file system flush."""

    def __init__(
        self, runtime: Runtime, executor: TaskExecutor, root: int, tracker: RestoreTracker, *, flush: bool
    ) -> None:
        self._root, self._tracker, self._should_flush = root, tracker, flush
        self._pool, self._executor = runtime.create_pool(1), executor
        self._round: Future[None] | None = None
        self._file_systems = {os.fstat(root).st_dev: os.dup(root)}
        self._pending: list[CompletedFile] = []
        self._large_paths: set[bytes] = set()
        self._written_bytes = self.published_count = 0

    def add_file_system(self, parent: int, name: bytes, device: int) -> None:
        """Include the file system of a directory in every flush, in case it is a mount point."""
        if device not in self._file_systems:
            with suppress(PermissionError), open_at(parent, name, os.O_RDONLY | os.O_DIRECTORY) as directory:
                self._file_systems[device] = os.dup(directory)

    def add_files(
        self, files: list[CompletedFile], written_bytes: int = 0, large_paths: Iterable[bytes] = ()
    ) -> None:
        """Queue `files` for the next round, which also drops `large_paths` from the page cache."""
        self._large_paths.update(large_paths)
        self._pending += files
        self._written_bytes += written_bytes
        is_due = self._written_bytes >= _ROUND_BYTES or len(self._pending) >= _ROUND_FILES
        is_idle = self._round is None or self._round.done()
        if is_due and (is_idle or len(self._pending) >= _MAX_PENDING_FILES):
            self._start_round()

    def drain(self) -> None:
        """Publish all queued files and wait for the result."""
        if self._pending:
            self._large_paths.clear()
            self._start_round()
        if self._round:
            self._round.result()

    def flush(self) -> None:
        """Write the target's file systems to disk."""
        try:
            for descriptor in list(self._file_systems.values()) if self._should_flush else ():
                sync_file_system(descriptor)
        except OSError as error:
            raise ColdfoldError(f"cannot flush the restored files to disk: {error.strerror}") from error

    def close(self) -> None:
        self._pool.shutdown()
        for descriptor in self._file_systems.values():
            os.close(descriptor)

    def _start_round(self) -> None:
        if self._round:
            self._round.result()
        self._round = self._pool.submit(self._run_round, self._pending, self._large_paths)
        self._pending, self._large_paths, self._written_bytes = [], set(), 0

    def _run_round(self, files: list[CompletedFile], large_paths: set[bytes]) -> None:
        self.flush()
        with DirectoryCursor(self._root) as cursor:
            # Recycling pages is faster than allocating new ones, and preserves other programs' cache.
            for path in map(make_partial_path, sorted(large_paths)):
                with suppress(OSError), open_at(*cursor.open_parent(path), os.O_RDONLY) as file:
                    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
            in_worker = self._executor.should_use_worker(len(files))
            errors = self._executor.run(rename_partials, (self._root, files), in_worker=in_worker)
            self.published_count += len(files) - len(errors)
            for path, error in errors:
                self._tracker.omit_path(path, _NAME_TAKEN if error.errno == errno.EEXIST else error)
                discard_partial(cursor, path)


def rename_partials(request: tuple[int, list[CompletedFile]]) -> list[tuple[bytes, PathError]]:
    """Give partial files below a root descriptor their final names, and return the failures."""
    (root, files), errors = request, []
    with DirectoryCursor(root) as cursor:
        for path, replaced_inode in files:
            try:
                _rename_partial(*cursor.open_parent(path), replaced_inode)
            except OSError as error:
                errors.append((path, PathError.from_error(error)))
    return errors


def _rename_partial(directory: int, name: bytes, replaced_inode: int | None) -> None:
    partial_name = make_partial_name(name)
    existing = None if replaced_inode is None else stat_at(directory, name)
    if not (existing and existing.st_ino == replaced_inode):
        if rename_noreplace(partial_name, name, directory):
            return
        if stat_at(directory, name):  # NFS has no RENAME_NOREPLACE.
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    os.rename(partial_name, name, src_dir_fd=directory, dst_dir_fd=directory)


def discard_partial(cursor: DirectoryCursor, path: bytes) -> None:
    """Delete the partial file of `path`, ignoring errors."""
    with suppress(OSError):
        directory, name = cursor.open_parent(path)
        os.unlink(make_partial_name(name), dir_fd=directory)


def sync_file_system(descriptor: int) -> None:
    """Call syncfs(2)."""
    if load_libc().syncfs(descriptor):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))

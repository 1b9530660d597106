"""The backend for a directory on a local or mounted file system: one file for each object."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, Self

from coldfold_common.errors import AlreadyExistsError, ColdfoldError, NotFoundError, TransientError
from coldfold_storage import layout
from coldfold_storage.runtime import DAY
from coldfold_storage.store.atomic_files import publish_file, sync_directory
from coldfold_storage.store.base import (
    AccessDeniedError,
    Bytes,
    ObjectInfo,
    is_valid_key,
    validate_key,
    validate_prefix,
)

TEMPORARY_DIRECTORY = ".incomplete"
_NOT_FOUND_ERRORS = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_PUBLISH_ATTEMPTS = 100
_GROUP_READ_WRITE = stat.S_IRGRP | stat.S_IWGRP


class Permissions(NamedTuple):
    """The mode and owner of new files and directories.

    They follow the `config` file, as in restic: an administrator shares a repository by changing the
    existing files once, and later files match.
    """

    file_mode: int = 0o600
    directory_mode: int = 0o700
    owner: tuple[int, int] | None = None
    """The uid and gid of `config`. If None, the creator's ids and its umask apply."""

    @classmethod
    def from_repository(cls, root: str) -> Self:
        """Derive the permissions from `config` in `root` or from its copy; by default they are private."""
        for path in (Path(root, layout.CONFIG), *Path(root, layout.CONFIG_COPIES).glob("*")):
            with suppress(FileNotFoundError, NotADirectoryError):
                config = path.stat()
                if config.st_mode & stat.S_IROTH:
                    return cls(0o666, 0o777)
                group_bits = config.st_mode & _GROUP_READ_WRITE
                search_bit = stat.S_IXGRP if group_bits else 0
                return cls(
                    0o600 | group_bits, 0o700 | group_bits | search_bit, (config.st_uid, config.st_gid)
                )
        return cls()

    def write_file(self, path: str, data: Bytes) -> None:
        """Create `path` exclusively, write `data` and fsync it."""
        with open(path, "xb", opener=partial(os.open, mode=self.file_mode)) as file:
            self._set_owner_and_mode(file.fileno())
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def _set_owner_and_mode(self, descriptor: int) -> None:
        """Give a new file or directory the owner and mode, whatever the umask.

        Errors are ignored: exFAT and SMB mounts have fixed owners and modes.
        """
        if self.owner is None:
            return
        actual, (uid, gid) = os.fstat(descriptor), self.owner
        if actual.st_uid != 0:
            uid = actual.st_uid  # Only root may change the uid.
        if (actual.st_uid, actual.st_gid) != (uid, gid):
            with suppress(OSError):
                os.fchown(descriptor, uid, gid)
        mode = self.directory_mode if stat.S_ISDIR(actual.st_mode) else self.file_mode
        if actual.st_mode & 0o777 != mode:
            with suppress(OSError):
                os.fchmod(descriptor, mode | actual.st_mode & stat.S_ISGID)

    def make_directory(self, path: str) -> None:
        """Create `path` unless it exists. Its parent must exist."""
        try:
            os.mkdir(path, self.directory_mode)
        except FileExistsError:
            return
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            self._set_owner_and_mode(descriptor)
        finally:
            os.close(descriptor)


def make_root_private(root: str) -> None:
    """Remove group and other access from the root of a new repository, which may have existed before.

    A sticky directory such as /tmp stays as it is, since other users need it.
    """
    with suppress(OSError):
        if not (mode := stat.S_IMODE(os.stat(root).st_mode)) & stat.S_ISVTX:
            os.chmod(root, mode & ~0o077)


class FilesystemStore:
    """A Store in a directory. It has no storage classes, so `storage_class` is ignored."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.root = os.path.abspath(path)
        self._temporary_directory = f"{self.root}/{TEMPORARY_DIRECTORY}"
        self._is_prepared = False
        self._permissions = Permissions()
        self._synced_directories: set[str] = set()

    def create(self, key: str, data: Bytes, storage_class: str | None = None) -> None:
        validate_key(key)
        # Not from a Runtime: two processes with one seed must not share a temporary file.
        temporary_path = f"{self._temporary_directory}/{os.urandom(12).hex()}"
        with self._translate_errors("write", key):
            if not self._is_prepared:
                self._prepare_root()
            try:
                self._permissions.write_file(temporary_path, data)
                self._publish_object(temporary_path, key)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(temporary_path)

    def get(self, key: str, start: int = 0, end: int | None = None) -> Bytes:
        with self._translate_errors("read", key):
            try:
                with open(self._get_path(key), "rb") as file:
                    size_bytes = os.fstat(file.fileno()).st_size
                    stop = size_bytes if end is None else min(end, size_bytes)
                    if stop <= start:
                        return b""
                    file.seek(start)
                    return file.read(stop - start)
            except _NOT_FOUND_ERRORS:
                raise NotFoundError(key) from None

    def head(self, key: str) -> ObjectInfo:
        with self._translate_errors("read", key), suppress(*_NOT_FOUND_ERRORS):
            stat_result = os.stat(self._get_path(key))
            if stat.S_ISREG(stat_result.st_mode):
                return ObjectInfo(key, stat_result.st_size, stat_result.st_mtime)
        raise NotFoundError(key)

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        validate_prefix(prefix)
        directory = f"{self.root}/{prefix}"
        with self._translate_errors("list", prefix or "the objects"):
            try:
                with os.scandir(directory) as entries:
                    # With its slash, a directory sorts where its keys do: "a-b" < "a/b" < "a0".
                    names = sorted(entry.name + "/" * entry.is_dir() for entry in entries)
            except _NOT_FOUND_ERRORS:
                return
            for name in names:
                if not is_valid_key(name.removesuffix("/")) or name == "lost+found/":
                    continue
                if name.endswith("/"):
                    yield from self.list(prefix + name)
                    continue
                try:
                    stat_result = os.stat(directory + name)
                except _NOT_FOUND_ERRORS:
                    continue
                if stat.S_ISREG(stat_result.st_mode):
                    yield ObjectInfo(prefix + name, stat_result.st_size, stat_result.st_mtime)

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with self._translate_errors("delete", key), suppress(*_NOT_FOUND_ERRORS):
                os.unlink(self._get_path(key))
        for directory in {os.path.dirname(key) for key in keys}:
            with self._translate_errors("delete", directory):
                sync_directory(f"{self.root}/{self._remove_empty_directories(directory)}")

    def _get_path(self, key: str) -> str:
        return f"{self.root}/{validate_key(key)}"

    def _prepare_root(self) -> None:
        """Create the root, and delete the temporary files of crashed writers that are over a day old."""
        missing = []
        directory = self._temporary_directory
        while not os.path.exists(directory):
            missing.append(directory)
            directory = os.path.dirname(directory)
        self._permissions = Permissions.from_repository(self.root)
        if not os.path.lexists(self.root):
            os.makedirs(self.root, self._permissions.directory_mode, exist_ok=True)
        self._permissions.make_directory(self._temporary_directory)
        for directory in missing:
            sync_directory(os.path.dirname(directory))
        with suppress(OSError):
            # Use the file system's clock, since this host's may differ from a file server's.
            os.utime(self._temporary_directory)
            cutoff = os.stat(self._temporary_directory).st_mtime - DAY
            for name in os.listdir(self._temporary_directory):
                with suppress(OSError):
                    if os.stat(f"{self._temporary_directory}/{name}").st_mtime < cutoff:
                        os.unlink(f"{self._temporary_directory}/{name}")
        self._is_prepared = True

    def _publish_object(self, temporary_path: str, key: str) -> None:
        directory = os.path.dirname(key)
        # A concurrent delete may remove the still empty directory between mkdir and link.
        for _ in range(_PUBLISH_ATTEMPTS):
            try:
                publish_file(temporary_path, self._get_path(key))
            except FileNotFoundError:
                self._synced_directories.clear()
                with suppress(FileNotFoundError):
                    for ancestor in accumulate(directory.split("/"), os.path.join):
                        self._permissions.make_directory(f"{self.root}/{ancestor}")
                continue
            except FileExistsError:
                # The caller may adopt the object, whose writer may have died before it was durable.
                self._sync_path_to(directory)
                raise AlreadyExistsError(key) from None
            self._sync_path_to(directory)
            return
        raise TransientError(f"cannot write {key} in {self.root}: its directory is deleted repeatedly")

    def _sync_path_to(self, directory: str) -> None:
        sync_directory(f"{self.root}/{directory}")
        if directory and directory not in self._synced_directories:
            self._sync_path_to(os.path.dirname(directory))
            self._synced_directories.add(directory)

    def _remove_empty_directories(self, directory: str) -> str:
        """Remove `directory` and its ancestors while they are empty. Return the first that remains."""
        while directory:
            try:
                os.rmdir(f"{self.root}/{directory}")
            except FileNotFoundError:
                pass
            except OSError:
                break
            self._synced_directories.discard(directory)
            directory = os.path.dirname(directory)
        return directory

    @contextmanager
    def _translate_errors(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"cannot {verb} {key} in {self.root}: {error.strerror}"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                message += "; free some space there and run the command again"
            if error.errno == errno.ESTALE:
                raise TransientError(message) from error
            if isinstance(error, PermissionError):
                raise AccessDeniedError(message) from error
            raise ColdfoldError(message) from error

"""The options of a restore, the errors that it collects, and its report."""

import errno
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
from msgspec import Struct

from coldfold_agent.listing.entries import OmissionRow, format_path
from coldfold_agent.listing.pages import Page
from coldfold_common.errors import ColdfoldError, DamageError
lazy from coldfold_storage.snapshots import Snapshot

_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
FATAL_ERRNOS = (*_NO_SPACE_ERRNOS, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
"""Errors that every other path would meet too."""


@dataclass(frozen=True)
class RestoreRequest:
    """The options of `coldfold restore`."""

    target: Path
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    reuse: Sequence[Path] = ()
    overwrite: bool = False
    dry_run: bool = False
    egress: bool = True
    """Whether downloads leave the provider's region, which decides their price and how they are coalesced."""
    flush: bool = True
    """False only if the files are discarded at once, as in a simulation."""


class RestoreReport(Struct, kw_only=True):
    """What a restore did or, for a dry run, would do."""

    snapshot: str
    dry_run: bool
    files: int
    """Includes links and special files, but not directories."""
    unchanged_files: int
    size_bytes: int
    reused_bytes: int
    """The part of `size_bytes` that was copied from local files or downloaded for another file."""
    downloaded_bytes: int
    requests: int
    cost_usd: float = msgspec.field(name="dollars")
    omitted: list[OmissionRow]
    notes: list[str]
    damage: bool
    permission_errors: list[OmissionRow]
    """Paths that are left with wider access than saved, or without their ACL."""


def check_restorable(snapshot: Snapshot) -> None:
    """Raise ColdfoldError, with the remedy, if `snapshot` is unfinished or failed."""
    hints = {
        "submitted": f"run `coldfold dedup`, `coldfold upload` on {snapshot.system}, `coldfold finalize`",
        "uploading": "`coldfold status` shows the systems that it waits for",
        "failed": f"{snapshot.error or 'it was never uploaded'}; choose another from `coldfold snapshots`",
    }
    if hint := hints.get(snapshot.state):
        raise ColdfoldError(f"snapshot {snapshot.id} is {snapshot.state}, so it cannot be restored: {hint}")


class PathError(NamedTuple):
    """Why a path was not restored, in a form that a worker process can return."""

    message: str
    errno: int | None = None
    is_damage: bool = False

    @classmethod
    def from_error(cls, error: str | DamageError | OSError) -> Self:
        if isinstance(error, OSError):
            return cls(error.strerror or str(error), error.errno)
        return cls(str(error), is_damage=isinstance(error, DamageError))


class RestoreTracker:
    """Collects what a restore could not do. Thread-safe."""

    def __init__(self) -> None:
        self.omitted: dict[bytes, str] = {}
        self.found_damage = False
        self.omitted_directories: set[bytes] = set()
        self.unreadable_pages: list[Page] = []
        self.warnings: dict[str, tuple[int, bytes]] = {}
        """For each message, the number of affected paths and the first of them."""
        self.permission_errors: dict[bytes, str] = {}
        self._lock = threading.Lock()

    def omit_path(self, path: bytes, error: str | DamageError | OSError | PathError) -> None:
        """Record that `path` is not restored. Raise ColdfoldError instead for one of FATAL_ERRNOS."""
        message, code, is_damage = error if isinstance(error, PathError) else PathError.from_error(error)
        if code in FATAL_ERRNOS:
            hint = "free some space" if code in _NO_SPACE_ERRNOS else "raise the limit"
            raise ColdfoldError(
                f"cannot restore {format_path(path)}: {message}; {hint} and run the same command again to "
                "resume"
            )
        if is_damage:
            self.found_damage = True
        self.omitted.setdefault(path, message)

    def omit_subtree(self, directory: bytes) -> bytes:
        """Extend the omission of `directory` to its descendants, and return their path prefix."""
        self.omitted_directories.add(directory)
        self.omitted[directory] += "; nothing below it was restored"
        return directory + b"/"

    def omit_page(self, page: Page, error: DamageError) -> None:
        """Record an unreadable listing page under its first path."""
        self.unreadable_pages.append(page)
        message = f"the names from here to {format_path(page.last_path)} are lost: {error}"
        self.omit_path(page.first_path, DamageError(message))

    def record_warning(self, path: bytes, message: str, path_count: int = 1) -> None:
        """Record a deviation that does not affect the exit code, such as an owner that could not be set."""
        with self._lock:
            count, first_path = self.warnings.get(message, (0, path))
            self.warnings[message] = (count + path_count, min(first_path, path))

    def record_permission_error(self, path: bytes, reason: str) -> None:
        """Record that `path` is left with wider access than saved, or without its ACL."""
        self.permission_errors.setdefault(path, reason)

    def format_warnings(self) -> list[str]:
        """Return one line for each distinct warning."""
        return [
            f"{message}: {format_path(first_path)}" + (f" and {count - 1:,} more" if count > 1 else "")
            for message, (count, first_path) in sorted(self.warnings.items())
        ]

"""Describes what a submit backs up, and the snapshot's labels and retention."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from coldfold_common.errors import UsageError
from coldfold_common.units import parse_keep
from coldfold_placement.retention import compute_retention_terms, estimate_restores_per_year, parse_calendar
from coldfold_storage.lifecycle import occupies_calendar_period
from coldfold_storage.snapshots import MAX_LABEL_LENGTH, MAX_RESTORES_PER_YEAR, MAX_TAGS, Snapshot

type ReadBytes = Callable[[int], bytes]

_MAX_NAME_BYTES = 255


class StreamSource(NamedTuple):
    """A stream that is saved as the file `name`."""

    name: str
    open: Callable[[], AbstractContextManager[ReadBytes]]
    """Exiting the context manager raises if the producer failed."""
    command: Sequence[str] = ()
    """The producer, if it is known. Different commands are different sources."""

    def get_path(self) -> bytes:
        """Return `name` as an absolute path. Raise UsageError if no file can have it."""
        names = [name for name in os.fsencode(self.name).split(b"/") if name not in (b"", b".")]
        if not names or b".." in names or any(len(name) > _MAX_NAME_BYTES or b"\0" in name for name in names):
            raise UsageError(f"--stdin-filename {self.name!r} is not a usable file name")
        return b"/" + b"/".join(names)


@dataclass(frozen=True)
class SubmitRequest:
    """The sources and options of one submit."""

    paths: Sequence[str | Path] = ()
    stream: StreamSource | None = None
    excludes: Sequence[str] = ()
    exclude_files: Sequence[Path] = ()
    one_file_system: bool = False
    stage: bool = False
    force: bool = False
    """Read every file, ignoring the cache."""
    series: str | None = None
    """None derives the series from the sources."""
    tags: Sequence[str] = ()
    keep: str = "forever"
    """A duration, a date or a calendar."""
    restores_per_year: float | None = None
    accept_shrink: bool = False
    """Make the snapshot complete even if it lacks what the last complete one has."""
    stage_recent: bool = False
    """Without `stage`, spool recently modified files within a budget. For an upload that is not immediate."""
    priority_paths: Collection[bytes] = ()
    """Absolute paths that `stage_recent` spools first, because an earlier upload found them changed."""

    def validate(self, now: float) -> None:
        """Raise UsageError if the sources, labels or retention are invalid at the time `now`."""
        if bool(self.paths) == bool(self.stream):
            raise UsageError("give either the paths to back up, or --stdin or --stdin-from-command")
        if len(self.tags) > MAX_TAGS:
            raise UsageError(f"there are {len(self.tags)} tags; the limit is {MAX_TAGS}")
        series_labels = [] if self.series is None else [("--series", self.series)]
        for flag, label in (*series_labels, *(("--tag", tag) for tag in self.tags)):
            if not (label.strip() and label.isprintable() and len(label) <= MAX_LABEL_LENGTH):
                raise UsageError(f"{flag} {label[:40]!r}: use 1 to {MAX_LABEL_LENGTH} printable characters")
        if not 0 <= (self.restores_per_year or 0) <= MAX_RESTORES_PER_YEAR:
            raise UsageError(
                f"--restores-per-year is {self.restores_per_year}; "
                f"it must be from 0 to {MAX_RESTORES_PER_YEAR:,}"
            )
        self.compute_expiry_and_restore_rate(now, [])

    def compute_expiry_and_restore_rate(
        self, now: float, history: Sequence[Snapshot], *, has_shortfall: bool = False
    ) -> tuple[float | None, float]:
        """Return the expiry and the restore rate of the snapshot that follows `history`, its series."""
        earlier_lifetimes = [
            (snapshot.manifest.created, snapshot.manifest.expires)
            for snapshot in history
            if occupies_calendar_period(snapshot, for_incomplete=has_shortfall)
        ]
        rate = self.restores_per_year
        if "=" in self.keep:
            return compute_retention_terms(parse_calendar(self.keep), now, earlier_lifetimes, rate)[:2]
        rate = estimate_restores_per_year(len(earlier_lifetimes)) if rate is None else rate
        return parse_keep(self.keep, now), rate

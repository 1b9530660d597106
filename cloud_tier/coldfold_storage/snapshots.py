"""The records of a snapshot: its agent's manifest, and the state that the jobs keep."""

from typing import Annotated, ClassVar, Literal, NamedTuple

import msgspec
from msgspec import Meta

from coldfold_storage import layout
from coldfold_storage.config import MAX_PART_BLOCKS
from coldfold_storage.envelope import StoredStruct

SnapshotState = Literal["submitted", "uploading", "ready", "partial", "damaged", "failed"]
Ranges = list[tuple[int, int]]
"""Sorted, disjoint, half-open (start, end) pairs."""

MAX_LABEL_LENGTH = 256
MAX_TAGS = 64
MAX_LISTING_PARTS = 1 << 17
MAX_RESTORES_PER_YEAR = 100_000
MAX_TIMESTAMP = 253_402_300_799
"""The end of the year 9999."""

Label = Annotated[str, Meta(max_length=MAX_LABEL_LENGTH)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_TIMESTAMP)]
_Count = Annotated[int, Meta(ge=0, le=1 << 62)]


class SeriesKey(NamedTuple):
    """The snapshots that supersede each other. Two agents with one system name have separate histories."""

    system: str
    series: str
    agent: str


class SeriesAssignment(NamedTuple):
    """The series to which an agent moves one of its snapshots from 0.1.0."""

    series: Label
    sources_label: Label


class SubmittedPart(msgspec.Struct, frozen=True):
    """One part of a snapshot's recipe, as the manifest lists it."""

    key: str
    """The key of an `UnprocessedRecipe`."""
    block_count: Annotated[int, Meta(ge=1, le=MAX_PART_BLOCKS)] = msgspec.field(name="blocks")
    size_bytes: Annotated[int, Meta(ge=0, le=1 << 44)]
    """The sum of the recipe's rounded sizes."""
    stored_ratio: Annotated[float, Meta(gt=0, le=1)] = msgspec.field(default=1.0, name="stored_share")
    """Stored bytes for each source byte, from compressing a sample."""


class Manifest(StoredStruct):
    """Describes a submitted snapshot. It is written last, so an interrupted submit creates no snapshot."""

    max_bytes: ClassVar[int] = 16 << 20

    id: Annotated[str, Meta(pattern=layout.SNAPSHOT_PATTERN)]
    system: Annotated[str, Meta(pattern=layout.SYSTEM_PATTERN)]
    created: Seconds
    parts: tuple[SubmittedPart, ...] = ()
    listing_bytes: Annotated[tuple[_Count, ...], Meta(max_length=MAX_LISTING_PARTS)] = ()
    """The size of each listing part."""
    series: Label = "default"
    tags: Annotated[tuple[Label, ...], Meta(max_length=MAX_TAGS)] = ()
    expires: Seconds | None = None
    restores_per_year: Annotated[float, Meta(ge=0, le=MAX_RESTORES_PER_YEAR)] = 0.0
    size_bytes: _Count = 0
    """The size of the source, rounded."""
    file_count: _Count = msgspec.field(default=0, name="files")
    omission_count: _Count = msgspec.field(default=0, name="omissions")
    """How many paths could not be read. The listing names them."""
    staged: bool = False
    """Its agent spooled only blocks that looked new, so it is not asked for hotter copies of others."""
    listing_checksums: Annotated[tuple[int, ...], Meta(max_length=MAX_LISTING_PARTS)] = ()
    """The checksum of each listing part, so that it can be checked without a key."""
    agent: Label = ""
    """The id of the agent that submitted it, among those that use its system name. Empty in 0.1.0."""
    has_spool: bool = False
    """Its agent spooled blocks. In 0.1.0, `staged` implies this."""
    ordinal: _Count = 0
    """One more than the highest ordinal that its system had. It orders the manifests that one run ingests."""
    sources_label: Label = ""
    """A keyed hash of the source paths, which is the series unless one was named. Empty in 0.1.0."""
    baseline_ids: Annotated[tuple[Label, ...], Meta(max_length=2)] = ()
    """The snapshots whose listings the agent compared with its listing."""
    shortfall: Label = ""
    """What that comparison found it to lack. It names no path."""
    accepts_shrink: bool = False
    series_assignments: dict[Label, SeriesAssignment] = {}
    """By id, the series of earlier snapshots that `has_unknown_series`. Ingestion applies and clears it."""

    @property
    def series_key(self) -> SeriesKey:
        return SeriesKey(self.system, self.series, self.agent)

    @property
    def has_implicit_series(self) -> bool:
        return self.series == self.sources_label

    @property
    def has_unknown_series(self) -> bool:
        """True if 0.1.0 put it into the series "default", which it used for all sources alike."""
        return self.series == "default" and not self.sources_label

    @property
    def block_count(self) -> int:
        return sum(part.block_count for part in self.parts)


class PartState(msgspec.Struct, frozen=True, omit_defaults=True):
    """The upload state of the manifest's part with the same index."""

    key: str
    """The key of a `ProcessedRecipe`."""
    awaited_containers: Ranges = msgspec.field(default_factory=list, name="waits_for")
    """Containers that it uses and that are not confirmed yet."""
    missing_count: int = msgspec.field(default=0, name="missing")
    """Blocks without an address."""
    requestable_count: int = msgspec.field(default=0, name="askable")
    """The missing blocks that this snapshot's own agent has not reported as unavailable."""
    requested_count: int = msgspec.field(default=0, name="wanted")
    """Fingerprints that the recipe keeps because their blocks are, or were, missing."""
    fallback_containers: Ranges = msgspec.field(default_factory=list, name="hopes_for")
    """The containers that it waits for only to get blocks that its own agent lacks."""


class Snapshot(msgspec.Struct, omit_defaults=True):
    """A manifest and its state in the repository. Only `lifecycle` assigns `state`."""

    manifest: Manifest
    state: SnapshotState
    parts: list[PartState] = []
    error: str = msgspec.field(default="", name="problem")
    held: bool = False
    forgotten_at: float | None = msgspec.field(default=None, name="forgotten")
    terminal_at: float | None = msgspec.field(default=None, name="settled")
    """When it first became ready, partial or failed."""
    deadline_start: float | None = msgspec.field(default=None, name="waiting_since")
    """When it was last planned while it waited for no other uploader."""
    inactivity_start: float | None = msgspec.field(default=None, name="silent_since")
    """Since when its agent has had pending containers and uploaded none."""
    needs_replanning: bool = msgspec.field(default=False, name="needs_planning")
    """It lost addresses, which another BatchDedup may fill."""
    planning_count: int = msgspec.field(default=0, name="plannings")
    new_blocks: int = 0
    """How many blocks its agent was first asked for."""
    faults: dict[str, str] = {}
    """By key, the errors that a check found in objects that it needs and that no upload can replace."""
    sequence: int = 0
    """Its position among its system's snapshots, from 1, assigned at ingestion. Clocks do not affect it."""
    shortfall: str = ""
    """What it lacks relative to the last complete snapshot before it; see `lifecycle.find_shortfall`."""
    released: bool = False
    """Set by `retire --release`: it expires even if it is the last snapshot of its series."""
    expiry_is_undoable: bool = False
    """Set after a clock jump or a shortened expiry: at its expiry it is forgotten instead of dropped."""
    forgotten_by_expiry: bool = False
    displacement_count: int = 0
    """How often it lost containers to another agent for lack of progress."""
    has_invalidated_blocks: bool = False
    """True while it is uploading, once a check has invalidated slots that it used."""

    @property
    def id(self) -> str:
        return self.manifest.id

    @property
    def system(self) -> str:
        return self.manifest.system

    @property
    def age_order(self) -> tuple[bool, int, int, float, str]:
        """The key that sorts one system's snapshots oldest first, with those not yet ingested last."""
        manifest, awaits_ingestion = self.manifest, not self.sequence and self.state == "submitted"
        return awaits_ingestion, self.sequence, manifest.ordinal, manifest.created, manifest.id

    @property
    def series_key(self) -> SeriesKey:
        return self.manifest.series_key

    @property
    def uploader_name(self) -> str:
        """The name of the agent that uploads its plans, as a key of `RepositoryState.overdue_uploaders`."""
        return f"{self.system}/{self.manifest.agent}" if self.manifest.agent else self.system

    @property
    def is_manifest_lost(self) -> bool:
        """True if the manifest was corrupt, so only the id, the system and the store's date are known."""
        return self.state == "failed" and not self.manifest.listing_bytes

    @property
    def is_restorable(self) -> bool:
        """True if all or part of it can be restored."""
        return self.state in ("ready", "partial", "damaged")

    @property
    def is_planning_due(self) -> bool:
        return self.state == "submitted" or self.needs_replanning

    @property
    def awaits_containers(self) -> bool:
        return any(part.awaited_containers for part in self.parts)

    @property
    def is_terminal(self) -> bool:
        return self.state not in ("submitted", "uploading")

    def clear_forgotten(self) -> None:
        """Undo `forget`, or an undoable expiry."""
        self.forgotten_at, self.forgotten_by_expiry = None, False


class OpenPlan(msgspec.Struct, frozen=True):
    """An upload plan, for one part of one snapshot, that still has unconfirmed containers."""

    key: str
    snapshot_id: str = msgspec.field(name="snapshot")
    part_index: int = msgspec.field(name="part")
    pending: Ranges
    """The ids of the containers that await upload. An id that is removed is never added again."""
    size_bytes: int
    """The size of the source blocks in the whole plan, rounded."""
    planned_at: float = msgspec.field(default=0.0, name="planned")

"""Selects the snapshots that `forget`, `hold` and `expire` act on, and reports the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec

from coldfold.workflows.snapshots import SnapshotRow, build_snapshot_row
from coldfold_common.errors import ColdfoldError, UsageError
from coldfold_common.units import parse_keep
from coldfold_jobs.retention import (
    SnapshotSelector,
    change_expiry,
    check_not_held,
    forget_snapshots,
    set_expiry,
)
from coldfold_placement.retention import (
    RetentionCalendar,
    compute_retention_terms,
    parse_calendar,
    select_kept,
)
from coldfold_storage.catalogue import list_snapshots
from coldfold_storage.lifecycle import (
    group_by_series,
    is_complete,
    occupies_calendar_period,
    select_last_copies,
    sort_oldest_first,
)
from coldfold_storage.repository import Repository
from coldfold_storage.snapshot_selection import select_latest, select_snapshot
from coldfold_storage.snapshots import MAX_TIMESTAMP, Snapshot

MIN_ID_PREFIX_LENGTH = 6
"""A shorter prefix is more likely a mistyped count or list position than an id."""


class KeptSnapshot(msgspec.Struct):
    """A snapshot, with the rules that keep it."""

    snapshot: SnapshotRow
    reasons: list[str]


class ForgetReport(msgspec.Struct):
    """The result of `coldfold forget`."""

    forgotten: list[SnapshotRow]
    kept: list[KeptSnapshot] = []
    """Empty unless a policy made the selection."""
    expiring: list[KeptSnapshot] = []
    """Snapshots that the policy would keep, but that expire within the undo period."""
    emptied_series: list[str] = []
    """Each SYSTEM/SERIES that is left without a complete snapshot."""


def make_name_selector(
    names: Sequence[str],
    system: str,
    *,
    series: str | None = None,
    only_system: bool = False,
    each_latest: bool = False,
) -> SnapshotSelector:
    """Select by id, id prefix or "latest", which refers to `system` and `series`.

    With `only_system`, ids of other systems do not match. With `each_latest`, "latest" selects one snapshot
    of every series.
    """
    for name in names:
        if len(name) < MIN_ID_PREFIX_LENGTH:
            raise UsageError(f"{name!r} is too short: give at least {MIN_ID_PREFIX_LENGTH} digits of the id")

    def select_snapshots(snapshots: list[Snapshot], name: str) -> list[Snapshot]:
        if each_latest and name.lower() == "latest":
            return select_latest(snapshots, system, series)
        snapshot = select_snapshot(snapshots, name, system, series)
        if only_system and snapshot.system != system:
            raise ColdfoldError(f"snapshot {snapshot.id} belongs to {snapshot.system}, not --system {system}")
        if series not in (None, snapshot.manifest.series):
            raise ColdfoldError(
                f"snapshot {snapshot.id} is in {snapshot.manifest.series}, not --series {series}"
            )
        return [snapshot]

    return lambda snapshots: list(
        {s.id: s for name in names for s in select_snapshots(snapshots, name)}.values()
    )


def make_filter_selector(
    system: str | None, series: str | None, tags: Sequence[str] = ()
) -> SnapshotSelector:
    """Select the snapshots that are not forgotten and match. None matches every system or series."""

    def select_snapshots(snapshots: list[Snapshot]) -> list[Snapshot]:
        matches = [
            snapshot
            for snapshot in sort_oldest_first(snapshots)
            if snapshot.forgotten_at is None
            and system in (None, snapshot.system)
            and series in (None, snapshot.manifest.series)
            and set(tags) <= set(snapshot.manifest.tags)
        ]
        if not matches:
            raise ColdfoldError(
                f"no snapshot of {system or 'any system'} matches: check --system, --series and --tag"
            )
        return matches

    return select_snapshots


@dataclass
class KeepPolicy:
    """Selects the snapshots that no `--keep` rule keeps, and records why the others stay."""

    calendar: RetentionCalendar
    last: int
    within_seconds: float
    select_candidates: SnapshotSelector
    expiry_horizon: float
    """A snapshot that expires before this time does not count as kept."""
    kept: list[KeptSnapshot] = field(default_factory=list)
    expiring: list[KeptSnapshot] = field(default_factory=list)

    def __post_init__(self) -> None:
        select_kept([], self.calendar, self.last, self.within_seconds)  # Validates the rules.

    def __call__(self, snapshots: list[Snapshot]) -> list[Snapshot]:
        self.kept, self.expiring, unkept = [], [], []
        last_copies = select_last_copies(snapshots)
        for _, history in sorted(group_by_series(self.select_candidates(snapshots)).items()):
            for snapshot, reasons in zip(history, self._find_reasons(history), strict=True):
                if not reasons:
                    unkept.append(snapshot)
                elif self._is_expiring(snapshot) and snapshot.id not in last_copies:
                    self.expiring.append(KeptSnapshot(build_snapshot_row(snapshot), reasons))
                else:
                    reasons += ["until superseded"] * self._is_expiring(snapshot)
                    self.kept.append(KeptSnapshot(build_snapshot_row(snapshot), reasons))
        return unkept

    def _is_expiring(self, snapshot: Snapshot) -> bool:
        expires = snapshot.manifest.expires
        return not snapshot.held and expires is not None and expires < self.expiry_horizon

    def _find_reasons(self, history: list[Snapshot]) -> list[list[str]]:
        """Return, for each snapshot of one series, the rules that keep it."""
        restorable = [snapshot for snapshot in history if snapshot.is_restorable]
        complete = list(filter(is_complete, restorable))
        reasons = {
            snapshot.id: ["held"] * snapshot.held
            + ["unsettled"] * (not snapshot.is_terminal)
            + ["series unknown"] * (snapshot.is_restorable and snapshot.manifest.has_unknown_series)
            for snapshot in history
        }
        # Three passes, so that an incomplete or expiring snapshot never displaces a complete, lasting one.
        for candidates in (restorable, complete, [s for s in complete if not self._is_expiring(s)]):
            created = [snapshot.manifest.created for snapshot in candidates]
            kept = select_kept(created, self.calendar, self.last, self.within_seconds)
            for snapshot, rules in zip(candidates, kept, strict=True):
                reasons[snapshot.id] += (rule for rule in rules if rule not in reasons[snapshot.id])
        return list(reasons.values())


def forget_selected(
    repository: Repository, selector: SnapshotSelector, wait_seconds: float, *, dry_run: bool
) -> ForgetReport:
    """Forget the snapshots that `selector` returns. If one is held, none is forgotten."""
    # Select without the lease first, so that a mistake or an idle policy writes nothing.
    snapshots = list_snapshots(repository, forgotten=True)
    selected = selector(snapshots)
    for snapshot in selected:
        check_not_held(snapshot)
    if selected and not dry_run:
        selected = forget_snapshots(repository, selector, wait_seconds)
    result = ForgetReport(
        list(map(build_snapshot_row, selected)), emptied_series=_find_emptied_series(snapshots, selected)
    )
    if isinstance(selector, KeepPolicy):
        result.kept, result.expiring = selector.kept, selector.expiring
    return result


def _find_emptied_series(snapshots: list[Snapshot], forgotten: Sequence[Snapshot]) -> list[str]:
    forgotten_ids = {snapshot.id for snapshot in forgotten}
    remaining = (
        s for s in snapshots if s.forgotten_at is None and s.id not in forgotten_ids and is_complete(s)
    )
    emptied = {s.series_key for s in forgotten if s.is_restorable} - {s.series_key for s in remaining}
    return sorted({f"{key.system}/{key.series}" for key in emptied})


def expire_selected(
    repository: Repository, selector: SnapshotSelector, keep: str, wait_seconds: float, *, dry_run: bool
) -> list[SnapshotRow]:
    """Give the selected snapshots the expiry that `backup --keep` would have set at their creation."""
    compute_expiry = _parse_expiry_rule(keep, repository.runtime.now())

    def update_expiry(snapshots: list[Snapshot]) -> Sequence[Snapshot]:
        selected = selector(snapshots)
        selected_ids = {snapshot.id for snapshot in selected}
        for history in group_by_series(snapshots).values():
            for index, snapshot in enumerate(history):
                if snapshot.id in selected_ids:
                    set_expiry(snapshot, compute_expiry(snapshot, history[:index]))
        return selected

    changed = update_expiry(list_snapshots(repository, forgotten=True))
    if not dry_run:
        changed = change_expiry(repository, update_expiry, wait_seconds)
    return list(map(build_snapshot_row, changed))


def _parse_expiry_rule(keep: str, now: float) -> Callable[[Snapshot, list[Snapshot]], float | None]:
    """Return a function from a snapshot and its predecessors to its expiry under the rule `keep`."""
    if "=" not in keep:
        parse_keep(keep, now)
        return lambda snapshot, _: parse_keep(keep, snapshot.manifest.created)
    calendar = parse_calendar(keep)

    def apply_calendar(snapshot: Snapshot, predecessors: list[Snapshot]) -> float:
        earlier = [
            (predecessor.manifest.created, predecessor.manifest.expires)
            for predecessor in predecessors
            if occupies_calendar_period(predecessor, for_incomplete=not is_complete(snapshot))
        ]
        return min(
            compute_retention_terms(calendar, snapshot.manifest.created, earlier).expires, MAX_TIMESTAMP
        )

    return apply_calendar

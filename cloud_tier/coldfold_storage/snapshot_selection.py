"""Resolves a snapshot name from the command line: an id, an id prefix, or "latest"."""

from coldfold_common.errors import ColdfoldError, UsageError
from coldfold_storage.catalogue import list_snapshots, read_catalogue
from coldfold_storage.lifecycle import group_by_series, is_complete
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import Snapshot


def select_latest(snapshots: list[Snapshot], system: str, series: str | None = None) -> list[Snapshot]:
    """Return the newest complete snapshot of each series of `system`, or its newest restorable one."""
    candidates = (
        snapshot
        for snapshot in snapshots
        if snapshot.system == system and series in (None, snapshot.manifest.series)
        if snapshot.is_restorable and snapshot.forgotten_at is None
    )
    histories = sorted(group_by_series(candidates).items())
    if not histories:
        scope = f"series {series} of system {system}" if series else f"system {system}"
        raise ColdfoldError(
            f"{scope} has no ready snapshot: see `coldfold snapshots`, or give another --system"
        )
    return [next(filter(is_complete, reversed(history)), history[-1]) for _, history in histories]


def _select_only_latest(latest: list[Snapshot], agent_id: str | None) -> Snapshot:
    """Return the one snapshot in `latest`. Among agents that share a series, `agent_id` decides."""
    has_several_series = len({snapshot.manifest.series for snapshot in latest}) > 1
    if not has_several_series:
        latest = [snapshot for snapshot in latest if snapshot.manifest.agent == agent_id] or latest
    snapshot = latest[0]
    if len(latest) > 1:
        kind, hint = ("series", "--series or an id") if has_several_series else ("agents", "an id")
        choices = ", ".join(f"{choice.manifest.series} ({choice.id})" for choice in latest)
        raise UsageError(
            f"'latest' is ambiguous, as {snapshot.system} has several {kind}: {choices}; give {hint}"
        )
    if not is_complete(snapshot):
        raise ColdfoldError(
            f"system {snapshot.system} has no ready snapshot that is complete; to use {snapshot.id} "
            f"({snapshot.error or snapshot.shortfall}), give its id"
        )
    return snapshot


def select_snapshot(
    snapshots: list[Snapshot], name: str, system: str, series: str | None = None, agent_id: str | None = None
) -> Snapshot:
    """Return the snapshot whose id starts with `name`, or for "latest" the newest complete one."""
    name = name.lower()
    if name == "latest":
        return _select_only_latest(select_latest(snapshots, system, series), agent_id)
    matches = [snapshot for snapshot in snapshots if name and snapshot.id.startswith(name)]
    if not matches:
        raise ColdfoldError(f"no snapshot matches {name!r}: see `coldfold snapshots`")
    if len(matches) > 1:
        raise UsageError(f"{len(matches)} snapshots start with {name!r}: give more of the id")
    return matches[0]


def find_snapshot(
    repository: Repository, name: str, system: str, series: str | None = None, agent_id: str | None = None
) -> Snapshot:
    """Read and select a snapshot. Other catalogues are read only if `name` is no full id of `system`."""
    system_snapshots = read_catalogue(repository, system).snapshots
    if name.lower() == "latest" or any(snapshot.id == name for snapshot in system_snapshots):
        return select_snapshot(system_snapshots, name, system, series, agent_id)
    return select_snapshot(list_snapshots(repository, forgotten=True), name, system)

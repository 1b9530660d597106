"""Finds the series that a new snapshot continues."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from coldfold_agent.agent import Agent
from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.listing.reader import Listing
from coldfold_common.errors import DamageError
from coldfold_storage.lifecycle import assign_series, select_baselines, update_shortfalls
from coldfold_storage.snapshots import SeriesAssignment, Snapshot


class SeriesHistory(NamedTuple):
    """The earlier snapshots of a series, and the baselines that a new one is compared with."""

    snapshots: list[Snapshot]
    """This agent's snapshots in the series, oldest first."""
    assignments: dict[str, SeriesAssignment]
    """For `Manifest.series_assignments`."""
    baselines: list[Snapshot]
    baseline_listings: dict[str, Listing]
    """By id, for the baselines whose listings are readable."""


def derive_sources_label(keys: UnlockedKeys, source_names: Iterable[bytes]) -> str:
    """Return the implicit series of `source_names`. It is keyed, so the bucket reveals no path."""
    return "auto-" + keys.compute_fingerprint(b"\0".join([b"coldfold sources", *source_names])).hex()[:10]


def load_series_history(
    agent: Agent, system_snapshots: list[Snapshot], source_paths: Sequence[bytes], current: SeriesAssignment
) -> SeriesHistory:
    """Select the snapshots of series `current` from `system_snapshots`, which are oldest first.

    A snapshot that `has_unknown_series` is first assigned to the series of the sources in its listing.
    """

    def read_listing(snapshot: Snapshot) -> Listing | None:
        try:
            return Listing(agent.keys, snapshot.manifest)
        except DamageError as error:
            agent.progress.warn(f"warning: cannot read the listing of snapshot {snapshot.id}: {error}")
            return None

    def read_assignment(snapshot: Snapshot) -> SeriesAssignment | None:
        if not (listing := read_listing(snapshot)):
            return None
        paths = listing.index.sources
        if paths == source_paths and current.series in (current.sources_label, "default"):
            return current
        label = derive_sources_label(agent.keys, paths)
        return SeriesAssignment(label, label)

    unknown = [s for s in system_snapshots if s.manifest.has_unknown_series and s.state != "failed"]
    results = zip(unknown, agent.repository.runtime.map(read_assignment, unknown), strict=True)
    assignments = {snapshot.id: assignment for snapshot, assignment in results if assignment}
    history = []
    for snapshot in map(replace, system_snapshots):
        if snapshot.id in assignments:
            assign_series(snapshot, assignments[snapshot.id])
        if snapshot.manifest.series == current.series and snapshot.manifest.agent in (agent.id, ""):
            history.append(snapshot)
    update_shortfalls(history, {s.id for s in history if s.id in assignments or not s.sequence})
    baselines = select_baselines(history)
    listings = {baseline.id: listing for baseline in baselines if (listing := read_listing(baseline))}
    return SeriesHistory(history, assignments, baselines, listings)

"""Checks the two invariants about last copies: expiry keeps one, and `status` reports it."""

from coldfold.workflows.series_status import OverdueRules
from coldfold.workflows.status import gather_status
from coldfold_storage.runtime import DAY
from tests.simulation.model import require

MAX_AGE_SECONDS = 2 * DAY


def list_history(simulation, state, source):
    """Return the snapshots of `source` in `state` that are not forgotten, in sequence order."""
    expected = simulation.checker.expected
    snapshots = (
        s for s in state.snapshots.values() if expected[s.id].source is source and not s.forgotten_at
    )
    return sorted(snapshots, key=lambda snapshot: snapshot.sequence)


def supersedes(simulation, new, old):
    """Return True if the model allows snapshot `new` to replace `old` as the last copy of their source."""
    if new.manifest_time < old.submit_start_time:
        return False
    is_accepted = any(
        other.accepts_shrink and other.source is old.source and other.manifest_time >= old.submit_start_time
        for other in simulation.checker.expected.values()
    )
    if is_accepted or old.was_forgotten:
        return True
    lost_names = (new.omitted_names & old.file_names) - old.source.list_deleted_names(old.first_version)
    return not lost_names and bool(new.file_names or not old.file_names)


def check_expiry(simulation, old, state):
    """Require that `state` still has a snapshot that replaces `old`, which has expired."""
    expected = simulation.checker.expected
    history = list_history(simulation, state, expected[old.id].source)
    if old.state == "ready" and not old.shortfall:
        is_replaced = any(
            s.state == "ready" and supersedes(simulation, expected[s.id], expected[old.id]) for s in history
        )
    else:
        is_replaced = any(s.is_restorable and s.sequence > old.sequence for s in history)
    require(is_replaced, f"{old.id} was the last backup of its source, and is dropped")


def check_status(simulation):
    """Require that `status` is ok only if every source is protected, and ok if nothing at all is wrong."""
    checker, now = simulation.checker, simulation.scheduler.time
    state, slack_seconds = checker.state, simulation.config.timeouts.clock_skew_seconds
    simulation.observer.runtime.time = now
    is_ok = gather_status(simulation.observer, OverdueRules({"": MAX_AGE_SECONDS})).ok
    simulation.event_counts["status ok" if is_ok else "status alarm"] += 1
    is_healthy = bool(state.snapshots) and all(
        expectation.was_ingested for expectation in checker.expected.values()
    )
    for source in simulation.sources.values():
        count = sum(
            expectation.source is source and expectation.was_ingested
            for expectation in checker.expected.values()
        )
        history = list_history(simulation, state, source)
        finished = [snapshot for snapshot in history if snapshot.is_terminal]
        newest = checker.expected[finished[-1].id] if finished else None
        is_intact = newest and finished[-1].state == "ready" and not newest.omitted_names
        age_seconds = now - min(finished[-1].manifest.created, newest.manifest_time) if newest else 0
        # A series that is named after its sources is monitored from its second snapshot.
        if is_ok and count >= 2:
            complete = [
                checker.expected[s.id] for s in finished[:-1] if s.state == "ready" and not s.shortfall
            ]
            is_complete = is_intact and all(supersedes(simulation, newest, old) for old in complete[-1:])
            require(is_complete, f"status is ok, but {source.name} has no complete newest snapshot")
            max_age_seconds = MAX_AGE_SECONDS + slack_seconds
            require(age_seconds <= max_age_seconds, f"status is ok, but {source.name} is overdue")
        if count:
            is_healthy &= bool(is_intact) and age_seconds < MAX_AGE_SECONDS - slack_seconds
            is_healthy &= all(snapshot.state == "ready" and not snapshot.shortfall for snapshot in history)
    require(is_ok or not is_healthy, "status fails although every source is protected")

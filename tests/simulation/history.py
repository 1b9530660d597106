"""Checks each transition between committed states: which snapshots may be dropped, fail or wait."""

from coldfold_storage.runtime import DAY
from tests.simulation.last_copies import check_expiry
from tests.simulation.model import require


def expand_ranges(ranges):
    return [number for start, end in ranges for number in range(start, end)]


class TransitionChecker:
    def __init__(self, simulation):
        self._simulation, self._timeouts = simulation, simulation.config.timeouts
        # Two clocks may each be wrong by the maximum skew, in opposite directions.
        self._slack_seconds = 2 * self._timeouts.clock_skew_seconds
        self._last_run_time = 0.0

    def check(self, before, after, job, lease_time):
        is_jump = not self._simulation.has_store_clock and lease_time - self._last_run_time > 15 * DAY
        self._last_run_time = lease_time
        for name, old in before.snapshots.items():
            self._simulation.checker.expected[name].has_seen_clock_jump |= is_jump
            if name not in after.snapshots:
                self._check_drop(old, after, job)
        for name, snapshot in after.snapshots.items():
            expected, old = self._simulation.checker.expected[name], before.snapshots.get(name)
            expected.was_ingested = True
            if snapshot.forgotten_by_expiry and not (old and old.forgotten_at):
                self._simulation.event_counts["expired undoably"] += 1
                check_expiry(self._simulation, snapshot, after)
            expected.was_forgotten |= snapshot.forgotten_at is not None
            self._simulation.event_counts["incomplete"] += bool(snapshot.shortfall and not old)
            if snapshot.forgotten_at is None or expected.forgotten is None:
                expected.forgotten = snapshot.forgotten_at and lease_time
            if old is None or old.state != snapshot.state:
                self._simulation.event_counts[snapshot.state] += 1
                self._check_new_state(snapshot, expected)
            if snapshot.state == "uploading":
                self._check_deadline(snapshot, expected, after, job, lease_time)

    def _check_drop(self, old, after, job):
        simulation, expected = self._simulation, self._simulation.checker.expected[old.id]
        simulation.event_counts["dropped"] += 1
        expected.is_dropped = True
        now, expires = simulation.scheduler.time + self._slack_seconds, old.manifest.expires
        require(job == "gc" and not old.held, f"{job} lost snapshot {old.id}")
        if expected.forgotten is not None:
            undo_seconds = 0 if simulation.has_waived_grace else self._timeouts.undo_seconds
            require(now >= expected.forgotten + undo_seconds, f"{old.id} is dropped within its undo period")
        elif old.state != "failed" and (old.is_terminal or not self._may_be_inactive(expected)):
            require(expires is not None and now >= expires, f"{old.id} is dropped before it expired")
            check_expiry(simulation, old, after)
            require(
                not expected.has_seen_clock_jump or simulation.has_waived_grace,
                f"{old.id} expired after a clock jump, and cannot be undone",
            )

    def _check_new_state(self, snapshot, expected):
        name, state, simulation = snapshot.id, snapshot.state, self._simulation
        if expected.was_ready and state != "ready" and not expected.is_dropped:
            contents = simulation.checker.contents.get(name)
            require(
                state == "damaged" and simulation.corrupt_addresses and contents,
                f"{name} was ready, and is {state}",
            )
        elif state == "failed" and snapshot.forgotten_at is None:
            require(self._may_be_inactive(expected), f"{name} failed early: {snapshot.error}")
        elif state == "partial" and not simulation.corrupt_addresses:
            lost = simulation.checker.contents[name].lost
            require(any(map(expected.has_changed, lost)), f"{name} lost {sorted(lost)}, which did not change")
        if expected.was_ready and state == "ready":
            simulation.event_counts["recovered"] += 1
        expected.was_ready |= state == "ready"

    def _may_be_inactive(self, expected):
        age_seconds = self._simulation.scheduler.time + self._slack_seconds - expected.submit_start_time
        return expected.is_dropped or age_seconds >= self._timeouts.inactivity_seconds

    def _check_deadline(self, snapshot, expected, after, job, lease_time):
        """Unless it is overdue, a system waits one deadline for a container, or less for a stalled owner."""
        plans = {container: plan for plan in after.plans for container in expand_ranges(plan.pending)}
        all_awaited = {
            container for part in snapshot.parts for container in expand_ranges(part.awaited_containers)
        }
        owners = {
            container: after.snapshots[plans[container].snapshot_id].uploader_name
            for container in all_awaited
        }
        awaited = {container for container in all_awaited if owners[container] != snapshot.uploader_name}
        if snapshot.uploader_name in after.overdue_uploaders:
            awaited, expected.first_waited = set(), {}
        now, deadline_seconds = self._simulation.scheduler.time, self._timeouts.deadline_seconds
        expected.wait_starts = {container: expected.wait_starts.get(container, now) for container in awaited}
        for container in awaited:
            expected.first_waited.setdefault(owners[container], now)
        if job not in ("dedup", "finalize", "gc") or not awaited:
            return

        if not any(
            other.displacement_count
            for other in after.snapshots.values()
            if other.uploader_name == snapshot.uploader_name
        ):
            fallback_containers = {
                container for part in snapshot.parts for container in expand_ranges(part.fallback_containers)
            }
            for container in awaited - fallback_containers:
                plan = plans[container]
                last_progress = max(plan.planned_at, after.snapshots[plan.snapshot_id].inactivity_start)
                idle_seconds = (
                    lease_time - max(last_progress, expected.wait_starts[container]) - self._slack_seconds
                )
                require(
                    idle_seconds < self._timeouts.stall_seconds, f"{snapshot.id} waits for a stalled owner"
                )

        def is_requested_again(container):
            owner = owners[container]
            since = expected.first_waited[owner]
            is_inactive = (
                owner in after.overdue_uploaders and self._simulation.last_receipt_times.get(owner, 0) < since
            )
            return is_inactive and plans[container].planned_at >= since + deadline_seconds

        waited_seconds = lease_time - min(expected.wait_starts.values()) - self._slack_seconds
        require(waited_seconds < deadline_seconds, f"{snapshot.id} waits too long for a container")
        is_blocked_again = (
            all_awaited == awaited and not snapshot.needs_replanning and all(map(is_requested_again, awaited))
        )
        require(not is_blocked_again, f"{snapshot.id} waits again for a system that missed its deadline")

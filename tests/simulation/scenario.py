"""Derives from a seed the repository's config, the enabled faults, and the schedule of commands."""

import random
import shutil

from coldfold_storage import layout
from coldfold_storage.runtime import DAY, HOUR, MINUTE
from tests.simulation import commands, convergence
from tests.simulation.faults import REQUEST_FAULTS, WRITE_FAULTS, Faults
from tests.simulation.last_copies import check_status
from tests.simulation.policies import HOT_AND_COLD, ONE_CLASS
from tests.simulation.state import SimulationState

STEP_COUNT = 24
ENVIRONMENT_FAULTS = (
    "short pages",
    "duplicate command",
    "clock skew",
    "wrong clock",
    "source change",
    "offline agent",
    "lost state",
    "waived grace",
    "late receipt",
    "missing mount",
    "unreadable file",
    "accepted shrink",
    "second source",
    "shared system name",
    "no store clock",
)
DAMAGE_FAULTS = ("bit flip", "lost index")
ALL_FAULTS = WRITE_FAULTS + REQUEST_FAULTS + ENVIRONMENT_FAULTS + DAMAGE_FAULTS

_FAULT_PROBABILITIES = {
    "stall": 0.75,
    "bit flip": 0.2,
    "lost index": 0.15,
    "second source": 0.25,
    "shared system name": 0.25,
}
"""Injected damage disables the check for false damage reports, so most seeds have none."""
_PAUSES_SECONDS = {0.5: 30, 10 * MINUTE: 45, 13 * HOUR: 8, 27 * HOUR: 11, 8 * DAY: 4, 30 * DAY: 2}
"""Between steps, by weight: the commands overlap, or a heartbeat, deadline, grace or undo period passes."""


class Scenario:
    """One seed. It enables about half of `faults`, so that no fault always masks another."""

    def __init__(self, seed, faults=ALL_FAULTS, required_faults=()):
        self.random = rng = random.Random(f"scenario {seed}")
        self.faults = [fault for fault in faults if rng.random() < _FAULT_PROBABILITIES.get(fault, 0.5)]
        self.faults += required_faults
        self.systems, self.offline_sources = list("abc"[: rng.randint(2, 3)]), []
        extra_sources = {"second source": "a-second", "shared system name": "b-clone"}
        self.systems += [name for fault, name in extra_sources.items() if fault in self.faults]
        self.simulation = SimulationState(
            seed,
            rng.choice((ONE_CLASS, HOT_AND_COLD)),
            self.systems,
            has_store_clock="no store clock" not in self.faults,
            part_blocks=rng.choice((12, 64, 64)),
            bucket_entries=rng.choice((24, 1 << 20, 1 << 20)),
        )
        self.simulation.event_counts.update({*extra_sources, "no store clock"}.intersection(self.faults))
        self._shared_blocks = [rng.randbytes(rng.randint(300, 1500)) for _ in range(6)]

    def run(self):
        """Run the scenario, and return the final SimulationState. Raise InvariantViolation."""
        with self.simulation as simulation:
            for system in self.systems * 3:
                self._change_source(system)
            for _ in range(STEP_COUNT):
                self._run_step()
                check_status(simulation)
            convergence.run_until_converged(simulation, self.offline_sources)
            check_status(simulation)
            convergence.check_garbage_collection(simulation)
            convergence.restore_sample(simulation, 1)
        return simulation

    def _run_step(self):
        rng, simulation = self.random, self.simulation
        system = rng.choice([name for name in self.systems if name not in self.offline_sources])
        if self._should_inject("source change", 0.25):
            self._change_source(system)
        if (
            self._should_inject("lost state", 0.03)
            and not simulation.suspended
            and simulation.scheduler.is_idle
        ):
            self._lose_state(system)
        self._inject_damage()
        command = self._choose_command(system)
        if command.name == "gc" and simulation.checker.contents and rng.random() < 0.4:
            self._start_slow_restore()
        for _ in range(1 + self._should_inject("duplicate command", 0.15)):
            simulation.start(command, self._choose_faults(command), self._choose_skew())
        if (
            len(self.systems) - len(self.offline_sources) > 1
            and command.name == "submit"
            and self._should_inject("offline agent", 0.25)
        ):
            agent_id = simulation.sources[system].agent_id
            names = [name for name, source in simulation.sources.items() if source.agent_id == agent_id]
            self.offline_sources += (
                names if len(self.offline_sources) + len(names) < len(self.systems) else []
            )
        (pause_seconds,) = rng.choices(list(_PAUSES_SECONDS), list(_PAUSES_SECONDS.values()))
        simulation.scheduler.run_for(pause_seconds * (rng.random() if pause_seconds < 1 else 1))
        if simulation.suspended and rng.random() < 0.2:
            simulation.resume_process(rng.randrange(len(simulation.suspended)), rng.random())

    def _inject_damage(self):
        simulation, checker = self.simulation, self.simulation.checker
        used = sorted({address for contents in checker.contents.values() for address in contents.addresses})
        if used and self._should_inject("bit flip", 0.15):
            simulation.corrupt_block(self.random.choice(used))
        if checker.state.index.files and self._should_inject("lost index", 0.08):
            simulation.lose_object(self.random.choice(checker.state.index.files).key)

    def _start_slow_restore(self):
        """The newest snapshot is the likeliest to outlive a BatchGC that moves its blocks."""
        snapshots = [
            self.simulation.checker.state.snapshots[name] for name in self.simulation.checker.contents
        ]
        newest = max(snapshots, key=lambda snapshot: snapshot.manifest.created)
        faults = Faults(
            at_request={self.random.randrange(7, 13): "stall" if "stall" in self.faults else "slow"}
        )
        self.simulation.start(
            commands.restore(self.simulation.checker.expected[newest.id].source.name, newest.id), faults
        )

    def _choose_command(self, system):
        """Weighted towards what has work to do, so that a short run gets far."""
        rng, state = self.random, self.simulation.checker.state
        prefixes = {key.partition("/")[0] + "/" for key in self.simulation.bucket.objects}
        pending_sources = convergence.list_pending_sources(self.simulation, self.offline_sources)
        is_planning_due = layout.SUBMITS in prefixes or any(
            s.needs_replanning for s in state.snapshots.values()
        )
        snapshot = rng.choice(list(state.snapshots.values()) or [None])
        wait_seconds = rng.choice((0, 10 * MINUTE))
        options = {
            "keep": rng.choice(("1h", "3d", "400d", "forever")),
            "restores_per_year": rng.choice((0, 0, 2000)),
            "stage": rng.random() < 0.15,
            "stage_recent": rng.random() < 0.3,
            "accept_shrink": self._should_inject("accepted shrink", 0.1),
        }
        grace_seconds = 0 if self._should_inject("waived grace", 0.6) else None
        choices = [
            (4 if len(state.snapshots) < 4 else 2, commands.submit(system, **options)),
            (0.4, commands.backup(system, **options)),
            (5 if is_planning_due else 0.3, commands.dedup(wait_seconds)),
            (6 if pending_sources else 0.1, commands.upload(rng.choice(pending_sources or [system]))),
            (5 if layout.RECEIPTS in prefixes else 0.5, commands.finalize(wait_seconds)),
        ]
        needs_repair = any(file.key in self.simulation.lost_keys for file in state.index.files)
        has_undetected_damage = any(
            state.snapshots[name].state == "ready" and contents.addresses & self.simulation.corrupt_addresses
            for name, contents in self.simulation.checker.contents.items()
        )
        depth = rng.choice(("structure", "checksums", "data"))
        if snapshot:
            choices += [
                (8 if has_undetected_damage else 0.8, commands.check(depth, wait_seconds)),
                (10 if needs_repair else 0.2, commands.repair(wait_seconds)),
                (2.5, commands.gc(wait_seconds, grace_seconds)),
                (1.5, commands.forget(snapshot.id, wait_seconds)),
                (1 if snapshot.forgotten_at else 0, commands.undo(snapshot.id, wait_seconds)),
                (0.3, commands.hold(snapshot.id, wait_seconds, held=not snapshot.held)),
                (
                    3 * snapshot.is_restorable,
                    commands.restore(self.simulation.checker.expected[snapshot.id].source.name, snapshot.id),
                ),
            ]
        (command,) = rng.choices([choice for _, choice in choices], [weight for weight, _ in choices])
        if command.name in ("submit", "backup") and self.simulation.checker.expected:
            self._change_source(system, only_if_finished="source change" not in self.faults)
            self._make_data_unavailable(self.simulation.sources[system])
        return command

    def _make_data_unavailable(self, source):
        """Make data unavailable that a snapshot contains, which must not let that snapshot expire."""
        if not any(
            expectation.source is source and expectation.was_ready
            for expectation in self.simulation.checker.expected.values()
        ):
            return
        if source.files and self._should_inject("missing mount", 0.4):
            source.unmount()
            self.simulation.log(source.name, "IS UNMOUNTED")
        elif source.files and not source.unreadable_paths and self._should_inject("unreadable file", 0.4):
            source.make_unreadable(self.random.choice(sorted(source.files)))
            self.simulation.log(source.name, "HAS AN UNREADABLE FILE")

    def _choose_faults(self, command):
        rng, faults = self.random, Faults()
        requests, writes = {"gc": (70, 25), "backup": (90, 40), "dedup": (40, 20), "finalize": (30, 15)}.get(
            command.name, (18, 5)
        )
        for fault in self.faults:
            if fault in WRITE_FAULTS and rng.random() < (0.08 if fault.startswith("crash") else 0.2):
                faults.at_write[rng.randrange(writes)] = fault
            elif fault in REQUEST_FAULTS and rng.random() < {"stall": 0.25, "outage": 0.03}.get(fault, 0.08):
                faults.at_request[rng.randrange(requests)] = fault
        if self._should_inject("short pages", 0.5):
            faults.page_keys = rng.choice((1, 3, 7))
        if command.name == "upload" and self._should_inject("late receipt", 0.3):
            faults.receipt_delay_seconds = rng.choice((30 * HOUR, 3 * DAY, 16 * DAY))
        return faults

    def _choose_skew(self):
        if self._should_inject("wrong clock", 0.08):
            return self.random.choice((-40, -9, 2, 16, 500)) * DAY
        return self.random.uniform(-25, 25) * MINUTE if self._should_inject("clock skew", 0.5) else 0.0

    def _change_source(self, system, only_if_finished=False):
        rng, source = self.random, self.simulation.sources[system]
        state = self.simulation.checker.state
        if source.is_unmounted:
            if rng.random() < 0.3:
                source.remount()
            return
        name = rng.choice("wxyz")
        if only_if_finished and any(
            s.system == source.system and not s.is_terminal for s in state.snapshots.values()
        ):
            name = f"new{len(source.versions)}"
        blocks = rng.choices(
            [*self._shared_blocks, rng.randbytes(900), rng.randbytes(900)], k=rng.randint(0, 3)
        )
        is_removed = name in source.files and len(source.files) > 1 and rng.random() < 0.3
        source.change(name, None if is_removed else b"".join(blocks))
        self.simulation.log(system, "REMOVES" if is_removed else "WRITES", name)

    def _lose_state(self, system):
        shutil.rmtree(
            self.simulation.get_state_directory(self.simulation.sources[system]), ignore_errors=True
        )

    def _should_inject(self, fault, probability):
        is_injected = fault in self.faults and self.random.random() < probability
        self.simulation.event_counts[fault] += is_injected
        return is_injected


def format_trace(trace):
    return "\n".join(f"{seconds:14.3f}  {' '.join(words)}" for seconds, *words in trace)

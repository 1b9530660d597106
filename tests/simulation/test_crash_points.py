"""One fixed sequence of commands, with a crash before and after every single write of every command."""

import random

import pytest

from coldfold_common.errors import ColdfoldError
from coldfold_storage.runtime import DAY, HOUR
from coldfold_storage.store.memory import MemoryStore
from tests.harness import Fleet
from tests.runtimes import ManualRuntime
from tests.simulation import commands, convergence
from tests.simulation.faults import Faults
from tests.simulation.model import InvariantViolation
from tests.simulation.policies import ONE_CLASS
from tests.simulation.state import SimulationState

SHARED, OLD, NEW = (random.Random(seed).randbytes(1200) for seed in range(3))


def iter_commands(simulation):
    """Yield each command with its name. Every job waits until the lease of a crashed one expires."""
    a, b = simulation.sources["a"], simulation.sources["b"]
    for source, name, content in ((a, "old", OLD), (a, "shared", SHARED), (b, "shared", SHARED)):
        source.change(name, content)
    yield "submit", commands.submit("b")
    yield "staged submit", commands.submit("a", stage=True)
    yield "dedup", commands.dedup(HOUR)
    yield "upload", commands.upload("a")
    yield "finalize", commands.finalize(HOUR)
    first = [
        snapshot.id for snapshot in simulation.checker.state.snapshots.values() if snapshot.system == "a"
    ]
    a.change("old", None)
    a.change("new", NEW)
    yield "backup", commands.backup("a")
    yield "hold", commands.hold(first[0], HOUR, held=False)
    for name in first:
        yield "forget", commands.forget(name, HOUR)
    simulation.scheduler.run_for(8 * DAY)
    yield "gc", commands.gc(HOUR)
    assert simulation.event_counts["containers_rewritten"]
    simulation.scheduler.run_for(2 * DAY)
    yield "deletion", commands.finalize(HOUR)
    simulation.lose_object(simulation.checker.state.index.files[0].key)
    yield "repair", commands.repair(HOUR)
    newest = max(simulation.checker.state.snapshots.values(), key=lambda snapshot: snapshot.manifest.created)
    simulation.corrupt_block(min(simulation.checker.contents[newest.id].addresses))
    yield "check", commands.check("checksums", HOUR)


def run_with_faults(crashing_command, faults):
    """Run the sequence up to `crashing_command`, and return True if one of `faults` was injected."""
    with SimulationState(0, ONE_CLASS, "ab") as simulation:
        for name, command in iter_commands(simulation):
            if name == crashing_command and not simulation.run(command, faults).injected_faults:
                return False
            simulation.run(command)
            if name == crashing_command:
                break
        if simulation.corrupt_addresses:
            simulation.run(commands.backup("a"))
        convergence.run_until_converged(simulation)
        assert {snapshot.state for snapshot in simulation.checker.state.snapshots.values()} == {"ready"}
        convergence.check_garbage_collection(simulation)
        simulation.corrupt_addresses.clear()
        convergence.restore_sample(simulation, 1)
    return True


@pytest.mark.parametrize(
    "crashing_command",
    [
        *("submit", "staged submit", "dedup", "upload", "finalize", "backup", "hold", "forget"),
        *("gc", "deletion", "repair", "check"),
    ],
)
@pytest.mark.parametrize("crash", ["crash before", "crash after"])
def test_a_crash_at_any_write_loses_nothing_and_a_rerun_works(crashing_command, crash):
    write_index = 0
    try:
        while run_with_faults(crashing_command, Faults(at_write={write_index: crash})):
            write_index += 1
    except InvariantViolation as error:
        pytest.fail(f"{crash} write {write_index}: {error}")
    assert write_index >= 2


class _CrashingStore(MemoryStore):
    writes_left = float("inf")

    def create(self, *arguments):
        self._count_write()
        super().create(*arguments)

    def delete(self, keys):
        self._count_write()
        super().delete(keys)

    def _count_write(self):
        self.writes_left -= 1
        if self.writes_left < 0:
            raise ColdfoldError("killed")


def test_init_can_be_run_again_after_a_crash_at_any_write(tmp_path):
    for writes in range(100):
        store = _CrashingStore(ManualRuntime())
        store.writes_left = writes
        try:
            Fleet(tmp_path, store)
        except ColdfoldError:
            store.writes_left = float("inf")
            system = (
                Fleet(tmp_path, store, ManualRuntime(writes + 1), tiny=True)
                .add_system("a")
                .write_files({"f": NEW})
            )
            assert system.restore_and_read(system.backup()) == {"f": NEW}
        else:
            break
    assert 5 < writes < 99

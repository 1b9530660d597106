"""The state of one simulation: a bucket, its sources, and the processes that run against it."""

import errno
import os
import random
import re
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

from msgspec.structs import replace

from coldfold.workflows.init import init_repository, make_config
from coldfold_agent.agent import Agent
from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_common.errors import BusyError, ColdfoldError, TransientError
from coldfold_storage.addresses import get_container_id, get_slot_index
from coldfold_storage.config import ChunkSizes
from coldfold_storage.repository import open_repository
from coldfold_storage.store.memory import MemoryStore
from coldfold_storage.timeouts import Timeouts
from tests.harness import FAST_KDF, PASSPHRASE, TINY_CHUNKING
from tests.runtimes import NEW_YEAR_2027, ManualRuntime
from tests.simulation.faults import Faults, FaultyStore
from tests.simulation.invariants import InvariantChecker
from tests.simulation.model import InvariantViolation, Source, require
from tests.simulation.scheduler import Process, ProcessKilled, Scheduler
from tests.simulation.stubs import apply_stubs

_TMPFS_DIRECTORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
_MAX_EVENTS = 50_000


class SimulationState:
    """Use it in a `with` block. Keywords replace fields of the Config."""

    def __init__(self, seed, policy, systems, has_store_clock=True, **config):
        """`systems` are the names of the sources. Without `has_store_clock`, the bucket is a directory."""
        self.has_store_clock, self._location = (
            has_store_clock,
            "s3://simulated" if has_store_clock else "memory",
        )
        self.random, self.policy, self._systems = random.Random(seed), policy, systems
        self.scheduler = Scheduler()
        self.bucket = MemoryStore(self.scheduler)
        runtime = ManualRuntime(seed)
        self.config = replace(
            make_config(runtime, policy, ChunkSizes(), Timeouts()), chunking=TINY_CHUNKING, **config
        )
        self.observer = repository = open_repository(self._location, runtime, self.bucket, self.config)
        init_repository(repository, PASSPHRASE, FAST_KDF)
        self.checker = InvariantChecker(self, UnlockedKeys(repository, PASSPHRASE))
        self.trace, self.event_counts = [], Counter()
        self.has_faults, self.has_waived_grace = True, False
        self.corrupt_addresses = set()
        """Addresses whose stored bytes were damaged."""
        self.lost_keys = set()
        self.last_receipt_times = {}
        self.suspended = []
        self._process_count = 0

    def __enter__(self):
        self._resources = resources = ExitStack()
        self.directory = Path(resources.enter_context(tempfile.TemporaryDirectory(dir=_TMPFS_DIRECTORY)))
        self.sources = {name: Source(self.directory / name, self.scheduler) for name in self._systems}
        resources.enter_context(apply_stubs())
        resources.enter_context(patch.object(os, "open", partial(self._open_if_readable, os.open)))
        return self

    def _open_if_readable(self, real_open, path, *arguments, **options):
        if any(path in source.unreadable_paths for source in self.sources.values()):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, *arguments, **options)

    def get_state_directory(self, source):
        return self.directory / "state" / source.agent_id

    def __exit__(self, *_):
        with self._resources:
            for process, task in self.suspended:
                process.is_alive = False
                self.scheduler.wake(task, 0)
            self.scheduler.abort()

    def log(self, *words):
        require(len(self.trace) < _MAX_EVENTS, f"{words[0]} does not terminate")
        self.trace.append((self.scheduler.time - NEW_YEAR_2027, *words))

    def record_event(self, process_name, event):
        self.event_counts[event] += 1
        self.log(process_name, event.upper())

    def suspend_process(self, process):
        """Suspend `process`, including its heartbeat, until `resume_process`."""
        process.is_suspended = True
        self.scheduler.suspend(lambda task: self.suspended.append((process, task)))
        process.is_suspended = False

    def resume_process(self, index, after_seconds):
        self.scheduler.wake(self.suspended.pop(index)[1], after_seconds)

    def corrupt_block(self, address):
        """Flip a bit in a stored block. The model keeps the original content."""
        reader = self.checker.reader
        reader.read_block(address)
        table = reader.get_slot_table(get_container_id(address))
        stored = self.bucket.objects[table.container_key]
        data = bytearray(stored.data)
        data[table.offsets[get_slot_index(address)] + 20] ^= address not in self.corrupt_addresses
        self.bucket.objects[table.container_key] = stored._replace(data=bytes(data))
        self.corrupt_addresses.add(address)
        self.log(table.container_key, "HAS A FLIPPED BIT")

    def lose_object(self, key):
        self.bucket.delete([key])
        self.lost_keys.add(key)
        self.log(key, "IS LOST")

    def start(self, command, faults=None, skew_seconds=0.0):
        """Start `command` in a new process, and return that process's FaultyStore."""
        self._process_count += 1
        name = " ".join(filter(None, (f"{command.name}#{self._process_count}", command.system)))
        source = self.sources.get(command.system)
        process = Process(
            self.scheduler,
            name,
            self.random.getrandbits(64),
            system=source and source.system,
            runs_jobs=command.runs_jobs,
            skew_seconds=skew_seconds,
        )
        if source:
            process.source, process.first_version = source, len(source.versions) - 1
        store = FaultyStore(self, process, faults or Faults())
        self.event_counts[command.name] += 1
        self.log(name, "STARTS", f"with its clock off by {skew_seconds:.0f} s" if skew_seconds else "")
        self.scheduler.start(lambda: self._run_process(command, process, store))
        return store

    def run(self, command, faults=None):
        store = self.start(command, faults)
        self.scheduler.run_until_idle()
        return store

    def _run_process(self, command, process, store):
        try:
            target = repository = open_repository(self._location, process, store)
            if command.system:
                source, keys = process.source, UnlockedKeys(repository, PASSPHRASE)
                state_directory = self.get_state_directory(source)
                target = Agent(repository, keys, source.system, state_directory, id=source.agent_id)
            command.run(self, target)
            self.log(process.name, "ENDS")
        except ProcessKilled:
            self.log(process.name, "DIES")
        except ColdfoldError as error:
            self.log(process.name, "FAILS", re.sub(r" on .* \(process \d+\)", "", str(error)))
            if not self._is_expected_error(error, process, store):
                raise InvariantViolation(f"{process.name} fails without cause: {error}") from error
        except Exception as error:
            raise InvariantViolation(f"{process.name} ends in a traceback: {error!r}") from error
        finally:
            process.is_alive = False

    def _is_expected_error(self, error, process, store):
        if "took over" in str(error):
            self.event_counts["fenced"] += 1
        if "clock is" in str(error):
            self.event_counts["clock refused"] += 1
            return (
                abs(process.skew_seconds) > self.config.timeouts.clock_skew_seconds / 2
                or "stall" in store.injected_faults
            )
        if isinstance(error, TransientError):
            return "outage" in store.injected_faults
        if "stalled for weeks" in str(error):
            return "stall" in store.injected_faults
        if "is no longer there" in str(error):
            return "stall" in store.injected_faults or self.has_waived_grace
        return isinstance(error, BusyError) or any(key in str(error) for key in self.lost_keys)

    def require_no_false_damage(self, process, problems):
        require(
            self.corrupt_addresses or self.lost_keys or not problems,
            f"{process.name} reports damage where there is none: {problems}",
        )

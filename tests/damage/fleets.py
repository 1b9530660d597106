"""Builds small repositories that tests copy and damage."""

import copy
import dataclasses
import random
import re
import tempfile
from pathlib import Path

import numpy as np

from coldfold.workflows.check import CheckRequest, run_check
from coldfold.workflows.jobs import run_and_store_report
from coldfold.workflows.repair import open_damaged_repository, repair_repository
from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.listing.reader import Listing
from coldfold_agent.restore.recipe import RecipeReader
from coldfold_agent.restore.request import RestoreRequest
from coldfold_agent.restore.restore import restore_snapshot
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.gc.batch import run_batch_gc
from coldfold_jobs.retention import forget_snapshots
from coldfold_storage import layout
from coldfold_storage.agent_reports import AgentReport
from coldfold_storage.commits import read_newest_commit
from coldfold_storage.repository import open_repository
from coldfold_storage.runtime import DAY
from coldfold_storage.state import read_state
from coldfold_storage.store.memory import MemoryStore
from tests.harness import PASSPHRASE, Fleet, read_files


def make_noise(seed, size_bytes=3000):
    return random.Random(seed).randbytes(size_bytes)


class RecordingStore:
    """Records the requests to a store, and calls a test's hooks around them."""

    def __init__(self, inner):
        self.inner, self.requests = inner, []
        self.before, self.after_get = lambda operation, key: None, lambda key, data: data

    def __getattr__(self, operation):
        def request(key, *arguments):
            self.requests.append((operation, key))
            self.before(operation, key)
            result = getattr(self.inner, operation)(key, *arguments)
            return self.after_get(key, result) if operation == "get" else result

        return request


class DamageableFleet(Fleet):
    """A fleet whose objects a test can damage. `expected` has the files of each snapshot, by id."""

    def __init__(self, directory, **options):
        super().__init__(directory, **{"tiny": True, **options})
        self.store = self.store or self.repository.store
        self.engine, self.expected, self.state_dir = LocalEngine(self.runtime), {}, self.directory / "state"

    def add_system(self, name, repository=None):
        system = super().add_system(name, repository)
        system.agent = dataclasses.replace(system.agent, state_dir=self.state_dir)
        return system

    def copy(self, wrap=lambda store: store):
        """Copy the store. The source directories are shared, so the copy must not change them."""
        fleet = copy.copy(self)
        fleet.state_dir = Path(tempfile.mkdtemp(dir=self.directory))
        fleet.runtime, fleet.expected = copy.deepcopy(self.runtime), dict(self.expected)
        fleet.store, fleet.engine = MemoryStore(fleet.runtime), LocalEngine(fleet.runtime)
        fleet.store.objects.update(self.store.objects)
        fleet.recorder = wrap(fleet.store)
        fleet.repository = open_repository("memory", fleet.runtime, fleet.recorder)
        return fleet

    def open_unwrapped(self):
        """Return a fleet on the same store, without the wrapper from `copy`."""
        fleet = copy.copy(self)
        fleet.repository = open_repository("memory", self.runtime, self.store)
        return fleet

    def complete_uploads(self):
        self.dedup()
        for name in sorted({s.system for s in self.list_snapshots() if not s.is_terminal}):
            self.add_system(name).upload()
        self.finalize()

    def locate_file(self, name, file):
        """Return the key of the container with the file's first block, and an offset inside that block."""
        snapshot = self.get_snapshot(name)
        entries = Listing(UnlockedKeys(self.repository, PASSPHRASE), snapshot.manifest).iter_entries()
        entry = next(entry for entry in entries if entry.path.endswith(b"/" + file.encode()))
        located = RecipeReader(self.repository, snapshot).locate_blocks(np.array([entry.first_block]))
        ((key, _),) = located.containers.values()
        return key, int(located.starts[0]) + 20

    def submit(self, name, files=None, **options):
        system = self.add_system(name).write_files(files or {})
        snapshot = system.submit(**options)
        self.expected[snapshot] = system.read_files()
        return snapshot

    def backup(self, name, files=None, **options):
        system = self.add_system(name).write_files(files or {})
        snapshot = system.backup(**options)
        self.expected[snapshot] = system.read_files()
        return snapshot

    def forget(self, *names):
        forget_snapshots(self.repository, lambda snapshots: [s for s in snapshots if s.id in names])
        for name in names:
            del self.expected[name]

    def gc(self, grace_seconds=0):
        return run_batch_gc(self.repository, self.engine, grace_seconds=grace_seconds)

    def check(self, depth="structure", *, key=False, **options):
        keys = UnlockedKeys(self.repository, PASSPHRASE) if key or depth == "data" else None
        return run_check(self.repository, self.engine, CheckRequest(depth, **options), lambda: keys)

    def repair(self, **options):
        return repair_repository(self.repository, self.engine, **options)

    def reopen(self):
        self.repository = open_damaged_repository("memory", self.runtime, self.store)

    def read_state(self):
        return read_state(self.store, read_newest_commit(self.store))

    def get_states(self):
        return {snapshot.id: snapshot.state for snapshot in self.list_snapshots()}

    def list_keys(self, *prefixes):
        return [info.key for prefix in prefixes for info in self.store.list(prefix)]

    def overwrite(self, key, data):
        self.store.objects[key] = self.store.objects[key]._replace(data=bytes(data))

    def flip_bit(self, key, offset=None):
        data = bytearray(self.store.get(key))
        data[len(data) // 2 if offset is None else offset] ^= 0x10
        self.overwrite(key, data)

    def remove_objects(self, *keys):
        """Delete the objects, and return a mapping that `store.objects.update` puts back."""
        return {key: self.store.objects.pop(key) for key in keys}

    def restore(self, name):
        """Return the restored files, after verifying their content, and the names of the omitted ones."""
        snapshot = self.get_snapshot(name)
        system = self.add_system(snapshot.system)
        with tempfile.TemporaryDirectory(dir=self.directory) as target:
            report = restore_snapshot(system.agent, snapshot, RestoreRequest(Path(target), flush=False))
            files = read_files(Path(target + str(system.source)))
        assert files.items() <= self.expected[name].items()
        assert bool(report.omitted) == (files != self.expected[name])
        return files, sorted(self.expected[name].keys() - files.keys())

    def assert_intact(self):
        assert self.get_states() == dict.fromkeys(self.expected, "ready")
        for name in self.expected:
            assert self.restore(name)[1] == []
        report = self.check("data")
        assert (report.damage, report.affected, report.warnings) == ([], [], [])


def build_two_system_fleet(directory, **options):
    """Return the fleet and its snapshots. Only the file `shared` is in both."""
    fleet = DamageableFleet(directory, **options)
    nas = fleet.backup("nas", {"shared": make_noise(1, 9000), "own": make_noise(2, 9000)})
    web = fleet.backup("web", {"shared": make_noise(1, 9000), "site": make_noise(3, 9000)})
    return fleet, nas, web


def build_fleet_with_every_kind(directory):
    """Return a fleet after a BatchGC, with uploads and submits in progress."""
    fleet = DamageableFleet(directory, bucket_entries=128)
    old = fleet.backup("nas", {f"f{n}": make_noise(n, 1000) for n in range(12)})
    fleet.backup("nas", {f"f{n}": None for n in range(12) if n % 4})
    fleet.backup("web", {"shared": make_noise(0, 1000), "site": make_noise(20, 5000)})
    fleet.forget(old)
    fleet.runtime.sleep(8 * DAY)
    run_and_store_report(fleet.repository, lambda: fleet.gc(None))
    fleet.submit("db", {"dump": make_noise(21, 5000)})
    fleet.submit("mail", {"box": make_noise(22, 2000)})
    fleet.dedup()
    fleet.add_system("db").upload()
    fleet.submit("lab", {"data": make_noise(23, 1000)})
    fleet.store.create(f"{layout.make_heartbeat_prefix(1)}1", b"")
    fleet.store.create(f"{layout.make_probe_prefix('nas')}1", b"probe")
    AgentReport("a1").write(fleet.store, layout.make_agent_report_key("nas", "a1", 1))
    return fleet


def get_key_kind(key):
    """Return `key` with placeholders for its system and numbers."""
    key = re.sub(r"^(submits|recipes|listings|receipts|probes|data|agents)/[a-z]+/", r"\1/SYSTEM/", key)
    key = re.sub(r"^reports/.*", "reports/N", key)
    return re.sub(r"\b[0-9a-f]*[0-9][0-9a-f]*\b|\b[a-f]{3}$", "N", key)

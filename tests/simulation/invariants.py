"""Observes every request, and checks the invariants whenever a commit or a deletion could violate one."""

from collections import defaultdict

from coldfold_common.errors import DamageError
from coldfold_storage import layout
from coldfold_storage.addresses import get_first_address
from coldfold_storage.catalogue import Catalogue, read_root
from coldfold_storage.commits import FIRST_COMMIT, Commit
from coldfold_storage.intervals import Intervals
from coldfold_storage.plans import UploadPlan
from coldfold_storage.state import RepositoryState, read_state
from coldfold_storage.tables.containers import read_containers
from tests.simulation.history import TransitionChecker, expand_ranges
from tests.simulation.model import ExpectedSnapshot, InvariantViolation, require
from tests.simulation.reader import SnapshotReader


class InvariantChecker:
    def __init__(self, simulation, keys):
        self._simulation, self._bucket, self._repository = simulation, simulation.bucket, keys.repository
        self.reader, self._history = SnapshotReader(keys), TransitionChecker(simulation)
        self.commit, self.state = FIRST_COMMIT, RepositoryState()
        self.expected = {}
        self.contents = {}
        """By id, the contents of every restorable snapshot."""
        self.ever_lost_names = defaultdict(set)
        self.confirmed, self.pending = set(), set()
        self._planned, self._ever_confirmed, self._table_files, self._last_read_versions = {}, set(), {}, {}
        self._lease_time = 0.0

    def before_read(self, process, key):
        # `check` and `repair` read containers, and the wrapped keyring for its checksum.
        if process.system is None and not process.name.startswith(("check", "repair")):
            require(not key.startswith(layout.KEYS), f"{process.name} reads a key: {key}")
            if key.startswith(layout.DATA) and key != layout.DATA:
                require(process.name.startswith("gc"), f"{process.name} reads {key}")
        if not process.runs_jobs:
            is_table = key.startswith(layout.TABLES) or "/ledger-" in key
            require(not is_table, f"{process.name} opens a table: {key}")

    def before_create(self, process, key, data, storage_class):
        if not process.runs_jobs:
            allowed_prefixes = tuple(f"{prefix}{process.system}/" for prefix in layout.AGENT_PREFIXES)
            require(key.startswith(allowed_prefixes), f"{process.name} writes outside its prefixes: {key}")
        if not key.startswith(layout.DATA):
            require(storage_class is None, f"{key} is not hot")
        elif not key.startswith(f"{layout.DATA}{layout.GC_UPLOADER}/"):
            planned, stored = self._planned.get(layout.parse_container_id(key)), self._bucket.objects.get(key)
            require(planned, f"{key} was never planned")
            require(
                storage_class == self._simulation.policy.get_class_label(planned.tier),
                f"{key} has the wrong class",
            )
            require(not stored or stored.modified >= process.started, f"{key} is uploaded again")

    def before_delete(self, process, keys):
        require(process.runs_jobs, f"{process.name} deletes {keys}")
        require(not any(key.startswith((layout.COMMITS, layout.KEYS)) for key in keys), f"{keys} are deleted")

    def after_delete(self, keys):
        self._check_needed_objects_exist()

    def after_create(self, process, key):
        if layout.parse_container_id(key) not in self.confirmed:
            self.reader.invalidate_cache(key)
        if key.startswith(layout.SUBMITS):
            source = process.source
            versions = source.versions[process.first_version :]
            expected = ExpectedSnapshot(
                source,
                process.first_version,
                versions,
                process.started,
                self._simulation.scheduler.time,
                process.accepts_shrink,
            )
            self.expected.setdefault(layout.parse_submit_key(key)[1], expected)
        elif key.startswith(layout.RECEIPTS):
            self._simulation.last_receipt_times[f"{process.system}/{process.source.agent_id}"] = (
                self._simulation.scheduler.time
            )
        elif key.startswith(layout.COMMITS):
            before, self.commit = self.commit, Commit.read(self._bucket, key)
            require(self.commit.number == before.number + 1, "the commit log has a gap")
            if self.commit.lease_owner:
                self._lease_time = self.commit.time - process.skew_seconds
            if self.commit.state_key != before.state_key:
                try:
                    self._check_commit()
                except DamageError as error:
                    raise InvariantViolation(
                        f"commit {self.commit.number} cannot be read: {error}"
                    ) from error

    def _check_commit(self):
        before, self.state = self.state, read_state(self._bucket, self.commit)
        catalogues = read_root(self._bucket, self.commit).catalogues.values()
        catalogue_snapshots = {
            s.id: s for key in catalogues for s in Catalogue.read(self._bucket, key).snapshots
        }
        require(
            catalogue_snapshots == self.state.snapshots, "the catalogues differ from the repository state"
        )
        self._check_containers()
        self._check_new_plans()
        self._check_snapshots()
        self._check_needed_objects_exist()
        self._history.check(before, self.state, self.commit.job, self._lease_time)

    def _check_containers(self):
        for file in self.state.containers_table.files:
            if file not in self._table_files:
                rows = read_containers(self._repository, [file])
                self._table_files[file] = dict(zip(rows.ids.tolist(), rows.uploaders, strict=True))
        table = {
            c: uploader
            for file in self.state.containers_table.files
            for c, uploader in self._table_files[file].items()
        }
        for container in table.keys() - self.confirmed:
            is_awaited = container in self.pending or table[container] == layout.GC_UPLOADER
            is_new = container not in self._ever_confirmed
            require(is_awaited and is_new, f"container {container:x} is confirmed after it was abandoned")
        self.confirmed = set(table)
        self._ever_confirmed |= self.confirmed
        self.pending = {container for plan in self.state.plans for container in expand_ranges(plan.pending)}

    def _check_new_plans(self):
        """Require that a block is planned only if no copy in an equally hot class is stored or pending."""
        plans = [plan for plan in self.state.plans if plan.pending[0][0] not in self._planned]
        if not plans:
            return
        damaged = set(Intervals.from_ranges(self.state.damaged_slots).to_points().tolist())
        copies = [
            (table.tier, fingerprint)
            for table in map(self.reader.get_slot_table, self.confirmed)
            for slot, fingerprint in enumerate(table.fingerprints.tolist())
            if table.sizes[slot] and get_first_address(table.container_id) + slot not in damaged
        ]
        for planned in map(self._planned.get, self.pending & self._planned.keys()):
            copies += ((planned.tier, fingerprint) for fingerprint in planned.fingerprints.tolist())
        hottest = {fingerprint: tier for tier, fingerprint in sorted(copies, reverse=True)}
        for plan in plans:
            for planned in UploadPlan.read(self._bucket, plan.key).iter_containers():
                require(planned.container_id not in self._ever_confirmed, "a container's id is used again")
                self._planned[planned.container_id] = planned
                for fingerprint in planned.fingerprints.tolist():
                    require(planned.tier < hottest.get(fingerprint, 127), "a block is to be uploaded twice")
                    if fingerprint in hottest:
                        self._simulation.event_counts["hotter copy"] += 1
                    hottest[fingerprint] = -1

    def _check_snapshots(self):
        restorable = {
            name: snapshot for name, snapshot in self.state.snapshots.items() if snapshot.is_restorable
        }
        self.contents = {name: contents for name, contents in self.contents.items() if name in restorable}
        for name, snapshot in restorable.items():
            if self._last_read_versions.get(name) != (snapshot.state, snapshot.parts):
                self._last_read_versions[name] = snapshot.state, snapshot.parts
                self.contents[name] = contents = self.reader.read_contents(snapshot, self.pending)
                self.ever_lost_names[name] |= contents.lost
                self.expected[name].file_names = frozenset((*contents.files, *contents.lost))
                self.expected[name].omitted_names = contents.omitted
                self.expected[name].compare(name, contents.files, contents.lost)
                require(snapshot.state != "ready" or not contents.lost, f"{name} is ready, but lacks blocks")

    def _check_needed_objects_exist(self):
        stored = self._bucket.objects.keys()
        for name, contents in self.contents.items():
            if not contents.keys <= stored:
                raise InvariantViolation(
                    f"{name} no longer restores: {min(contents.keys - stored)} is missing"
                )
        if self.commit.state_key:
            missing_keys = {
                self.commit.root_key,
                self.commit.state_key,
                *self.state.iter_referenced_keys(),
            } - stored
            missing_keys -= self._simulation.lost_keys
            require(not missing_keys, f"the newest commit needs {sorted(missing_keys)}, which are missing")

"""Publishes a changed repository state: first its metadata objects, then the commit, then the Delta logs."""

from collections import defaultdict

import msgspec

from coldfold_storage import layout
from coldfold_storage.catalogue import Catalogue, CatalogueRoot
from coldfold_storage.envelope import compute_checksum
from coldfold_storage.lease import Lease
from coldfold_storage.repository import Repository
from coldfold_storage.series import update_records
from coldfold_storage.state import RepositoryState, TableFile, TableState
from coldfold_storage.store.base import Bytes, get_stored_size
from coldfold_storage.tables import containers, delta, index, snapshots

_SCHEMAS = {"index": index.SCHEMA, "containers": containers.SCHEMA, "snapshots": snapshots.SCHEMA}


def build_catalogues(state: RepositoryState) -> dict[str, Catalogue]:
    """Return the catalogue of each system, by system name."""
    catalogues: dict[str, Catalogue] = defaultdict(Catalogue)
    for snapshot in state.snapshots.values():
        catalogues[snapshot.system].snapshots.append(snapshot)
    for plan in state.plans:
        catalogues[state.snapshots[plan.snapshot_id].system].plans.append(plan)
    for record in state.series:
        catalogues[record.system].series.append(record)
    return dict(catalogues)


def has_later_log(repository: Repository, state: RepositoryState) -> bool:
    """Return True if a Delta log is ahead of `state`, which proves that a later commit was made."""

    def exists(key: str) -> bool:
        return get_stored_size(repository.store, key) is not None

    keys = (delta.make_log_keys(name, table.version + 1)[0] for name, table in state.get_tables().items())
    return any(list(repository.runtime.map(exists, keys)))


class StatePublisher:
    """Writes the commit of one run. Construct it before `state` is changed."""

    def __init__(self, repository: Repository, lease: Lease, state: RepositoryState) -> None:
        self.repository, self.lease, self.state = repository, lease, state
        self._objects: dict[str, Bytes] = {}
        self._logs: dict[str, Bytes] = {}
        self._previous_files = {name: table.files for name, table in self.state.get_tables().items()}
        # A state of 0.1.0 has no records, and this run may drop the last snapshot of a series.
        self._recorded_ids = set(self.state.snapshots)
        self.record_series()

    def record_series(self) -> None:
        """Add the snapshots that this run has ingested to the records of their series."""
        state = self.state
        state.replace_series(update_records(state.series, state.snapshots.values(), self._recorded_ids))
        self._recorded_ids = set(state.snapshots)

    def make_key(self, kind: str) -> str:
        """Return a new key for an object of this run."""
        return layout.make_run_object_key(
            self.lease.commit.number, kind, self.repository.runtime.generate_name()
        )

    def derive_views(self, *, renew_logs: bool = False) -> None:
        """Derive the catalogues, the snapshots table and the Delta logs. `renew_logs` forces new logs."""
        self.record_series()
        self._derive_catalogues()
        self._derive_snapshots_table()
        for name, table in self.state.get_tables().items():
            previous = self._previous_files[name]
            if renew_logs or table.files != previous or table.version < 0:
                version = table.version + 1
                self._previous_files[name] = table.files
                logs = delta.build_log_objects(
                    self.repository.config.id,
                    name,
                    _SCHEMAS[name],
                    TableState(table.files, version),
                    previous,
                    self.lease.commit.time,
                )
                table.record_log_entry(version, map(compute_checksum, logs.values()))
                self._logs |= logs

    def commit(self, next_container_id: int) -> None:
        """Write the state and its derived objects, and then end the lease with a commit."""
        root_key, state_key = self.make_key("root"), self.make_key("ledger")
        root = CatalogueRoot({system: key for system, (key, _) in self.state.catalogues.items()})
        self._write_objects(
            self._objects | {root_key: root.encode(root_key), state_key: self.state.encode(state_key)}
        )
        self.lease.publish(root_key, state_key, next_container_id)

    def write_logs(self) -> None:
        """Write the Delta logs. Call it only after `commit`, so that a fenced run writes none."""
        self._write_objects(self._logs)

    def _write_objects(self, objects: dict[str, Bytes]) -> None:
        list(self.repository.runtime.map(lambda item: self.repository.store.create(*item), objects.items()))

    def _derive_catalogues(self) -> None:
        entries = {}
        for system, catalogue in build_catalogues(self.state).items():
            checksum = compute_checksum(msgspec.msgpack.encode(catalogue))
            key, previous_checksum = self.state.catalogues.get(system, ("", None))
            if checksum != previous_checksum:
                key = self.make_key("catalogue")
                self._objects[key] = catalogue.encode(key)
            entries[system] = key, checksum
        self.state.replace_catalogues(entries)

    def _derive_snapshots_table(self) -> None:
        table, data = self.state.snapshots_table, snapshots.encode_snapshots(self.state.snapshots.values())
        checksum = compute_checksum(data)
        if [file.checksum for file in table.files] != [checksum]:
            attempt = self.repository.runtime.generate_name()
            key = layout.make_table_file_key("snapshots", self.lease.commit.number, attempt)
            self._objects[key] = data
            table.replace_files([TableFile(key, len(data), len(self.state.snapshots), checksum)])

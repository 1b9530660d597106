"""The structural check of one committed state. It reads hot metadata and object lists, and writes nothing."""

from contextlib import suppress

import numpy as np

from coldfold_common.errors import DamageError, NotFoundError
from coldfold_jobs.check import commit_log
from coldfold_jobs.check.commit_log import CommitFinder, find_newest_readable_commit
from coldfold_jobs.check.containers import cross_check_containers
from coldfold_jobs.check.findings import CheckFindings, Inspection, record_damage
from coldfold_jobs.engines.base import Engine
from coldfold_jobs.inventory import find_listing_size_errors, iter_listing_parts, list_sizes
from coldfold_storage import layout
from coldfold_storage.agent_reports import read_agent_report, select_newest_keys
from coldfold_storage.catalogue import Catalogue, read_root, read_submitted_snapshot
from coldfold_storage.commits import Commit
from coldfold_storage.config import read_config
from coldfold_storage.envelope import compute_checksum, make_corruption_error
from coldfold_storage.intervals import Intervals
from coldfold_storage.plans import Receipt
from coldfold_storage.publishing import build_catalogues
from coldfold_storage.repository import Repository
from coldfold_storage.state import DeletionList, RepositoryState, read_state
from coldfold_storage.store.base import AccessDeniedError, Store
from coldfold_storage.tables.containers import ContainerColumns, read_containers
from coldfold_storage.tables.delta import make_log_keys
from coldfold_storage.tables.parquet import read_table_file

_INDEX_PREFIX = layout.make_table_prefix("index")


def inspect_newest_commit(
    repository: Repository, engine: Engine, find_commit: CommitFinder = find_newest_readable_commit
) -> Inspection:
    """Check the newest state, and start over if a concurrent job has deleted objects that it referenced."""
    while True:
        findings = CheckFindings()
        commit = find_commit(repository, findings)
        try:
            inspection = inspect_commit(repository, engine, commit, findings)
        except DamageError:
            if commit_log.find_newest_listed_number(repository.store) <= commit.number:
                raise
            continue
        if not (findings.damage or findings.warnings) or not _is_outdated(repository, inspection):
            return inspection


def inspect_commit(
    repository: Repository, engine: Engine, commit: Commit, findings: CheckFindings
) -> Inspection:
    """Check every metadata object of `commit`, and add the results to `findings`."""
    store = repository.store
    state = _load_state(repository, commit, findings)
    is_reconstructed = commit.state_key in findings.damage
    _check_config(repository, findings)
    commit_log.check_recent_commits(repository, commit, findings)
    _check_catalogues(repository, commit, state, findings)
    _check_snapshots_table_and_logs(store, state, findings)
    _check_agent_objects(repository, findings)
    listed_sizes = list_sizes(store, layout.LISTINGS)
    for snapshot in state.snapshots.values():
        for key, error in find_listing_size_errors(store, snapshot, listed_sizes).items():
            findings.record_fault(snapshot.id, key, error)

    tables = []
    for file in state.containers_table.files:
        with record_damage(findings.damage, file.key):
            tables.append(read_containers(repository, [file]))
    is_table_complete = not is_reconstructed and len(tables) == len(state.containers_table.files)
    containers = ContainerColumns.concatenate(tables)
    inspection = Inspection(commit, state, containers, findings, is_reconstructed, is_table_complete)
    scheduled_ids = _read_scheduled_container_ids(store, state, findings)
    findings.merge(cross_check_containers(repository, engine, inspection, scheduled_ids))
    if any(file.key in findings.damage for file in state.index.files):
        findings.is_index_inconsistent = True
    elif findings.is_index_inconsistent and is_table_complete:
        findings.damage[_INDEX_PREFIX] = "the index does not agree with the slot tables"
    inspection.containers = findings.correct_rows(containers)
    return inspection


def get_config_keys(repository: Repository) -> tuple[str, str]:
    """Return the keys of the config and of its replica."""
    return layout.CONFIG, layout.make_config_copy_key(repository.config.id)


def _load_state(repository: Repository, commit: Commit, findings: CheckFindings) -> RepositoryState:
    state_key = commit.state_key or ""
    with record_damage(findings.damage, state_key):
        return read_state(repository.store, commit)
    try:
        return commit_log.reconstruct_state(repository, commit)
    except DamageError as error:
        raise DamageError(
            f"{findings.damage[state_key]}, and {error}: "
            "put one of them back, or run `coldfold repair --roll-back`"
        ) from error


def _check_config(repository: Repository, findings: CheckFindings) -> None:
    expected_id = repository.config.id
    for key in get_config_keys(repository):
        try:
            if (actual_id := read_config(repository.store, key).id) != expected_id:
                raise make_corruption_error(key, f"its repository id is {actual_id}, expected {expected_id}")
        except DamageError as error:
            findings.damage[key] = str(error)
        except AccessDeniedError as error:
            findings.warnings[key] = str(error)


def _check_catalogues(
    repository: Repository, commit: Commit, state: RepositoryState, findings: CheckFindings
) -> None:
    store, expected = repository.store, build_catalogues(state)
    keys = {system: key for system, (key, _) in state.catalogues.items()}
    if commit.root_key:
        with record_damage(findings.damage, commit.root_key):
            actual_keys = read_root(store, commit).catalogues
            for system in sorted({*actual_keys, *keys, *expected}):
                actual_key, expected_key = actual_keys.get(system), keys.get(system)
                if actual_key != expected_key or (system in keys) != (system in expected):
                    cause = f"its catalogue for {system} is {actual_key}, and the state's is {expected_key}"
                    raise make_corruption_error(commit.root_key, cause)

    def check_catalogue(system: str) -> None:
        with record_damage(findings.damage, keys[system]):
            if Catalogue.read(store, keys[system]) != expected.get(system):
                cause = f"its content differs from what {commit.state_key} records for {system}"
                raise make_corruption_error(keys[system], cause)

    list(repository.runtime.map(check_catalogue, keys))


def _check_snapshots_table_and_logs(store: Store, state: RepositoryState, findings: CheckFindings) -> None:
    for file in state.snapshots_table.files:
        with record_damage(findings.damage, file.key):
            read_table_file(store, file)
    for name, table in state.get_tables().items():
        for key, expected in zip(make_log_keys(name, table.version), table.log_checksums, strict=False):
            try:
                if (actual := compute_checksum(store.get(key, 0, RepositoryState.max_bytes))) != expected:
                    cause = f"its checksum is {actual:016x}, expected {expected:016x}"
                    findings.damage[key] = str(make_corruption_error(key, cause))
            except NotFoundError as error:
                findings.warnings[key] = f"{error}; only queries of the table need it"


def _check_agent_objects(repository: Repository, findings: CheckFindings) -> None:
    """Check the pending manifests and receipts, and each agent's newest report."""
    store = repository.store

    def check_object(key: str) -> None:
        if key.startswith(layout.RECEIPTS):
            # A concurrent job deletes the receipts that it has ingested.
            with record_damage(findings.damage, key), suppress(NotFoundError):
                Receipt.read(store, key)
        elif key.startswith(layout.AGENTS):
            # An IAM policy of 0.1.0 denies this read, which `status` reports.
            with record_damage(findings.damage, key), suppress(NotFoundError, AccessDeniedError):
                read_agent_report(store, key)
        elif (snapshot := read_submitted_snapshot(store, key)) and snapshot.error:
            findings.damage[key] = snapshot.error

    keys = [info.key for prefix in (layout.SUBMITS, layout.RECEIPTS) for info in store.list(prefix)]
    keys += select_newest_keys(store.list(layout.AGENTS))
    list(repository.runtime.map(check_object, keys, workers=4))


def _read_scheduled_container_ids(store: Store, state: RepositoryState, findings: CheckFindings) -> Intervals:
    """Check the deletion lists, and return the ids of the containers that are scheduled for deletion."""
    ids: list[int | None] = []
    for deletion in state.pending_deletions:
        with record_damage(findings.damage, deletion.list_key):
            ids += map(layout.parse_container_id, DeletionList.read(store, deletion.list_key).keys)
    return Intervals.from_points([container_id for container_id in ids if container_id is not None])


def _is_outdated(repository: Repository, inspection: Inspection) -> bool:
    """Return True if a newer state exists that does not reference one of the damaged objects.

    Keys are never reused, so an object that both states reference must have existed throughout the check.
    """
    newest = find_newest_readable_commit(repository, CheckFindings())
    if newest.number == inspection.commit.number or newest.state_key == inspection.commit.state_key:
        return False
    findings = inspection.findings
    # All other warnings concern objects that each commit creates or deletes.
    findings.warnings = {k: v for k, v in findings.warnings.items() if k.startswith(layout.CONFIG)}
    try:
        state = read_state(repository.store, newest)
        files = (file for file in state.containers_table.files if file.key not in findings.damage)
        current_ids = np.append(read_containers(repository, files).ids, list(findings.corrected_rows))
    except DamageError:
        return True
    removed_ids = set(np.setdiff1d(inspection.containers.ids, current_ids).tolist())
    referenced_keys = {
        _INDEX_PREFIX,
        *state.iter_referenced_keys(),
        *(key for name, table in state.get_tables().items() for key in make_log_keys(name, table.version)),
        *(part.key for part in iter_listing_parts(state.snapshots.values())),
    }
    return any(
        layout.parse_container_id(key) in removed_ids
        or (key.startswith((layout.RUNS, layout.TABLES, layout.LISTINGS)) and key not in referenced_keys)
        for key in findings.damage
    )

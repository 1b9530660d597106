"""The sweep phase: schedules the deletion of every object that the next commit does not reference.

The store is listed under the lease and before the commit. If a newer run has written anything, this run
is fenced, its commit fails, and nothing is scheduled. This run's lease fences older runs.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import batched

from coldfold_jobs.run import JobRun
from coldfold_storage import layout
from coldfold_storage.agent_reports import select_newest_keys
from coldfold_storage.state import DeletionList, PendingDeletion
from coldfold_storage.store.base import ObjectInfo
from coldfold_storage.tables.delta import make_log_keys, parse_log_version

MAX_KEYS_PER_LIST = 100_000
_PREFIXES = (
    *(layout.RUNS, layout.TABLES, layout.HEARTBEATS, layout.REPORTS, layout.PROBES),
    *(layout.RECIPES, layout.LISTINGS, layout.AGENTS),
)


def sweep_objects(run: JobRun, dead_containers: list[ObjectInfo], dropped: Collection[str]) -> None:
    """Schedule `dead_containers`, obsolete metadata and the objects of `dropped` snapshots for deletion.

    It must be the last step of the run, because it derives the views that the commit references.
    """
    state, store, runtime = run.state, run.repository.store, run.repository.runtime
    listings = runtime.map(lambda prefix: list(store.list(prefix)), _PREFIXES)
    listed = dict(zip(_PREFIXES, listings, strict=True))
    present = {info.key for info in listed[layout.TABLES]}
    are_logs_complete = all(
        present.issuperset(make_log_keys(name, table.version)) for name, table in state.get_tables().items()
    )
    run.publisher.derive_views(renew_logs=not are_logs_complete)

    dropped_ids = {*dropped, *state.get_dropped_snapshot_ids()}
    garbage = [
        *dead_containers,
        *_iter_obsolete_metadata(run, listed),
        *_iter_obsolete_submits(run, listed[layout.RECIPES] + listed[layout.LISTINGS], dropped_ids),
    ]
    key_lists = runtime.map(lambda deletion: deletion.read_keys(store), state.pending_deletions)
    scheduled_keys = {key for keys in key_lists for key in keys}
    _schedule_deletions(run, [info for info in garbage if info.key not in scheduled_keys], tuple(dropped))


def _iter_obsolete_metadata(run: JobRun, listed: dict[str, list[ObjectInfo]]) -> Iterator[ObjectInfo]:
    state, timeouts, now = run.state, run.repository.timeouts, run.now
    referenced_keys = set(state.iter_referenced_keys())
    heartbeat_prefix = layout.make_heartbeat_prefix(run.number)
    for info in listed[layout.RUNS] + listed[layout.TABLES] + listed[layout.HEARTBEATS]:
        writer_number = layout.parse_run_number(info.key)
        is_referenced = info.key in referenced_keys or info.key.startswith(heartbeat_prefix)
        if writer_number is not None and writer_number <= run.number and not is_referenced:
            yield info
    for name, table in state.get_tables().items():
        prefix = layout.make_table_prefix(name)
        for info in listed[layout.TABLES]:
            version = parse_log_version(info.key) if info.key.startswith(prefix) else None
            if version is not None and version < table.version:
                yield info
    report_seconds = timeouts.report_seconds if run.grace_seconds is None else run.grace_seconds
    yield from (info for info in listed[layout.REPORTS] if now - info.modified >= report_seconds)
    yield from (info for info in listed[layout.PROBES] if now - info.modified >= timeouts.grace_seconds)
    newest_reports = set(select_newest_keys(listed[layout.AGENTS]))
    yield from (info for info in listed[layout.AGENTS] if info.key not in newest_reports)


def _iter_obsolete_submits(
    run: JobRun, infos: list[ObjectInfo], dropped_ids: set[str]
) -> Iterator[ObjectInfo]:
    """Yield the unprocessed recipes of finished snapshots, and all objects of dropped or abandoned ones."""
    state = run.state
    by_submit: dict[tuple[str, str], list[ObjectInfo]] = defaultdict(list)
    for info in infos:
        if submit := layout.parse_submit_key(info.key):
            by_submit[submit].append(info)
    announced = set(map(layout.parse_submit_key, run.inputs.manifests))
    # `grace_seconds` does not shorten this timeout, because the submit may still be running.
    idle_before = run.now - run.repository.timeouts.abandoned_submit_seconds
    for (system, snapshot_id), objects in by_submit.items():
        snapshot = state.snapshots.get(snapshot_id)
        if snapshot and snapshot.system == system:
            if snapshot.is_terminal:
                yield from (info for info in objects if info.key.startswith(layout.RECIPES))
        elif snapshot_id in dropped_ids:
            yield from objects
        elif system in run.inputs.deferred_counts:
            continue  # Its manifest may be among those that this run has not listed.
        elif (system, snapshot_id) not in announced and max(info.modified for info in objects) <= idle_before:
            if state.abandon_submit(snapshot_id):
                run.report.add_count("abandoned_submits")
            yield from objects


def _schedule_deletions(run: JobRun, infos: list[ObjectInfo], dropped: tuple[str, ...]) -> None:
    grace_seconds = run.repository.timeouts.grace_seconds if run.grace_seconds is None else run.grace_seconds
    for chunk in batched(infos, MAX_KEYS_PER_LIST, strict=False):
        key = run.make_key("condemned")
        DeletionList([info.key for info in chunk]).write(run.repository.store, key)
        size_bytes = sum(info.size_bytes for info in chunk)
        run.state.schedule_deletion(
            PendingDeletion(key, run.repository.runtime.now(), grace_seconds, size_bytes, dropped)
        )
    run.report.add_count("objects_condemned", len(infos))

"""Adds stored containers to the fingerprint index from their slot tables."""

from collections.abc import Iterator, Sequence

from coldfold_jobs.engines.base import Engine, Message, Pipeline, ToDriver
from coldfold_jobs.engines.routing import filter_by_type, group_by_weight
from coldfold_jobs.index import BucketFiles, IndexView, choose_bucket_bits, make_index_entries
from coldfold_jobs.run import JobRun
from coldfold_storage.containers import read_slot_table
from coldfold_storage.intervals import Intervals
from coldfold_storage.plans import UploadPlan
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import OpenPlan
from coldfold_storage.tables.containers import ContainerColumns
from coldfold_storage.tables.index import IndexEntries

MAX_TASK_SLOTS = 1 << 19
MAX_TASK_CONTAINERS = 4096

type _Source = list[int] | OpenPlan | None
"""Container ids, an upload plan, or None for the task that triggers every bucket of a rewrite."""


def index_containers(
    run: JobRun,
    engine: Engine,
    containers: ContainerColumns,
    *,
    rewrite: bool,
    plans: Sequence[OpenPlan] = (),
) -> None:
    """Add `containers` and `plans` to the index. With `rewrite`, compact every bucket into one valid run."""
    if not rewrite and not len(containers.ids):
        return
    index, bucket_entries = run.state.index, run.repository.config.bucket_entries
    slot_counts = dict(zip(containers.ids.tolist(), containers.slot_counts.tolist(), strict=True))
    bits = choose_bucket_bits(index.row_count + sum(slot_counts.values()), bucket_entries)
    view = IndexView(index, bits, run.number, rewrite=rewrite)
    groups = group_by_weight(slot_counts, slot_counts.__getitem__, MAX_TASK_SLOTS, MAX_TASK_CONTAINERS)
    sources: list[_Source] = [*groups, *plans, None]
    damaged = Intervals.from_ranges(run.state.damaged_slots)
    pipeline = Pipeline.from_inputs(sources).add_stage(_route_entries, (view, damaged))
    written = pipeline.add_stage(_write_bucket, view, view.bucket_count).run(run.repository, engine)
    view.update_state(index, written)


def _route_entries(
    context: tuple[IndexView, Intervals], repository: Repository, _: int, sources: Sequence[_Source]
) -> Iterator[Message[IndexEntries | None]]:
    (view, damaged), (source,) = context, sources

    def read_entries(container_id: int) -> IndexEntries:
        table = read_slot_table(repository.store, container_id)
        entries = make_index_entries(table)
        return entries.filter((table.sizes > 0) & ~damaged.contains(entries.addresses))

    if isinstance(source, OpenPlan):
        planned = UploadPlan.read(repository.store, source.key).iter_containers()
        entries = IndexEntries.concatenate([make_index_entries(container) for container in planned])
        is_pending = Intervals.from_ranges(source.pending).to_addresses().contains(entries.addresses)
        yield from view.route_entries(entries.filter(is_pending))
    elif source is not None:
        entries = IndexEntries.concatenate(list(repository.runtime.map(read_entries, source)))
        yield from view.route_entries(entries)
    elif view.rewrites_all:
        yield from ((bucket, None) for bucket in range(view.bucket_count))


def _write_bucket(
    view: IndexView, repository: Repository, bucket: int, payloads: Sequence[IndexEntries | None]
) -> Iterator[ToDriver[BucketFiles]]:
    yield ToDriver(view.write_bucket(repository, bucket, filter_by_type(IndexEntries, payloads)))

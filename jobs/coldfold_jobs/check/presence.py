"""Finds missing and resized containers among those that given snapshots use, from object lists."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial

from coldfold_common.errors import DamageError
from coldfold_jobs.engines.base import Engine
from coldfold_jobs.inventory import list_containers, match_listing
from coldfold_jobs.run import JobRun
from coldfold_storage import layout
from coldfold_storage.intervals import Intervals
from coldfold_storage.recipes import ProcessedRecipe
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import Snapshot
from coldfold_storage.state import RepositoryState
from coldfold_storage.store.base import KEYS_PER_REQUEST
from coldfold_storage.tables.containers import ContainerColumns, read_containers
lazy from coldfold_jobs.check.invalidation import invalidate_slots
lazy from coldfold_jobs.check.scrub import ScrubOptions, read_actual_sizes, scrub_containers


def find_mismatched_containers(
    repository: Repository, state: RepositoryState, snapshots: Iterable[Snapshot]
) -> ContainerColumns:
    """Return the confirmed containers of `snapshots` that are not listed with their recorded size.

    Raise DamageError if a recipe or the containers table is unreadable.
    """
    store, runtime = repository.store, repository.runtime

    def read_container_ids(recipe_key: str) -> Intervals:
        return ProcessedRecipe.read(store, recipe_key).get_stored_addresses().to_container_ids()

    recipe_keys = [part.key for s in snapshots for part in s.parts] if state.containers_table.files else []
    used_ids = Intervals.union(runtime.map(read_container_ids, recipe_keys)) - state.get_pending_containers()
    if not used_ids:
        return ContainerColumns.from_rows([])
    confirmed = read_containers(repository, state.containers_table.files)
    used = confirmed.select(used_ids.contains(confirmed.ids))
    listed = runtime.map(partial(list_containers, store), _choose_prefixes(used, confirmed))
    return used.select(~match_listing(used, ContainerColumns.concatenate(listed)))


def invalidate_mismatched_containers(run: JobRun, engine: Engine, snapshots: Iterable[Snapshot]) -> None:
    """Invalidate the unreadable slots of the missing and resized containers that `snapshots` use.

    The object list only selects candidates. A slot is invalidated if it fails two reads.
    """
    repository, state = run.repository, run.state
    try:
        candidates = find_mismatched_containers(repository, state, snapshots)
    except DamageError as error:
        run.report.record_problem(f"the stored containers were not verified: {error}; run `coldfold repair`")
        return
    if not len(candidates.ids):
        return
    findings = scrub_containers(repository, engine, candidates, ScrubOptions.from_state(state))
    for message in findings.damage.values():
        run.report.record_problem(f"{message}; its blocks are uploaded again if the source has them")
    for message in findings.read_errors.values():
        run.report.record_problem(message)
    if findings.unreadable_slots:
        invalidate_slots(run, engine, findings.unreadable_slots, findings.undecryptable_slots)
    findings.corrected_rows = read_actual_sizes(repository.store, candidates, findings)
    if findings.corrected_rows:
        containers = read_containers(repository, state.containers_table.files)
        run.replace_containers_table(findings.correct_rows(containers))


def _choose_prefixes(used: ContainerColumns, confirmed: ContainerColumns) -> list[str]:
    """Return the prefixes to list: for each uploader, the id prefixes of `used` or its whole prefix.

    Ids are sparse, so an old snapshot series can span more id prefixes than the whole prefix has pages.
    """
    id_prefixes: dict[str, set[str]] = defaultdict(set)
    for row in used.iter_rows():
        key = layout.make_container_key(row.uploader, row.id)
        id_prefixes[row.uploader].add(key[: key.rindex("/") + 1])
    container_counts = Counter(confirmed.uploaders.tolist())
    prefixes: list[str] = []
    for uploader, used_prefixes in id_prefixes.items():
        page_count = -(-container_counts[uploader] // KEYS_PER_REQUEST)
        is_cheaper = len(used_prefixes) <= page_count
        prefixes += sorted(used_prefixes) if is_cheaper else [f"{layout.DATA}{uploader}/"]
    return prefixes

"""Checks the commit log, and finds the newest usable commit and state if some of it is damaged."""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from msgspec.structs import replace

from coldfold_common.errors import DamageError
from coldfold_jobs.check.findings import CheckFindings
from coldfold_jobs.inventory import iter_container_batches
from coldfold_storage import layout
from coldfold_storage.addresses import get_container_id
from coldfold_storage.catalogue import Catalogue, read_root
from coldfold_storage.commits import Commit, find_newest_commit_number
from coldfold_storage.lease import MAX_CONTAINERS_WRITTEN
from coldfold_storage.publishing import has_later_log
from coldfold_storage.repository import Repository
from coldfold_storage.state import RepositoryState, read_state
from coldfold_storage.store.base import Store

RECENT_COMMIT_COUNT = 64
"""Older commits are never read again, and no stalled job is likely to publish under their numbers."""
ROLLBACK_KEY = "state"
"""The key in `CheckFindings.damage` which reports that the newest state was skipped."""

type CommitFinder = Callable[[Repository, CheckFindings], Commit]


def find_newest_readable_commit(repository: Repository, findings: CheckFindings) -> Commit:
    """Return the newest commit. If it is damaged or missing, record that and reconstruct it."""
    store = repository.store
    while True:
        listed_number = find_newest_listed_number(store)
        key = layout.make_commit_key(max(listed_number, 0))
        try:
            commit = Commit.read(store, key)
            if not _has_successor(repository, commit):
                return commit
            key = layout.make_commit_key(listed_number + 1)
            message = f"{key}, a commit newer than any in the log, is missing from the repository"
        except DamageError as error:
            message = str(error)
        if find_newest_listed_number(store) == listed_number:
            findings.damage[key] = message
            return _reconstruct_commit(store, max(listed_number, 0))


def find_newest_intact_commit(repository: Repository, findings: CheckFindings) -> Commit:
    """Return the newest commit, pointed at the newest state that can be read or reconstructed.

    Raise DamageError if that state precedes a BatchGC, which may have deleted objects that it needs.
    """
    newest = commit = find_newest_readable_commit(repository, findings)
    while not _has_usable_state(repository, commit):
        run_number = layout.parse_run_number(commit.state_key or "") or 0
        # The commit that acquired the lease points at the state from which its run started.
        commit = Commit.read(repository.store, layout.make_commit_key(run_number))
        if commit.job == "gc" or (layout.parse_run_number(commit.state_key or "") or -1) >= run_number:
            raise DamageError(
                f"cannot roll back past run {run_number}, which may have deleted data: "
                f"put {layout.RUNS}{run_number:012d}/ back from a copy or an earlier version"
            )
        findings.damage[ROLLBACK_KEY] = f"what was committed from run {run_number} on is lost"
    return replace(newest, root_key=commit.root_key, state_key=commit.state_key)


def find_newest_listed_number(store: Store) -> int:
    """Return the number of the newest listed commit, or -1 if the log is empty."""
    try:
        return find_newest_commit_number(store)
    except DamageError:
        return -1


def check_recent_commits(repository: Repository, newest: Commit, findings: CheckFindings) -> None:
    """Record the unreadable commits since the last repair, up to `RECENT_COMMIT_COUNT` commits back."""

    def read_commit(key: str) -> Commit | DamageError:
        try:
            return Commit.read(repository.store, key)
        except DamageError as error:
            return error

    keys = list(map(layout.make_commit_key, range(newest.number, -1, -1)[:RECENT_COMMIT_COUNT]))
    for key, result in zip(keys, list(repository.runtime.map(read_commit, keys)), strict=True):
        if isinstance(result, DamageError):
            findings.damage.setdefault(key, str(result))
        elif result.job == "repair":
            return


def reconstruct_state(repository: Repository, commit: Commit) -> RepositoryState:
    """Derive a state from the catalogues of `commit`.

    It has no tables, and no pending deletions: the next BatchGC finds the garbage again.
    """
    store = repository.store
    keys = read_root(store, commit).catalogues
    catalogues = list(repository.runtime.map(lambda key: Catalogue.read(store, key), keys.values()))
    return RepositoryState(
        snapshots={snapshot.id: snapshot for catalogue in catalogues for snapshot in catalogue.snapshots},
        plans=[plan for catalogue in catalogues for plan in catalogue.plans],
        series=[record for catalogue in catalogues for record in catalogue.series],
        catalogues={system: (key, 0) for system, key in keys.items()},
    )


def _has_usable_state(repository: Repository, commit: Commit) -> bool:
    with suppress(DamageError):
        read_state(repository.store, commit)
        return True
    with suppress(DamageError):
        reconstruct_state(repository, commit)
        return True
    return False


def _has_successor(repository: Repository, commit: Commit) -> bool:
    """Return True if run objects or Delta logs prove that a commit after `commit` existed."""
    keys = [info.key for info in repository.store.list(layout.RUNS)]
    if any((layout.parse_run_number(key) or 0) > commit.number for key in keys):
        return True
    try:
        return has_later_log(repository, read_state(repository.store, commit))
    except DamageError:
        # A state that this commit's own run wrote is better than one reconstructed from older catalogues.
        return any(key.startswith(layout.make_run_object_key(commit.number, "ledger", "")) for key in keys)


def _reconstruct_commit(store: Store, min_number: int) -> Commit:
    """Return a replacement for the newest commit, which points at the last state that any run wrote.

    That run started from the newest published state, and may not have published its own. But it wrote its
    data first, and nothing was published since, so publishing its state is safe.
    """
    keys = (info.key for info in store.list(layout.RUNS))
    run_objects = [(run, key) for key in keys if (run := layout.parse_run_number(key))]
    states = [(run, key) for run, key in run_objects if "/root-" in key or "/ledger-" in key]
    readable = _read_newest_readable_commit(store)
    # The newest run would publish under the next number, so a lease with that number fences it.
    number = max([min_number, *(run for run, _ in run_objects)])
    commit = Commit(number, root_key=readable.root_key, state_key=readable.state_key)
    if states and (last_run := max(states)[0]) >= (layout.parse_run_number(readable.state_key or "") or 0):
        commit.root_key, commit.state_key = (
            next((key for run, key in states if run == last_run and f"/{kind}-" in key), None)
            or layout.make_run_object_key(last_run, kind, "lost")
            for kind in ("root", "ledger")
        )
    elif not commit.state_key and any(store.list(layout.SLOTS)):
        raise DamageError(f"the commit log and {layout.RUNS} are lost: put them back from a copy")
    max_id = max(readable.next_container_id, _find_max_container_id(store, commit))
    commit.next_container_id = max_id + 2 * MAX_CONTAINERS_WRITTEN
    return commit


def _read_newest_readable_commit(store: Store) -> Commit:
    for info in islice(store.list(layout.COMMITS), RECENT_COMMIT_COUNT):
        with suppress(DamageError):
            return Commit.read(store, info.key)
    return Commit(0)


def _find_max_container_id(store: Store, commit: Commit) -> int:
    """Return an upper bound of the container ids that are stored, pending or invalid in the index."""
    bounds = [0]
    for prefix in (layout.DATA, layout.SLOTS):
        bounds += (int(ids.max()) for _, ids in iter_container_batches(store, prefix))
    with suppress(DamageError):
        state = read_state(store, commit)
        bounds += state.get_pending_containers().ends[-1:].tolist()
        bounds += (get_container_id(end) for _, end in state.index.invalid_addresses[-1:])
    return max(bounds)

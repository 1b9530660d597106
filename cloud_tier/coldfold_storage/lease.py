"""Lets one job run at a time: a job acquires the lease with commit N+1 and publishes with commit N+2.

A takeover creates N+2 first, so the old run can never publish, however long it stalls.
"""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from coldfold_common.errors import AlreadyExistsError, BusyError, ColdfoldError, NotFoundError
from coldfold_storage import layout
from coldfold_storage.commits import Commit, LeaseOwner, find_newest_commit_number, read_newest_commit
from coldfold_storage.repository import Repository
from coldfold_storage.store.base import Store

MAX_CONTAINERS_WRITTEN = 1 << 24
"""The maximum for one run. After a run that does not publish, this many container ids are skipped."""
MAX_POLL_SECONDS = 4.0


class Lease:
    """The exclusive right to publish the commit after `commit`. It writes heartbeats until it is closed."""

    def __init__(self, repository: Repository, commit: Commit) -> None:
        self._repository = repository
        self.commit = commit
        self._heartbeat_keys: list[str] = []
        self._stop_heartbeat = repository.runtime.run_periodically(
            self._write_heartbeat, repository.timeouts.heartbeat_seconds
        )
        self._is_open = True

    def publish(self, root_key: str | None, state_key: str | None, next_container_id: int) -> None:
        """End the lease with a commit. Raise BusyError if another job has taken over."""
        final_commit = replace(
            self.commit,
            lease_owner=None,
            root_key=root_key,
            state_key=state_key,
            next_container_id=next_container_id,
        )
        published = _append_commit(self._repository, final_commit)
        self._is_open = False
        if not published:
            raise self._make_takeover_error()

    def check_held(self) -> None:
        """Raise BusyError if another job has taken over."""
        if find_newest_commit_number(self._repository.store) != self.commit.number:
            self._is_open = False
            raise self._make_takeover_error()

    def close(self) -> None:
        """Release the lease if nothing was published. If that fails, the lease expires with its heartbeat."""
        self._stop_heartbeat()
        with suppress(ColdfoldError, OSError):
            if self._is_open:
                next_container_id = self.commit.next_container_id + MAX_CONTAINERS_WRITTEN
                self.publish(self.commit.root_key, self.commit.state_key, next_container_id)
            if self._heartbeat_keys:
                self._repository.store.delete(self._heartbeat_keys)

    def _make_takeover_error(self) -> BusyError:
        return BusyError(f"another job took over while this {self.commit.job} stalled, so it changed nothing")

    def _write_heartbeat(self) -> None:
        key = f"{layout.make_heartbeat_prefix(self.commit.number)}{int(self._repository.runtime.now())}"
        # A missed heartbeat risks only a takeover, which is safe.
        with suppress(ColdfoldError, OSError):
            self._repository.store.create(key, b"")
            self._heartbeat_keys.append(key)


def acquire_lease[Inputs](
    repository: Repository,
    job: str,
    wait_seconds: float,
    find_work: Callable[[Commit], Inputs | None],
    read_commit: Callable[[Store], Commit] = read_newest_commit,
) -> tuple[Lease, Inputs] | None:
    """Acquire the lease on the commit that `find_work` examined, and return it with that function's result.

    If `find_work` returns None, nothing is written. Raise BusyError after `wait_seconds`.
    """
    runtime, store = repository.runtime, repository.store
    deadline, poll_seconds = runtime.now() + wait_seconds, 0.1
    while True:
        newest = read_commit(store)
        if newest.lease_owner and is_lease_owner_alive(repository, newest, newest.lease_owner):
            if runtime.now() >= deadline:
                raise BusyError(
                    f"the repository is busy: {newest.job} is running on {newest.lease_owner.host} "
                    f"(process {newest.lease_owner.pid}); try again later"
                )
            runtime.sleep(poll_seconds)
            poll_seconds = min(2 * poll_seconds, MAX_POLL_SECONDS)
            continue
        try:
            inputs = find_work(newest)
        except NotFoundError:
            if find_newest_commit_number(store) == newest.number:
                raise
            continue
        if inputs is None:
            return None
        next_container_id = newest.next_container_id + (MAX_CONTAINERS_WRITTEN if newest.lease_owner else 0)
        commit = _append_commit(
            repository,
            replace(newest, job=job, lease_owner=_get_current_process(), next_container_id=next_container_id),
        )
        if commit:
            return Lease(repository, commit), inputs


def _append_commit(repository: Repository, previous: Commit) -> Commit | None:
    """Write `previous` under the next commit number. Return None if another job has taken that number."""
    runtime = repository.runtime
    commit = replace(
        previous, number=previous.number + 1, write_id=runtime.generate_name(), time=runtime.now()
    )
    try:
        commit.write(repository.store, layout.make_commit_key(commit.number))
    except AlreadyExistsError:
        return None
    return commit


def _get_current_process() -> LeaseOwner:
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return LeaseOwner(socket.gethostname(), os.getpid(), f"{boot_id} {os.readlink('/proc/self/ns/pid')}")


def is_lease_owner_alive(repository: Repository, commit: Commit, owner: LeaseOwner) -> bool:
    """Return True if `owner` has a recent heartbeat, and is not a local process that has exited."""
    if owner.pid_space == _get_current_process().pid_space and not os.path.exists(f"/proc/{owner.pid}"):
        return False
    idle_seconds = repository.runtime.now() - read_last_heartbeat(repository.store, commit)
    # A heartbeat far in the future was dated by a wrong clock, and must not block every job until then.
    return -repository.timeouts.clock_skew_seconds < idle_seconds < repository.timeouts.takeover_seconds


def read_last_heartbeat(store: Store, commit: Commit) -> float:
    """Return when the lease owner last wrote, by the store's clock: the owner's may run ahead."""
    commit_info = store.head(layout.make_commit_key(commit.number))
    heartbeats = store.list(layout.make_heartbeat_prefix(commit.number))
    return max(info.modified for info in (commit_info, *heartbeats))

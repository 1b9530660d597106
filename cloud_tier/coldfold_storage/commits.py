"""The commit log. Entries are numbered, create-only and never deleted; the newest is the current state."""

from collections.abc import Callable
from typing import ClassVar

import msgspec

from coldfold_common.errors import DamageError, NotFoundError
from coldfold_storage import layout
from coldfold_storage.envelope import StoredStruct
from coldfold_storage.store.base import Store


class LeaseOwner(msgspec.Struct, frozen=True):
    """The process that has the lease."""

    host: str
    pid: int
    pid_space: str
    """The boot id and the PID namespace. `pid` is comparable only where these are equal."""


class Commit(StoredStruct):
    """One entry of the commit log. It either acquires the lease or ends it."""

    max_bytes: ClassVar[int] = 1 << 16

    number: int
    write_id: str = ""
    """Random, so that a writer who got no response can tell its commit from a competing one."""
    time: float = 0.0
    job: str = "init"
    lease_owner: LeaseOwner | None = msgspec.field(default=None, name="holder")
    """Set in a commit that acquires the lease, which repeats the state of its predecessor."""
    root_key: str | None = msgspec.field(default=None, name="root")
    """The key of the `CatalogueRoot`."""
    state_key: str | None = msgspec.field(default=None, name="ledger")
    next_container_id: int = msgspec.field(default=0, name="next_container")
    """Lower container ids are never assigned again."""


FIRST_COMMIT = Commit(0)


def find_newest_commit_number(store: Store) -> int:
    """Return the highest commit number. Raise DamageError if the log is empty."""
    for info in store.list(layout.COMMITS):
        if (number := layout.parse_commit_number(info.key)) is not None:
            return number
    raise DamageError("the commit log is missing from the repository")


def read_newest_commit(store: Store) -> Commit:
    """Read the commit with the highest number."""
    return Commit.read(store, layout.make_commit_key(find_newest_commit_number(store)))


def read_at_newest_commit[Result](store: Store, read: Callable[[Commit], Result]) -> Result:
    """Call `read` without a lease. If BatchGC deletes an object that it needs, retry at the newer commit."""
    commit = read_newest_commit(store)
    while True:
        try:
            return read(commit)
        except NotFoundError:
            newer = read_newest_commit(store)
            if newer.root_key == commit.root_key:
                raise
            commit = newer

"""Opens and creates repositories."""

from collections.abc import Callable
from dataclasses import dataclass

from coldfold_common.errors import AlreadyExistsError, ColdfoldError, NotFoundError
from coldfold_storage import layout
from coldfold_storage.commits import FIRST_COMMIT
from coldfold_storage.config import Config, encode_config, read_config
from coldfold_storage.runtime import Runtime
from coldfold_storage.store.base import Store
from coldfold_storage.store.locations import open_backend, probe_create_only
from coldfold_storage.store.metered import MeteredStore
from coldfold_storage.store.retrying import RetryingStore
from coldfold_storage.timeouts import Timeouts


@dataclass(frozen=True)
class Repository:
    """An open repository: its store, its config and the runtime to use with it."""

    location: str
    config: Config
    runtime: Runtime
    store: Store
    metered: MeteredStore
    """The layer of `store` that counts its requests."""

    @property
    def timeouts(self) -> Timeouts:
        return self.config.timeouts


def open_repository(
    location: str, runtime: Runtime | None = None, backend: Store | None = None, config: Config | None = None
) -> Repository:
    """Open a repository. `backend` defaults to `open_backend(location)`, and `config` to the stored one."""
    runtime = runtime or Runtime()
    metered = MeteredStore(backend or open_backend(location))
    store = RetryingStore(metered, runtime)
    return Repository(location, config or _read_existing_config(location, store), runtime, store, metered)


def _read_existing_config(location: str, store: Store) -> Config:
    try:
        return read_config(store)
    except NotFoundError:
        if _has_commits_or_snapshots(store):
            raise
        raise ColdfoldError(
            f"no repository at {location}: check --repository, or create one with `coldfold init`"
        ) from None


def _has_commits_or_snapshots(store: Store) -> bool:
    return any(info.key != layout.make_commit_key(0) for info in store.list(layout.COMMITS)) or any(
        any(store.list(prefix)) for prefix in (layout.SUBMITS, layout.LISTINGS)
    )


def create_repository(repository: Repository, write_keyring: Callable[[Repository], None]) -> None:
    """Initialize an empty location. The config is written last, so an interrupted `init` can be repeated."""
    store = repository.store
    exists_error = ColdfoldError(f"{repository.location} already holds a repository")
    init_prefixes = (layout.KEYS, layout.CONFIG_COPIES, layout.PROBES, layout.make_commit_key(0))
    # BatchGC deletes what no commit references, so a repository must not share its prefix.
    other_key = next((info.key for info in store.list("") if not info.key.startswith(init_prefixes)), None)
    if other_key:
        if other_key == layout.CONFIG or other_key.startswith(layout.COMMITS):
            raise exists_error
        raise ColdfoldError(
            f"{repository.location} is not empty (it contains {other_key}): choose an empty location"
        )
    probe_key = layout.make_probe_prefix("init") + repository.runtime.generate_name()
    probe_create_only(store, probe_key)
    store.delete([probe_key])
    write_keyring(repository)
    FIRST_COMMIT.write(store, layout.make_commit_key(0))
    config, copy_key = encode_config(repository.config), layout.make_config_copy_key(repository.config.id)
    store.create(copy_key, config)
    try:
        store.create(layout.CONFIG, config)
    except AlreadyExistsError:
        store.delete([copy_key])
        raise exists_error from None

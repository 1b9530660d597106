"""Creates a repository, after probing that the store accepts its storage classes."""

from coldfold_agent.chunking import check_chunk_sizes
from coldfold_agent.keys.keyring import KdfParameters
from coldfold_agent.keys.passphrases import create_keys
from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.keys.wrapping import check_new_passphrase
from coldfold_common.errors import ColdfoldError, TransientError, UsageError
from coldfold_placement.policy import make_policy
from coldfold_storage import layout
from coldfold_storage.config import ChunkSizes, Config
from coldfold_storage.policy import Policy
from coldfold_storage.repository import Repository, create_repository, open_repository
from coldfold_storage.runtime import DAY, Runtime
from coldfold_storage.store.base import Store
from coldfold_storage.timeouts import Timeouts


def make_config(runtime: Runtime, policy: Policy, chunking: ChunkSizes, timeouts: Timeouts) -> Config:
    """Validate the settings, and build the configuration of a new repository."""
    check_chunk_sizes(chunking)
    for flag, seconds in (
        ("--deadline", timeouts.deadline_seconds),
        ("--silence", timeouts.inactivity_seconds),
    ):
        if not 1 <= seconds <= 366 * DAY:
            raise UsageError(f"{flag} must be from one second to one year")
    return Config(runtime.random_bytes(16).hex(), policy, chunking, timeouts=timeouts)


def init_repository(repository: Repository, passphrase: str, kdf: KdfParameters | None = None) -> None:
    """Write the repository's configuration, and its keys under `passphrase`."""
    check_new_passphrase(passphrase)

    def prepare_store(repository: Repository) -> None:
        _probe_classes(repository)
        create_keys(repository, passphrase, kdf or KdfParameters())

    create_repository(repository, prepare_store)


def create_temporary_repository(
    location: str, runtime: Runtime, backend: Store | None = None
) -> UnlockedKeys:
    """Create a repository and return its keys. The passphrase is random, so the KDF is minimal."""
    config = make_config(runtime, make_policy(), ChunkSizes(), Timeouts())
    repository = open_repository(location, runtime, backend, config)
    passphrase = runtime.random_bytes(32).hex()
    init_repository(repository, passphrase, KdfParameters(memory_kib=32, passes=1, lanes=1))
    return UnlockedKeys(repository, passphrase)


def _probe_classes(repository: Repository) -> None:
    for label in repository.config.policy.class_labels:
        key = layout.make_probe_prefix("init") + repository.runtime.generate_name()
        try:
            repository.store.create(key, b"class", label)
        except TransientError:
            raise
        except ColdfoldError as error:
            raise ColdfoldError(
                f"the store refuses the class {label}: "
                f"leave it out with --classes, or drop --provider ({error})"
            ) from error
        repository.store.delete([key])

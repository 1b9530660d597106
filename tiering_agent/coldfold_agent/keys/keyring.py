"""Reads and writes the keyring. Each change creates the next generation, so changes cannot interleave."""

import re
from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta, Struct

from coldfold_common.errors import AlreadyExistsError, BusyError, DamageError, NotFoundError
from coldfold_storage import layout
from coldfold_storage.envelope import StoredStruct
from coldfold_storage.repository import Repository

MAX_PASSPHRASES = 256
MAX_EPOCHS = 1 << 14
_COPIES = "ab"
"""Key suffixes. Nothing can be decrypted without the keyring, so it is stored twice."""

Key = Annotated[bytes, Meta(min_length=32, max_length=32)]


class KdfParameters(Struct, frozen=True):
    """Argon2id's costs. The defaults are the second recommendation of RFC 9106."""

    memory_kib: Annotated[int, Meta(ge=32, le=1 << 20)] = 64 << 10
    passes: Annotated[int, Meta(ge=1, le=16)] = 3
    lanes: Annotated[int, Meta(ge=1, le=4)] = 4


class KeySlot(Struct, frozen=True):
    """The repository's keys, wrapped for one passphrase."""

    public_key: Key
    label: str
    created: float
    wrapped: bytes
    """The keys that never change, under the passphrase itself."""
    epochs: bytes = b""
    """The keys of every epoch, for `public_key`, so that any other passphrase can add an epoch."""

    @property
    def id(self) -> str:
        return self.public_key[:6].hex()


class Keyring(StoredStruct):
    """One generation of all key slots."""

    max_bytes: ClassVar[int] = 32 << 20

    generation: int
    kdf: KdfParameters
    salt: Key
    sender: Key
    """The public half of the key pair, used once, that sealed every slot's `epochs`."""
    key_slots: Annotated[tuple[KeySlot, ...], Meta(min_length=1, max_length=MAX_PASSPHRASES)] = msgspec.field(
        name="holders"
    )
    mac: bytes = b""


def read_keyring(repository: Repository) -> tuple[Keyring, list[str]]:
    """Return the newest keyring, and the errors of its damaged copies that were skipped.

    There is no fallback to an older generation, which may lack an epoch or admit a removed passphrase.
    """
    generations = list_generations(repository)
    while generations:
        newest = max(generations)
        problems: list[str] = []
        for key in generations[newest]:
            try:
                return Keyring.read(repository.store, key), problems
            except DamageError as error:
                problems.append(str(error))
        generations = list_generations(repository)
        if max(generations, default=newest) == newest:
            raise DamageError(f"{problems[0]}; restore {layout.KEYS} from a copy")
    raise NotFoundError(_make_prefix(repository))


def write_keyring(repository: Repository, keyring: Keyring) -> None:
    """Store both copies and delete older generations. Raise BusyError after a concurrent change."""
    conflict = BusyError("someone else changed the keys meanwhile: see `coldfold key list`, and try again")
    try:
        for key in get_keyring_copy_keys(repository, keyring.generation):
            keyring.write(repository.store, key)
    except AlreadyExistsError:
        raise conflict from None
    generations = list_generations(repository)
    # A writer that stalled can create a generation that was used and deleted since. Nobody reads it.
    if max(generations) != keyring.generation:
        raise conflict
    del generations[keyring.generation]
    if generations:
        repository.store.delete([key for keys in generations.values() for key in keys])


def get_keyring_copy_keys(repository: Repository, generation: int) -> list[str]:
    """Return the object keys of both copies of `generation`."""
    return [f"{_make_prefix(repository)}{generation:08d}{copy}" for copy in _COPIES]


def _make_prefix(repository: Repository) -> str:
    return f"{layout.KEYS}{repository.config.id}/"


def list_generations(repository: Repository) -> dict[int, list[str]]:
    """Return the object keys that exist for each generation."""
    generations: dict[int, list[str]] = {}
    for info in repository.store.list(_make_prefix(repository)):
        if match := re.search(rf"/([0-9]{{8}})[{_COPIES}]\Z", info.key):
            generations.setdefault(int(match[1]), []).append(info.key)
    return generations

"""Creates the keys, adds and removes passphrases, and rotates to a new epoch."""

from collections.abc import Sequence

from coldfold_agent.keys.keyring import MAX_EPOCHS, MAX_PASSPHRASES, KdfParameters, KeySlot, write_keyring
from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.keys.wrapping import (
    KEY_BYTES,
    Epoch,
    Secrets,
    check_new_passphrase,
    derive_identity,
    make_key_slot,
    wrap_secrets,
)
from coldfold_common.errors import ColdfoldError, UsageError
from coldfold_storage.repository import Repository
from coldfold_storage.runtime import Runtime
from coldfold_storage.snapshots import MAX_LABEL_LENGTH


def create_keys(repository: Repository, passphrase: str, kdf: KdfParameters) -> None:
    """Generate a new repository's keys, and store keyring generation 0."""
    salt, chunking, fingerprint, authentication = map(repository.runtime.random_bytes, [KEY_BYTES] * 4)
    secrets = Secrets(chunking, fingerprint, authentication, (_generate_epoch(repository.runtime),))
    slot = make_key_slot(repository, derive_identity(passphrase, kdf, salt), secrets, "init")
    write_keyring(repository, wrap_secrets(repository, 0, kdf, salt, [slot], secrets))


def list_passphrases(keys: UnlockedKeys) -> list[tuple[KeySlot, bool]]:
    """Return each key slot, and whether it is the one that opened `keys`."""
    return [(slot, slot.public_key == keys.identity.public_key) for slot in keys.keyring.key_slots]


def add_passphrase(keys: UnlockedKeys, passphrase: str, label: str = "") -> KeySlot:
    """Add a key slot for `passphrase`, and return it."""
    if len(label) > MAX_LABEL_LENGTH or not label.isprintable():
        raise UsageError(f"a passphrase's label is at most {MAX_LABEL_LENGTH} printable characters")
    check_new_passphrase(passphrase)
    identity = derive_identity(passphrase, keys.keyring.kdf, keys.keyring.salt)
    keys.reload()
    slots = keys.keyring.key_slots
    if duplicate := next((slot for slot in slots if slot.public_key == identity.public_key), None):
        raise UsageError(f"this passphrase already opens the repository, as {duplicate.id}")
    if len(slots) >= MAX_PASSPHRASES:
        raise ColdfoldError(
            f"the repository has {MAX_PASSPHRASES} passphrases, which is the limit: remove one"
        )
    slot = make_key_slot(keys.repository, identity, keys.secrets, label)
    _update_keyring(keys, [*slots, slot], keys.secrets)
    return slot


def remove_passphrase(keys: UnlockedKeys, id_prefix: str) -> KeySlot:
    """Remove a key slot and rotate, since the passphrase's user may have kept the keys."""
    keys.reload()
    slots = keys.keyring.key_slots
    matches = [slot for slot in slots if id_prefix and slot.id.startswith(id_prefix.lower())]
    if len(matches) != 1:
        raise UsageError(f"{len(matches)} passphrases match the id {id_prefix!r}: see `coldfold key list`")
    if len(slots) == 1:
        raise ColdfoldError("this is the last passphrase: without it nothing could be restored")
    if matches[0].public_key == keys.identity.public_key:
        raise ColdfoldError("cannot remove the passphrase that opened the repository: use another one")
    _update_keyring(keys, [slot for slot in slots if slot != matches[0]], _append_epoch(keys))
    return matches[0]


def rotate_keys(keys: UnlockedKeys) -> int:
    """Begin a new epoch and return its number. Stored data is not encrypted again."""
    keys.reload()
    _update_keyring(keys, keys.keyring.key_slots, _append_epoch(keys))
    return keys.newest_epoch


def _generate_epoch(runtime: Runtime) -> Epoch:
    return Epoch(runtime.random_bytes(KEY_BYTES), runtime.random_bytes(KEY_BYTES))


def _append_epoch(keys: UnlockedKeys) -> Secrets:
    if len(keys.secrets.epochs) >= MAX_EPOCHS:
        raise ColdfoldError(f"the repository has {MAX_EPOCHS:,} key epochs, which is the limit")
    return keys.secrets._replace(epochs=(*keys.secrets.epochs, _generate_epoch(keys.repository.runtime)))


def _update_keyring(keys: UnlockedKeys, slots: Sequence[KeySlot], secrets: Secrets) -> None:
    repository, old = keys.repository, keys.keyring
    write_keyring(repository, wrap_secrets(repository, old.generation + 1, old.kdf, old.salt, slots, secrets))
    keys.reload()

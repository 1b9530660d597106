"""Derives keys from a passphrase, and wraps the repository's keys for every key slot."""

import hmac
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
from msgspec import msgpack
from msgspec.structs import replace

from coldfold_agent.keys.keyring import KdfParameters, Keyring, KeySlot
from coldfold_common.errors import DamageError, UsageError, WrongPassphraseError
from coldfold_storage.repository import Repository

KEY_BYTES = 32
MIN_PASSPHRASE_LENGTH = 12
MIN_DISTINCT_CHARACTERS = 5
_NONCE_BYTES = 12


class Epoch(NamedTuple):
    """The keys that encrypt blocks and listings between two rotations."""

    data: bytes
    listing: bytes


class Secrets(NamedTuple):
    """All keys of a repository."""

    chunking: bytes
    fingerprint: bytes
    authentication: bytes
    """Keys the keyring's MAC, so that write access to the bucket is not enough to substitute epoch keys."""
    epochs: tuple[Epoch, ...]


class PassphraseKeys(NamedTuple):
    """The keys that Argon2id derives from a passphrase."""

    private_key: X25519PrivateKey
    wrapping_key: bytes

    @property
    def public_key(self) -> bytes:
        return self.private_key.public_key().public_bytes_raw()


def check_passphrase(passphrase: str) -> None:
    """Raise UsageError if `passphrase` is blank."""
    if not passphrase.strip():
        raise UsageError("the passphrase is empty: Coldfold has no unencrypted mode")


def check_new_passphrase(passphrase: str) -> None:
    """Raise UsageError if `passphrase` is too short or repetitive to withstand offline guessing.

    Only `init` and `key add` apply this rule, so every existing passphrase opens its repository.
    """
    check_passphrase(passphrase)
    text = unicodedata.normalize("NFC", passphrase).strip()
    period = (text + text).index(text, 1)
    if period < MIN_PASSPHRASE_LENGTH or len(set(text)) < MIN_DISTINCT_CHARACTERS:
        raise UsageError(
            f"the new passphrase is too weak: it needs at least {MIN_PASSPHRASE_LENGTH} characters, "
            f"{MIN_DISTINCT_CHARACTERS} of them different, and repeating a shorter one does not count; "
            "use five random words, or the output of `openssl rand -base64 24`"
        )


def derive_identity(passphrase: str, kdf: KdfParameters, salt: bytes) -> PassphraseKeys:
    """Stretch `passphrase`. All key slots share `salt`, so one derivation is enough to try them all."""
    check_passphrase(passphrase)
    text = unicodedata.normalize("NFC", passphrase).encode(errors="surrogateescape")
    stretched = Argon2id(
        salt=salt, length=2 * KEY_BYTES, iterations=kdf.passes, lanes=kdf.lanes, memory_cost=kdf.memory_kib
    ).derive(text)
    return PassphraseKeys(X25519PrivateKey.from_private_bytes(stretched[:KEY_BYTES]), stretched[KEY_BYTES:])


def make_key_slot(repository: Repository, identity: PassphraseKeys, secrets: Secrets, label: str) -> KeySlot:
    """Wrap the permanent keys for `identity`. `wrap_secrets` adds the epoch keys."""
    permanent_keys = secrets.chunking + secrets.fingerprint + secrets.authentication
    wrapped = _encrypt(repository, identity.wrapping_key, permanent_keys)
    return KeySlot(identity.public_key, label, repository.runtime.now(), wrapped)


def wrap_secrets(
    repository: Repository,
    generation: int,
    kdf: KdfParameters,
    salt: bytes,
    slots: Sequence[KeySlot],
    secrets: Secrets,
) -> Keyring:
    """Return an authenticated keyring with the epoch keys encrypted for each of `slots`."""
    sender = X25519PrivateKey.from_private_bytes(repository.runtime.random_bytes(KEY_BYTES))
    epochs = b"".join(epoch.data + epoch.listing for epoch in secrets.epochs)
    sealed = tuple(
        replace(slot, epochs=_encrypt(repository, _derive_shared_key(sender, slot.public_key), epochs))
        for slot in slots
    )
    keyring = Keyring(generation, kdf, salt, sender.public_key().public_bytes_raw(), sealed)
    return replace(keyring, mac=_compute_mac(keyring, secrets.authentication))


def unwrap_secrets(repository: Repository, keyring: Keyring, identity: PassphraseKeys) -> Secrets:
    """Decrypt the key slot of `identity`. Raise WrongPassphraseError if it has none."""
    public_key = identity.public_key
    slot = next((slot for slot in keyring.key_slots if slot.public_key == public_key), None)
    if slot is None:
        raise WrongPassphraseError(
            f"wrong passphrase for {repository.location}: check COLDFOLD_PASSWORD or --password-file"
        )
    try:
        permanent_keys = _decrypt(repository, identity.wrapping_key, slot.wrapped)
        chunking, fingerprint, authentication = _split_keys(permanent_keys)
        if not hmac.compare_digest(keyring.mac, _compute_mac(keyring, authentication)):
            raise InvalidTag
        shared_key = _derive_shared_key(identity.private_key, keyring.sender)
        keys = _split_keys(_decrypt(repository, shared_key, slot.epochs))
    except InvalidTag, ValueError:
        raise DamageError("the keyring is damaged: it was changed by someone without a passphrase") from None
    epochs = tuple(map(Epoch, keys[::2], keys[1::2], strict=False))
    return Secrets(chunking, fingerprint, authentication, epochs)


def _split_keys(keys: bytes) -> list[bytes]:
    return [keys[start : start + KEY_BYTES] for start in range(0, len(keys), KEY_BYTES)]


def _compute_mac(keyring: Keyring, key: bytes) -> bytes:
    slots = [(slot.public_key, slot.label, slot.wrapped, slot.epochs) for slot in keyring.key_slots]
    return blake3(msgpack.encode((keyring.generation, keyring.sender, slots)), key=key).digest()


def _derive_shared_key(private_key: X25519PrivateKey, public_key: bytes) -> bytes:
    shared = private_key.exchange(X25519PublicKey.from_public_bytes(public_key))
    return blake3(shared, derive_key_context="coldfold 1 epoch keys").digest()


def _encrypt(repository: Repository, key: bytes, data: bytes) -> bytes:
    nonce = repository.runtime.random_bytes(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, data, repository.config.id.encode())


def _decrypt(repository: Repository, key: bytes, data: bytes) -> bytes:
    return AESGCM(key).decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], repository.config.id.encode())

"""Seals and opens blocks. They are not bound to a location, so BatchGC moves them without a key."""

from collections.abc import Sequence
from typing import NamedTuple

from coldfold_agent.sealing import NONCE_BYTES, compress_all, compute_fingerprint, parse_epoch, seal, unseal
from coldfold_common.errors import DamageError
from coldfold_storage.store.base import Bytes
lazy from coldfold_agent.keys.unlocked import UnlockedKeys


class BlockSealer(NamedTuple):
    """The key and the nonces for one call of `seal`, in a form that can be sent to a worker process."""

    epoch: int
    secret: bytes
    nonces: bytes

    @classmethod
    def from_keys(cls, keys: UnlockedKeys, max_block_count: int) -> BlockSealer:
        """Take the key of the current epoch, and generate `max_block_count` nonces."""
        epoch = keys.get_sealing_epoch()
        nonces = keys.repository.runtime.random_bytes(NONCE_BYTES * max_block_count)
        return cls(epoch, keys.get_data_key(epoch), nonces)

    def seal(self, fingerprints: Sequence[bytes], blocks: Sequence[Bytes]) -> list[bytes]:
        """Compress and encrypt `blocks`."""
        epoch, secret, nonces = self
        frames, starts = compress_all(blocks), range(0, len(nonces), NONCE_BYTES)[: len(blocks)]
        return [
            seal(secret, epoch, fingerprint, nonces[start : start + NONCE_BYTES], block, frame)
            for fingerprint, start, block, frame in zip(fingerprints, starts, blocks, frames, strict=True)
        ]


def seal_blocks(keys: UnlockedKeys, fingerprints: Sequence[bytes], blocks: Sequence[Bytes]) -> list[bytes]:
    """Compress and encrypt `blocks` with the key of the current epoch."""
    return BlockSealer.from_keys(keys, len(blocks)).seal(fingerprints, blocks)


class DecryptionKeys(NamedTuple):
    """The part of UnlockedKeys that `open_block` uses, in a form that can be sent to a worker process."""

    data_keys: list[bytes]
    fingerprint_key: bytes
    max_block_bytes: int

    @classmethod
    def from_keys(cls, keys: UnlockedKeys) -> DecryptionKeys:
        """Copy the keys of all epochs."""
        secrets = keys.secrets
        return cls([epoch.data for epoch in secrets.epochs], secrets.fingerprint, keys.max_block_bytes)

    def get_data_key(self, epoch: int) -> bytes:
        """Return the key of `epoch`, or raise DamageError."""
        if epoch >= len(self.data_keys):
            raise DamageError(f"it names key epoch {epoch}, expected less than {len(self.data_keys)}")
        return self.data_keys[epoch]

    def compute_fingerprint(self, block: Bytes) -> bytes:
        """Return the keyed hash of `block`."""
        return compute_fingerprint(block, self.fingerprint_key)


def open_block(keys: UnlockedKeys | DecryptionKeys, fingerprint: bytes, stored: Bytes) -> Bytes:
    """Decrypt a block and verify its fingerprint. A DamageError gives the cause, but not the object."""
    block = unseal(keys.get_data_key(parse_epoch(stored)), fingerprint, stored, keys.max_block_bytes)
    if (actual := keys.compute_fingerprint(block)) != fingerprint:
        raise DamageError(f"its content has fingerprint {actual[:8].hex()}, expected {fingerprint[:8].hex()}")
    return block

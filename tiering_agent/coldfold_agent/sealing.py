"""Fingerprints, compresses, pads and encrypts blocks and listing pages."""

import struct
import threading
from collections.abc import Sequence

import zstandard
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from coldfold_common.errors import DamageError
from coldfold_storage.store.base import Bytes

NONCE_BYTES = 12
_RAW, _ZSTD = 0, 1
_HEADER = struct.Struct(f"<BH{NONCE_BYTES}s")
_LENGTH = struct.Struct("<I")
_OVERHEAD_BYTES = _HEADER.size + _LENGTH.size + 16


class _Zstd(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=4)
        self.decompress = zstandard.ZstdDecompressor().decompress


_zstd = _Zstd()


def compute_fingerprint(block: Bytes, key: bytes) -> bytes:
    """Return the keyed BLAKE3 hash of `block`."""
    return blake3(block, key=key).digest()


def compute_padded_size(size_bytes: int) -> int:
    """Round `size_bytes` up to six significant bits, which adds 1.1% on average."""
    return size_bytes + (-size_bytes & ((1 << max(size_bytes.bit_length() - 6, 3)) - 1))


def compress(data: Bytes) -> bytes:
    """Return `data` as one Zstandard frame."""
    return _zstd.compressor.compress(data)


def compress_all(blocks: Sequence[Bytes]) -> list[bytes]:
    """Compress the non-empty `blocks` in one call, which releases the interpreter lock once."""
    if not blocks:
        return []
    frames = _zstd.compressor.multi_compress_to_buffer(list(blocks))
    return [frames[index].tobytes() for index in range(len(blocks))]


def compute_sealed_size(data: Bytes) -> int:
    """Return the length that `seal` would produce for `data`."""
    return compute_padded_size(min(len(compress(data)), len(data)) + _OVERHEAD_BYTES)


def seal(secret: bytes, epoch: int, subject: bytes, nonce: bytes, data: Bytes, compressed: bytes) -> bytes:
    """Pad and encrypt the shorter of `data` and `compressed`.

    The key is derived from `subject`, so that none approaches GCM's limit for random nonces.
    """
    payload, codec = (compressed, _ZSTD) if len(compressed) < len(data) else (data, _RAW)
    size_bytes = len(payload) + _OVERHEAD_BYTES
    padded = b"".join(
        (payload, bytes(compute_padded_size(size_bytes) - size_bytes), _LENGTH.pack(len(payload)))
    )
    header = _HEADER.pack(codec, epoch, nonce)
    return header + AESGCM(blake3(subject, key=secret).digest()).encrypt(nonce, padded, header)


def parse_epoch(sealed: Bytes) -> int:
    """Return the key epoch in the header of `sealed`."""
    if len(sealed) < _OVERHEAD_BYTES:
        raise DamageError(f"it is truncated to {len(sealed)} bytes, expected at least {_OVERHEAD_BYTES}")
    epoch: int = _HEADER.unpack_from(sealed)[1]
    return epoch


def unseal(secret: bytes, subject: bytes, sealed: Bytes, max_bytes: int) -> Bytes:
    """Decrypt and decompress `sealed` with its epoch's `secret`. A DamageError does not name the object."""
    view = memoryview(sealed)
    codec, _, nonce = _HEADER.unpack_from(view)
    cipher = AESGCM(blake3(subject, key=secret).digest())
    try:
        padded = cipher.decrypt(nonce, view[_HEADER.size :], view[: _HEADER.size])
    except InvalidTag:
        raise DamageError("it fails authentication") from None
    payload = memoryview(padded)[: _LENGTH.unpack_from(padded, len(padded) - _LENGTH.size)[0]]
    if codec not in (_RAW, _ZSTD):
        raise DamageError(f"it has codec {codec}, expected {_RAW} or {_ZSTD}")
    try:
        size_bytes = len(payload) if codec == _RAW else zstandard.frame_content_size(payload)
        if not 0 <= size_bytes <= max_bytes:
            raise DamageError(f"it declares {size_bytes} bytes, expected no more than {max_bytes} bytes")
        return payload if codec == _RAW else _zstd.decompress(payload)
    except zstandard.ZstdError as error:
        raise DamageError(f"it cannot be decompressed: {error}") from None

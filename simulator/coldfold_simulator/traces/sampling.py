"""Samples a trace by fingerprint hash, so that billions of blocks fit in bounded memory."""

from datetime import date
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coldfold_storage.arrays import Floats, Mask

Hashes = NDArray[np.uint64]


class TracedSnapshot(NamedTuple):
    source: str
    day: date
    hashes: Hashes
    """The hashes of the sampled blocks' fingerprints, in the order of the trace file."""
    stored_bytes: Floats


class TraceSampler:
    """Samples hashes at the rate 1/`divisor`. Callers call `halve_rate` at their memory limit."""

    def __init__(self) -> None:
        self.divisor = 1

    def select_hashes(self, hashes: Hashes) -> Mask:
        return hashes <= np.uint64((1 << 64) // self.divisor - 1)

    def halve_rate(self) -> None:
        self.divisor *= 2


def mix_bits(values: Hashes) -> Hashes:
    """Apply the SplitMix64 finalizer. It maps zero to zero, so padding does not change a hash."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def hash_fingerprints(fingerprints: pa.Array) -> Hashes:
    """Hash non-null ASCII fingerprints to 64 bits, ignoring letter case."""
    if not len(fingerprints):
        return np.zeros(0, np.uint64)
    word_count = -(-pc.max(pc.binary_length(fingerprints)).as_py() // 8)
    padded = pc.ascii_rpad(pc.ascii_lower(fingerprints), width=8 * word_count, padding="\0")
    columns = np.frombuffer(padded.buffers()[2], np.uint64, len(padded) * word_count).reshape(-1, word_count)
    salts = mix_bits(np.arange(1, word_count + 1, dtype=np.uint64)) | np.uint64(1)
    return mix_bits(mix_bits(columns * salts).sum(axis=1, dtype=np.uint64))

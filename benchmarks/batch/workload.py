"""The workload of the paper's section 5.1. A block is a number, and its fingerprint a hash of that."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from coldfold_storage.arrays import FINGERPRINT_DTYPE, Fingerprints, Ints

DUPLICATE_RATIO = 0.9
MAX_RUN_LENGTH = 1024


@dataclass(frozen=True)
class Workload:
    """A first batch without duplicates, then a third as many files that are 90% duplicates."""

    files: int = 30
    file_blocks: int = 800_000
    skewed: bool = False
    """Every other block of every file is the same one."""

    def iter_files(self, name: str) -> Iterator[Ints]:
        if name == "first":
            return map(self._make_first_file, range(self.files))
        return map(self._make_changed_file, range(self.files // 3))

    def count_blocks(self, name: str) -> int:
        return (self.files if name == "first" else self.files // 3) * self.file_blocks

    @property
    def block_count(self) -> int:
        """Every block's number is below this."""
        return self.count_blocks("first") + self.count_blocks("incremental")

    def _make_first_file(self, file: int) -> Ints:
        return self._skew(np.arange(self.file_blocks) + file * self.file_blocks)

    def _make_changed_file(self, file: int) -> Ints:
        rng = np.random.default_rng(file)
        lengths = rng.integers(1, MAX_RUN_LENGTH + 1, 8 + 4 * self.file_blocks // MAX_RUN_LENGTH)
        is_changed = np.resize(
            np.repeat(rng.random(len(lengths)) > DUPLICATE_RATIO, lengths), self.file_blocks
        )
        return np.where(is_changed, self._make_first_file(self.files + file), self._make_first_file(3 * file))

    def _skew(self, block_ids: Ints) -> Ints:
        if self.skewed:
            block_ids[::2] = 0
        return block_ids


def make_fingerprints(block_ids: Ints) -> Fingerprints:
    """Four rounds of SplitMix64, which is one-to-one."""
    words = (4 * block_ids[:, np.newaxis] + np.arange(1, 5)).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words.view(FINGERPRINT_DTYPE).ravel()

import random

import pytest

from coldfold_agent.blocks import open_block, seal_blocks
from coldfold_agent.sealing import compute_padded_size, compute_sealed_size
from coldfold_common.errors import DamageError


def seal_block(keys, fingerprint, block):
    return seal_blocks(keys, [fingerprint], [block])[0]


@pytest.mark.parametrize("block", [b"x", b"text " * 200, random.Random(0).randbytes(1024)])
def test_a_block_decrypts_and_any_modification_is_detected(keys, block):
    fingerprint = keys.compute_fingerprint(block)
    stored = seal_block(keys, fingerprint, block)
    assert open_block(keys, fingerprint, stored) == block
    assert len(stored) == compute_sealed_size(block) <= compute_padded_size(len(block) + 35)
    for offset in range(len(stored)):
        for changed in (
            stored[:offset],
            stored[:offset] + bytes([stored[offset] ^ 1]) + stored[offset + 1 :],
        ):
            with pytest.raises(DamageError):
                open_block(keys, fingerprint, changed)


def test_a_fingerprint_mismatch_is_damage(keys):
    fingerprint = keys.compute_fingerprint(b"true")
    with pytest.raises(DamageError, match="fingerprint"):
        open_block(keys, fingerprint, seal_block(keys, fingerprint, b"false"))


def test_an_oversized_block_is_not_decompressed(keys):
    oversized_block = bytes(1 << 20)
    with pytest.raises(DamageError, match="more than 1024 bytes"):
        open_block(
            keys,
            keys.compute_fingerprint(oversized_block),
            seal_block(keys, keys.compute_fingerprint(oversized_block), oversized_block),
        )


def test_padding_costs_about_one_percent():
    sizes = range(4096, 131072, 7)
    assert 1.005 < sum(map(compute_padded_size, sizes)) / sum(sizes) < 1.013

import io
import os
import random

import pytest

from coldfold_agent import chunking
from coldfold_agent.chunking import Chunker


def list_stored_blocks(blocks):
    return [block[:3] for block in blocks if block.fingerprint]


@pytest.mark.parametrize("seed", range(40))
def test_windows_and_holes_do_not_change_block_boundaries(keys, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(chunking, "WINDOW_BYTES", rng.randrange(2048, 9000))
    with open(tmp_path / "file", "w+b") as file:
        for _ in range(rng.randrange(8)):
            size = rng.randrange(40_000)
            file.write(rng.choice([rng.randbytes(size), b"a" * size, bytes(size), b""]))
            file.seek(rng.choice([0, rng.randrange(60_000)]), os.SEEK_CUR)
        file.truncate()
        file.flush()
        content, chunker = (tmp_path / "file").read_bytes(), Chunker.from_keys(keys)
        for windows in (
            chunker.chunk_file(file.fileno(), len(content)),
            chunker.chunk_stream(io.BytesIO(content).read),
        ):
            blocks = [block for window in windows for block in window]
            assert list_stored_blocks(blocks) == list_stored_blocks(chunker.chunk_bytes(content))
            assert b"".join(block.data or bytes(block.length) for block in blocks) == content


def test_a_truncated_file_is_an_error(keys, tmp_path):
    (tmp_path / "file").write_bytes(b"short")
    with open(tmp_path / "file", "rb") as file, pytest.raises(OSError, match="shrank"):
        list(Chunker.from_keys(keys).chunk_file(file.fileno(), 6))

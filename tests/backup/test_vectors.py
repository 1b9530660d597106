"""Known answers. If a library's upgrade changes one, repositories stop sharing blocks or opening."""

from base64 import b64decode
from hashlib import sha256, shake_128
from types import SimpleNamespace

from coldfold_agent.chunking import Chunker
from coldfold_agent.keys.keyring import KdfParameters
from coldfold_agent.keys.wrapping import Secrets, derive_identity
from coldfold_agent.sealing import seal, unseal
from coldfold_storage.config import Config
from tests.runtimes import ManualRuntime

KEY = bytes(range(32))


def test_block_boundaries_and_fingerprints():
    repository = SimpleNamespace(config=Config("", {}), runtime=ManualRuntime())
    keys = SimpleNamespace(repository=repository, secrets=Secrets(KEY, KEY[::-1], b"", ()))
    blocks = Chunker.from_keys(keys).chunk_bytes(shake_128(b"coldfold").digest(4 << 20))
    assert [block.length for block in blocks[:5]] == [35794, 31768, 36653, 37609, 50527]
    assert sha256(b"".join(block.fingerprint for block in blocks)).hexdigest()[:32] == (
        "90dbff89dc685a803fa55ce2897ad39c"
    )


def test_sealing():
    assert seal(KEY, 7, b"subject", bytes(12), b"raw", b"longer").hex() == (
        "00070000000000000000000000000070a484dc928e52b16982c6e118c58fc5aeef0182eda85f0d92"
    )
    compressed = "AQAAAAAAAAAAAAAAAAAAKnDcIbLpF7FpKXMBkraSozUX56ReEpbNghy3BFEHMuH4Rn1jMidPFRg="
    assert unseal(KEY, b"subject", b64decode(compressed), 100) == b"z" * 100


def test_key_derivation():
    assert derive_identity("passphrase", KdfParameters(), KEY).public_key.hex() == (
        "f5d8d40116a1918c850270e175395dae25b04fc0fc8ae90a2936f4200edb1d1a"
    )

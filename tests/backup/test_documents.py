"""Runs the commands of docs/fleet.md, and decrypts a file as docs/format-encryption.md describes."""

import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import zstandard
from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
from msgspec import msgpack
from pyfastcdc import FastCDC

from coldfold_storage.containers import read_slot_table
from coldfold_storage.recipes import ProcessedRecipe
from tests.harness import PASSPHRASE, make_random_bytes, read_files

ROOT = Path(__file__).parents[2]


def test_fleet_guide_backs_up_and_restores_a_set(tmp_path):
    for name in ("files/report", "files/junk.tmp", "app/data"):
        (tmp_path / "srv" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "srv" / name).write_text(name)
    guide = (ROOT / "docs/fleet.md").read_text()
    service = re.search(r"ExecStart=(.*)", (ROOT / "infra/systemd/coldfold.service").read_text())[1]
    script = "".join(re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)) + service
    script = re.sub(r"s3:/(?=/)|(?=/etc/|/srv/)", str(tmp_path), script)
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(["sh", "-ec", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert list(read_files(tmp_path / "srv/drill").values()) == [b"files/report"]
    assert re.search(r"^app: not due. Snapshot \w+ is ready$", result.stdout, re.MULTILINE)


def test_a_reader_written_from_the_format_pages_decrypts_a_file(fleet, agent_system):
    content = make_random_bytes(3000) + bytes(5000) + b"text " * 500
    snapshot, store = fleet.get_snapshot(agent_system.write_files({"file": content}).backup()), fleet.store
    config_id = fleet.repository.config.id

    def decrypt(key, data):
        return AESGCM(key).decrypt(data[:12], data[12:], config_id.encode())

    def unseal(secret, subject, sealed):
        assert sealed[1:3] == b"\0\0" and len(sealed) % 8 == 0
        plain = AESGCM(blake3(subject, key=secret).digest()).decrypt(sealed[3:15], sealed[15:], sealed[:15])
        payload = plain[: struct.unpack("<I", plain[-4:])[0]]
        return zstandard.decompress(payload) if sealed[0] == 1 else payload

    keyring = msgpack.decode(store.get(f"keys/{config_id}/00000000a")[14:])
    kdf, (key_slot,) = keyring["kdf"], keyring["holders"]
    stretched = Argon2id(
        salt=keyring["salt"],
        length=64,
        iterations=kdf["passes"],
        lanes=kdf["lanes"],
        memory_cost=kdf["memory_kib"],
    ).derive(PASSPHRASE.encode())
    private_key = X25519PrivateKey.from_private_bytes(stretched[:32])
    chunking, fingerprint_key, authentication = struct.unpack(
        "32s" * 3, decrypt(stretched[32:], key_slot["wrapped"])
    )
    signed = [
        0,
        keyring["sender"],
        [[key_slot[name] for name in ("public_key", "label", "wrapped", "epochs")]],
    ]
    assert keyring["mac"] == blake3(msgpack.encode(signed), key=authentication).digest()
    shared = private_key.exchange(X25519PublicKey.from_public_bytes(keyring["sender"]))
    shared_key = blake3(shared, derive_key_context="coldfold 1 epoch keys").digest()
    data_key, listing_key = struct.unpack("32s32s", decrypt(shared_key, key_slot["epochs"]))

    part, name = store.get(f"listings/nas/{snapshot.id}/000000"), f"nas/{snapshot.id}"
    sealed_index = part[-4 - struct.unpack("<I", part[-4:])[0] : -4]
    ((_, start, size, *_),) = msgpack.decode(unseal(listing_key, f"{name}/index".encode(), sealed_index))[
        "pages"
    ]
    entry = msgpack.decode(unseal(listing_key, f"{name}/0/{start}".encode(), part[start : start + size]))[-1]
    addresses = iter(
        ProcessedRecipe.read(store, snapshot.parts[0].key).expand_addresses()[entry[6] :].tolist()
    )
    blocks, fingerprints = [], []
    for length in entry[8]:
        if length < 0:
            blocks.append(bytes(-length))
            continue
        container, slot = divmod(next(addresses), 1 << 16)
        table = read_slot_table(store, container)
        stored = store.get(table.container_key, table.offsets[slot], table.offsets[slot + 1])
        blocks.append(unseal(data_key, bytes(table.fingerprints[slot]), stored))
        fingerprints.append(blake3(blocks[-1], key=fingerprint_key).digest())
    assert (entry[0], entry[7], b"".join(blocks)) == (
        bytes(agent_system.source / "file")[1:],
        len(content),
        content,
    )
    assert entry[9] == blake3(b"".join(fingerprints)).digest()[:16]
    chunker = FastCDC(
        256, min_size=64, max_size=1024, normalized_chunking=2, seed=struct.unpack("<Q", chunking[:8])[0] >> 1
    )
    assert [b for b in blocks if any(b)] == [c.data for c in chunker.cut_buf(content) if any(c.data)]

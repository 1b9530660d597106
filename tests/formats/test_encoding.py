"""The config keeps its stored form, and a corruption error gives the actual and the expected value."""

import json
import tarfile

import numpy as np
import pytest

from coldfold_common.errors import DamageError
from coldfold_storage import layout
from coldfold_storage.commits import Commit
from coldfold_storage.config import decode_config, encode_config
from coldfold_storage.containers import build_container
from coldfold_storage.plans import PlannedContainer
from coldfold_storage.recipes import ProcessedRecipe
from coldfold_storage.store.memory import MemoryStore
from tests.formats.frozen import get_archive_path, make_two_class_policy
from tests.runtimes import ManualRuntime


@pytest.fixture(scope="module")
def frozen_config():
    with tarfile.open(get_archive_path(1)) as archive:
        return archive.extractfile(f"repository/{layout.CONFIG}").read()


def test_the_policy_of_format_1_decodes_to_its_type_and_encodes_unchanged(frozen_config):
    config = decode_config(frozen_config)
    assert config.policy == make_two_class_policy()
    stored, encoded = (
        json.loads(data)["config"]["policy"] for data in (frozen_config, encode_config(config))
    )
    assert json.dumps(encoded) == json.dumps(stored)


def test_a_changed_config_reports_both_checksums(frozen_config):
    with pytest.raises(DamageError, match=r"checksum is [0-9a-f]{16}, expected 'e254b9ee23cd6fe1'"):
        decode_config(frozen_config.replace(b"0.004", b"0.005"))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:5], "it has 5 bytes, expected at least 14"),
        (lambda data: b"XXXX" + data[4:], "it starts with b'XXXX', expected b'CFLD'"),
        (lambda data: data + b"\0", "its checksum is [0-9a-f]{16}, expected [0-9a-f]{16}"),
    ],
)
def test_a_corrupt_envelope_reports_both_values(corrupt, message):
    with pytest.raises(DamageError, match=f"^key is damaged: {message}$"):
        Commit.decode("key", corrupt(Commit(1).encode("key")))


def test_a_recipe_of_the_wrong_length_reports_both_block_counts():
    store = MemoryStore(ManualRuntime())
    ProcessedRecipe.from_addresses(np.arange(3)).write(store, "key")
    with pytest.raises(DamageError, match="it has 3 blocks, expected 4"):
        ProcessedRecipe.read_part(store, "key", 4)


def test_a_slot_table_that_differs_from_its_plan_reports_both_values():
    fingerprints = np.frombuffer(b"a" * 32 + b"b" * 32 + b"c" * 32, "V32")
    planned = PlannedContainer(7, 0, np.arange(2), fingerprints[:2])
    table, _ = build_container(7, "web", 0, fingerprints[[0, 2]], [b"x", b"y"])
    assert planned.find_mismatch(table, "web") == f"fingerprint {'63' * 32} in slot 1, expected {'62' * 32}"
    assert planned.find_mismatch(table, "db").endswith("('web', 0, 2), expected ('db', 0, 2)")

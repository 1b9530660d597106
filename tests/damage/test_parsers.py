"""Each parser, given changed copies of valid inputs, returns or raises a ColdfoldError."""

import subprocess
import sys
from contextlib import closing, suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coldfold_agent.chunking import MAX_BLOCK_BYTES
from coldfold_agent.restore.scratch import ScratchList
from coldfold_agent.sealing import compute_padded_size
from coldfold_agent.spool import Spool
from coldfold_storage.envelope import StoredStruct
from tests.damage.fleets import make_noise
from tests.damage.parsers.base import ROOT, is_accepted
from tests.damage.parsers.groups import GROUPS

EXAMPLES = dict.fromkeys(GROUPS, 40) | {"tables": 100, "spool": 200, "cluster": 100}
PARSERS_THAT_REJECT_THEIR_SEEDS = {"sealed block", "compressed block", "refusal", "task error"}
"""A block's fingerprint is made up, and the others report a failure."""
BOUNDARY_VALUES = [
    None,
    -1,
    0,
    1,
    2**16,
    2**31,
    2**62,
    2**64 - 1,
    -(2**63),
    1e308,
    float("nan"),
    "",
    "../x",
    b"",
    b"\xff" * 8,
    [],
    {},
]


@st.composite
def splice_bytes(draw, seed):
    data = bytearray(seed)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        replacement = draw(
            st.binary(max_size=4) | st.text('0123456789 .-=/*[]\\"\n', max_size=4).map(str.encode)
        )
        data[start : start + draw(st.sampled_from([len(replacement), len(replacement), 0, 1 << 20]))] = (
            replacement
        )
    return bytes(data)


@st.composite
def mutate_field(draw, value):
    if isinstance(value, dict | list) and value and draw(st.integers(0, 9)):
        key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        mutated = value.copy()
        mutated[key] = draw(mutate_field(value[key]))
        return mutated
    return draw(
        splice_bytes(value) | st.sampled_from(BOUNDARY_VALUES)
        if isinstance(value, bytes)
        else st.sampled_from(BOUNDARY_VALUES)
    )


def mutate_input(seed):
    for codec in (msgspec.msgpack, msgspec.json):
        with suppress(ValueError):
            return splice_bytes(seed) | mutate_field(codec.decode(seed)).map(codec.encode)
    return splice_bytes(seed)


def check_mutated_inputs(parser, examples):
    @settings(max_examples=examples)
    @given(st.one_of(*map(mutate_input, parser.seeds)))
    def check(data):
        is_accepted(parser, data)

    check()


@pytest.mark.parametrize("group", GROUPS)
def test_parsers_accept_or_reject_mutated_inputs(group, tmp_path):
    for name, parser in GROUPS[group](tmp_path).items():
        assert parser.seeds and all(
            is_accepted(parser, seed) != (name in PARSERS_THAT_REJECT_THEIR_SEEDS) for seed in parser.seeds
        ), name
        check_mutated_inputs(parser, EXAMPLES[group])


@pytest.mark.parametrize(
    ("group", "name", "old", "new", "accepted"),
    [
        ("spool", "spool", b"CREATE TABLE", b"CREATE \xffABLE", True),
        ("tables", "index run", b"address", b"adDress", False),
        ("tables", "containers", b"PAR1", b"PAR2", False),
        ("cluster", "executors.json", b'"min": 1', b'"min": 9', False),
        ("cluster", "CronJobs", b'"spec":{"backoffLimit":1}', b'"other":1', False),
        ("cluster", "CronJobs", b'"metadata":{"labels":{}}', b'"metadata":1', False),
        ("cluster", "Jobs", b"00:00Z", b"00:00", False),
        ("cluster", "Jobs", b"gc-1", b"gc-\xff", False),
        ("cluster", "pods", b"137", b"256", True),
        ("cluster", "pods", b'"3"', b'"%s"' % (b"9" * 5000), True),
        ("cloud", "S3 endpoint", b"::1", b":1", False),
        ("cloud", "S3 endpoint", b"]", b"", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mutations_that_fuzzing_rarely_generates(group, name, old, new, accepted, tmp_path):
    parser = GROUPS[group](tmp_path)[name]
    assert old in parser.seeds[0]
    assert is_accepted(parser, parser.seeds[0].replace(old, new)) == accepted


def test_spool_returns_the_largest_block_and_rejects_oversized_ones(tmp_path):
    largest = bytes(compute_padded_size(MAX_BLOCK_BYTES + 100))
    with closing(Spool(tmp_path / "spool", new=True)) as spool:
        spool.add([(b"largest", largest), (b"forged", largest * 2)])
        spool.sync()
    with closing(Spool(tmp_path / "spool")) as spool:
        assert spool.get(b"largest") == largest
        assert spool.get(b"forged") is None


def test_a_scratch_list_reads_both_ways_across_its_real_limits():
    rows = [make_noise(seed, 3000) for seed in range(4000)]
    with closing(ScratchList(list[bytes])) as scratch_rows:
        for count, row in enumerate(rows, 1):
            scratch_rows.append(row)
            # A chunk is 1,024 rows, and the third no longer fits in memory.
            if count % 1024 in (1023, 0, 1):
                assert list(scratch_rows) == list(reversed(scratch_rows))[::-1] == rows[:count]
        assert scratch_rows._file._rolled


def test_every_stored_struct_has_a_parser():
    covered = {
        "Commit",
        "CatalogueRoot",
        "Catalogue",
        "RepositoryState",
        "DeletionList",
        "UploadPlan",
        "Keyring",
        "Manifest",
    }
    covered |= {"UnprocessedRecipe", "Receipt", "AgentReport", "ProcessedRecipe", "_StoredSlotTable"}
    assert {struct_type.__name__ for struct_type in StoredStruct.__subclasses__()} == covered


def test_forged_lengths_and_bombs_are_refused_within_a_memory_cap(tmp_path):
    command = [sys.executable, "-m", "tests.damage.bombs", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 50

"""What a restore downloads, and that a dry run predicts it."""

import os
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from coldfold_agent.listing import reader
from coldfold_agent.restore.stream import stream_file
from coldfold_agent.selection import PathSelection
from coldfold_common.errors import ColdfoldError
from coldfold_placement.policy import make_policy
from coldfold_storage import layout
from coldfold_storage.containers import read_slot_table
from coldfold_storage.runtime import Runtime
from tests.exit_codes import get_exit_code
from tests.harness import TINY_CHUNKING, Fleet, make_random_bytes, read_files
from tests.restore.support import Target, list_keys, record_container_reads, sum_read_bytes

MIB = 1 << 20


def restore_and_check_dry_run(target, system, snapshot, **options):
    fleet, before = system.fleet, read_files(target.root)
    snapshot = fleet.get_snapshot(snapshot)
    reads = record_container_reads(fleet)
    plan = target.restore(system, snapshot, dry_run=True, **options)
    assert not reads and read_files(target.root) == before
    usage_before = fleet.repository.metered.usage
    report = target.restore(system, snapshot, **options)
    used = fleet.repository.metered.usage - usage_before
    assert (plan.downloaded_bytes, plan.requests) == (used.get.size_bytes, used.requests)
    assert (plan.cost_usd, plan.files, plan.reused_bytes) == (
        report.cost_usd,
        report.files,
        report.reused_bytes,
    )
    return report, reads


def sum_block_bytes(fleet):
    containers = map(layout.parse_container_id, list_keys(fleet, layout.SLOTS))
    return sum(int(read_slot_table(fleet.store, container).sizes.sum()) for container in containers)


def read_with_cat(system, snapshot, name, *byte_range):
    chunks, path = [], os.fsencode(system.source / name)[1:]
    stream_file(system.agent, system.fleet.get_snapshot(snapshot), path, chunks.append, *byte_range)
    return b"".join(chunks)


def test_reuse_of_a_similar_image_downloads_only_the_difference(tmp_path, target):
    image = make_random_bytes(64 * MIB)
    runtime = Runtime()
    # The chunking key decides where blocks end, and so how much each change costs.
    runtime.random_bytes = random.Random(0).randbytes
    fleet = Fleet(tmp_path, runtime=runtime, policy=make_policy("aws"))
    nas = fleet.add_system("nas").write_files({"image": image})
    snapshot = nas.backup()
    older = bytearray(image)
    for index in range(5):
        older[index * 13 * MIB : index * 13 * MIB + len(image) // 500] = make_random_bytes(
            len(image) // 500 - 1, index + 1
        )
    nas.write_files({"image": older})
    report, _ = restore_and_check_dry_run(target, nas, snapshot, reuse=[nas.source])
    assert 0.01 < report.downloaded_bytes / len(image) < 0.03 and report.cost_usd > 0
    assert (target.get_path(nas) / "image").read_bytes() == image


def test_no_block_is_fetched_twice_however_far_apart(tmp_path, target, small_limits):
    fleet = Fleet(tmp_path, tiny=True, policy=make_policy("aws", classes="STANDARD", container_bytes=4096))
    shared = make_random_bytes(20_000)
    nas = fleet.add_system("nas").write_files(
        {
            "a": shared,
            "b": make_random_bytes(90_000, 1) + shared + make_random_bytes(60_000, 2),
            "c": shared,
            "run": b"ab" * 50_000,
        }
    )
    _, reads = restore_and_check_dry_run(target, nas, nas.backup())
    assert sum_read_bytes(reads) == sum_block_bytes(fleet)
    assert read_files(target.get_path(nas)) == nas.read_files()


def test_cat_fetches_no_block_twice(fleet, agent_system, small_limits):
    content = (
        make_random_bytes(20_000) + make_random_bytes(90_000, 1) + make_random_bytes(20_000) + b"ab" * 50_000
    )
    snapshot = agent_system.write_files({"file": content}).backup()
    reads = record_container_reads(fleet)
    assert read_with_cat(agent_system, snapshot, "file") == content
    assert sum_read_bytes(reads) == sum_block_bytes(fleet)


def test_blocks_at_the_target_are_not_downloaded(agent_system, target, small_limits):
    snapshot = agent_system.write_files(
        {
            "a-copy": make_random_bytes(30_000),
            "edited": make_random_bytes(30_000, 1),
            "same": make_random_bytes(30_000),
        }
    ).backup()
    target.write(
        agent_system,
        {"edited": b"inserted" + make_random_bytes(30_000, 1), "same": make_random_bytes(30_000)},
    )
    _, reads = restore_and_check_dry_run(target, agent_system, snapshot, overwrite=True)
    assert 0 < sum_read_bytes(reads) < 3000
    assert read_files(target.get_path(agent_system)) == agent_system.read_files()


def test_a_reused_file_that_changes_is_downloaded(fleet, agent_system, target, small_limits):
    files = {"a": make_random_bytes(500), "b": make_random_bytes(90_000, 1)}
    snapshot = agent_system.write_files(files).backup()
    agent_system.write_files({"a": None})
    record_container_reads(fleet, lambda _: agent_system.write_files({"b": make_random_bytes(90_000, 2)}))
    assert get_exit_code(target.restore(agent_system, snapshot, reuse=[agent_system.source])) == 0
    assert read_files(target.get_path(agent_system)) == files


def test_ranges_are_coalesced_according_to_prices(tmp_path, target):
    fleet = Fleet(tmp_path, chunking=TINY_CHUNKING, policy=make_policy("aws", classes="STANDARD"))
    sizes = {"1.want": 900, "2": 1000, "3.want": 900, "4": 50_000, "5.want": 900}
    nas = fleet.add_system("nas").write_files(
        {name: make_random_bytes(size, name) for name, size in sizes.items()}
    )
    snapshot = nas.backup()
    for egress, requests in ((True, 2), (False, 1)):
        target.root = tmp_path / f"egress-{egress}"
        _, reads = restore_and_check_dry_run(target, nas, snapshot, include=["*.want"], egress=egress)
        assert len(reads) == requests
        assert read_files(target.get_path(nas)) == {n: c for n, c in nas.read_files().items() if "want" in n}


def test_one_file_of_many_takes_at_most_eight_requests(agent_system, target, small_limits, monkeypatch):
    monkeypatch.setattr(reader, "_TAIL_BYTES", 100)
    agent_system.write_files(
        {
            f"{directory}/{n}": make_random_bytes(50, directory + str(n))
            for directory in "abc"
            for n in range(200)
        }
    )
    (agent_system.source / "b").chmod(0o750)
    report, _ = restore_and_check_dry_run(
        target, agent_system, agent_system.backup(), include=[f"{agent_system.source}/b/55"]
    )
    assert report.requests <= 8 and list(read_files(target.get_path(agent_system))) == ["b/55"]
    assert (target.get_path(agent_system) / "b").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize(
    ("include", "exclude", "expected"),
    [
        (["{source}/etc/"], [], ["etc/a.conf", "etc/ssh/b.conf", "etc/ssh/key"]),
        (["*.conf"], ["ssh"], ["etc/a.conf", "new\nline/c.conf"]),
        (["ssh/key", "[1].txt"], [], ["[1].txt", "etc/ssh/key"]),
        (["{source}/*/*.conf"], [], ["etc/a.conf", "new\nline/c.conf"]),
        (["/"], ["etc", "*.txt"], ["etcetera", "new\nline/c.conf"]),
    ],
)
def test_patterns_select_paths(agent_system, target, include, exclude, expected):
    names = ["etc/a.conf", "etc/ssh/b.conf", "etc/ssh/key", "etcetera", "[1].txt", "new\nline/c.conf"]
    snapshot = agent_system.write_files(dict.fromkeys(names, b"1")).backup()
    target.restore(
        agent_system,
        snapshot,
        include=[pattern.format(source=agent_system.source) for pattern in include],
        exclude=exclude,
    )
    assert sorted(read_files(target.get_path(agent_system))) == expected


def test_unmatched_patterns_and_missing_reuse_paths_fail_before_any_write(agent_system, target):
    snapshot = agent_system.write_files({"file": b"1"}).backup()
    with pytest.raises(ColdfoldError, match=r"nothing in snapshot .* matches 'flie'"):
        target.restore(agent_system, snapshot, include=["file", "flie"])
    with pytest.raises(ColdfoldError, match=r"--reuse .* does not exist"):
        target.restore(agent_system, snapshot, reuse=[target.root])
    assert not target.root.exists()


extents = st.tuples(st.integers(0, 4), st.integers(0, 9000))
contents = st.lists(extents, max_size=4).map(
    lambda drawn: b"".join(make_random_bytes(size, seed) if seed else bytes(size) for seed, size in drawn)
)
trees = st.dictionaries(st.sampled_from(["a", "b/c", "b/d", "e"]), contents)


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(trees, trees, st.booleans(), st.integers(0, 20_000), st.none() | st.integers(0, 20_000))
def test_arbitrary_files_overwrite_arbitrary_files(small_limits, files, present, threads, offset, length):
    with tempfile.TemporaryDirectory() as directory:
        nas = (
            Fleet(directory, runtime=Runtime() if threads else None, tiny=True)
            .add_system("nas")
            .write_files(files)
        )
        snapshot, target = nas.backup(), Target(Path(directory), os.geteuid())
        target.write(nas, present)
        assert get_exit_code(target.restore(nas, snapshot, overwrite=True)) == 0
        assert read_files(target.get_path(nas)) == present | files
        for name, content in files.items():
            assert read_with_cat(nas, snapshot, name, offset, length) == content[offset:][:length]


def test_a_wildcard_directory_followed_by_globstar_selects_nested_paths():
    assert [PathSelection(["*/**"]).matches(path) for path in (b"a", b"a/b", b"a/b/c")] == [False, True, True]

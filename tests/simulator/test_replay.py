"""Tests replay against precomputed bills and against invariants of any workload."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from coldfold_placement.packing import pack_blocks
from coldfold_placement.policy import make_policy
from coldfold_simulator.comparison import apply_paper_rules, restrict_to_tier
from coldfold_simulator.generator import build_workload
from coldfold_simulator.layout import GroupSegments, fill_containers
from coldfold_simulator.lower_bound import compute_lower_bound
from coldfold_simulator.replay import replay_workload
from coldfold_simulator.scenario import CostScenario, SourceSpec
from coldfold_simulator.workload import BackupWorkload, BlockGroups, GroupLifetimes, SimulatedSnapshots
from coldfold_storage.containers import SLOT_ENTRY_BYTES
from coldfold_storage.policy import DAYS_PER_MONTH, GB

AWS = make_policy("aws")
BLOCK_BYTES = 32768
GB_BLOCKS = GB // BLOCK_BYTES
PAYLOAD_RATIO = 1 - SLOT_ENTRY_BYTES / BLOCK_BYTES


def make_workload(days, block_count, lifetimes, snapshots):
    """Build a workload from rows of `GroupLifetimes` and of `SimulatedSnapshots`."""
    groups = BlockGroups(np.array(block_count), np.full(len(block_count), float(BLOCK_BYTES)))
    return BackupWorkload(
        days,
        groups,
        GroupLifetimes(*np.array(lifetimes).T),
        SimulatedSnapshots(*map(np.array, zip(*snapshots, strict=True))),
    )


def test_bill_for_one_cold_gigabyte_restored_twice():
    workload = make_workload(100, [GB_BLOCKS], [(0, 0, 0, 100)], [(0, 0, np.inf, 2 * 3.6525)])
    bill = replay_workload(workload, restrict_to_tier(AWS, 1))
    expected = {
        "storage": 0.004 * 100 / DAYS_PER_MONTH,
        "put": 64 * 0.00002,
        "get": 2 * 64 * 0.00001,
        "retrieval": 2 * 0.03 * PAYLOAD_RATIO,
        "early_deletion": 0,
        "minimum_size": 0,
    }
    assert {item: bill.items[item] for item in expected} == pytest.approx(expected)
    assert bill.items["egress"] == pytest.approx(2 * 0.09, rel=0.001)
    assert len(bill.months) == 4
    assert sum(sum(month.values()) for month in bill.months) == pytest.approx(bill.cost_usd)


def test_minimum_size_and_early_deletion_are_billed():
    workload = make_workload(
        60, [1, 4], [(0, 0, 0, 1), (1, 0, 1, 60)], [(0, 0, 3.0, 0.0), (0, 1, np.inf, 0.0)]
    )
    bill, byte_day = replay_workload(workload, restrict_to_tier(AWS, 1)), 0.004 / GB / DAYS_PER_MONTH
    # Scheduled for deletion by the GC of day 7, deleted a day later, and billed as 128 KiB for 90 days.
    assert bill.items["minimum_size"] == pytest.approx(3 * BLOCK_BYTES * 8 * byte_day)
    assert bill.items["early_deletion"] == pytest.approx(4 * BLOCK_BYTES * 82 * byte_day)


@pytest.mark.parametrize(("return_day", "uploads"), [(5, 1), (20, 2)])
def test_a_block_that_returns_is_uploaded_again_only_after_gc(return_day, uploads):
    lifetimes = [(0, 0, 0, 1), (0, 0, return_day, 30)]
    workload = make_workload(30, [GB_BLOCKS], lifetimes, [(0, day, day + 1.0, 0.0) for day in range(30)])
    assert (
        replay_workload(workload, AWS).uploaded_bytes
        == compute_lower_bound(workload, AWS).uploaded_bytes
        == uploads * GB
    )


def test_hot_copy_is_kept_until_its_snapshot_expires():
    snapshots = [(0, 0, 2000.0, 0.0), (1, 10, 40.0, 200.0), (1, 11, 12.0, 0.0)]
    bill = replay_workload(make_workload(90, [GB_BLOCKS], [(0, 0, 0, 90), (0, 1, 10, 11)], snapshots), AWS)
    assert (bill.uploaded_bytes, bill.items["retrieval"], bill.containers.rewritten) == (2 * GB, 0, 0)
    assert bill.stored_bytes == {"STANDARD": [GB, 0, 0], "GLACIER_IR": [GB, GB, GB]}


@given(st.lists(st.integers(1, 900), min_size=1, max_size=20))
def test_container_boundaries_match_pack(block_count):
    workload = make_workload(1, block_count, [(0, 0, 0, 1)], [(0, 0, 1.0, 0.0)])
    zeros = np.zeros(len(block_count), int)
    segments = GroupSegments(
        np.arange(len(block_count)), zeros, np.array(block_count), zeros, zeros, zeros, zeros
    )
    _, containers = fill_containers(workload, AWS, segments, zeros, zeros, zeros)
    assert (np.cumsum(containers.slot_count) - containers.slot_count).tolist() == pack_blocks(
        AWS, np.full(sum(block_count), BLOCK_BYTES)
    ).tolist()


SOURCES = st.builds(
    SourceSpec,
    size=st.sampled_from(["1KiB", "1GiB", "1PiB"]),
    daily_change_percent=st.sampled_from([0, 2, 100]),
    daily_delete_percent=st.sampled_from([0, 1, 100]),
    daily_growth_percent=st.sampled_from([0, 1]),
    max_run_blocks=st.sampled_from([1, 1024]),
    skewed=st.booleans(),
    shared_percent=st.sampled_from([0, 50, 100]),
    backup_every=st.sampled_from(["1d", "5d"]),
    keep=st.sampled_from(["0s", "36h", "forever", "keepAll", "dailyExcluded"]),
    restores_per_year=st.sampled_from([None, 0, 3, 200]),
)


@settings(max_examples=60)
@given(st.lists(SOURCES, min_size=1, max_size=3), st.booleans())
def test_restore_reads_each_block_exactly_once(sources, as_paper):
    workload = build_workload(CostScenario(years=0.15, sources=tuple(sources)))
    policy = make_policy("aws", classes="STANDARD,STANDARD_IA,GLACIER_IR")
    bill, bound = (
        replay_workload(workload, apply_paper_rules(policy) if as_paper else policy),
        compute_lower_bound(workload, policy),
    )
    assert bill.items["egress"] == pytest.approx(bound.items["egress"], rel=1e-6)
    assert (
        bill.uploaded_bytes
        >= workload.new_block_count.sum() * workload.scale * workload.groups.block_bytes.min() * 0.999999
    )
    assert np.isfinite(bill.cost_usd)


@pytest.mark.parametrize("skewed", [False, True])
def test_a_synthetic_source_changes_and_grows_as_stated(skewed):
    source = SourceSpec("100GiB", 2.0, 2.0, 0.5, 0.1, skewed=skewed, keep="7d")
    workload = build_workload(CostScenario(years=0.5, sources=(source,)))
    sizes = workload.snapshot_block_count
    assert sizes[0] * workload.scale * 40 * 1024 == pytest.approx(100 * GB, rel=0.001)
    assert sizes[-1] / sizes[0] == pytest.approx(1.12, rel=0.05)
    assert workload.new_block_count[1:].sum() == pytest.approx(
        0.02 * sizes[:-1].sum() + 0.006 * sizes[0] * 182, rel=0.05
    )


def test_shared_data_is_uploaded_once():
    static_source = SourceSpec("100GiB", daily_change_percent=0, shared_percent=40)
    workload = build_workload(CostScenario(years=0.01, sources=(static_source, static_source)))
    assert workload.new_block_count.sum() / workload.snapshot_block_count[0] == pytest.approx(1.6, rel=0.01)


def test_sampled_bill_approximates_full_bill():
    scenario = CostScenario(
        years=1, sample_blocks=10**9, sources=(SourceSpec("160GiB", keep="30d", restores_per_year=0.1),)
    )
    exact, sampled = build_workload(scenario), build_workload(replace(scenario, sample_blocks=None))
    assert exact.scale == 1 < 5 < sampled.scale
    assert replay_workload(sampled, AWS).cost_usd == pytest.approx(
        replay_workload(exact, AWS).cost_usd, rel=0.02
    )


def test_two_classes_cost_less_than_one_for_mixed_restore_rates():
    sources = tuple(SourceSpec("10TiB", keep="30d", restores_per_year=rate) for rate in (0.001, 5))
    workload = build_workload(CostScenario(years=1, sources=sources))
    mixed, hot, cold = (
        replay_workload(workload, policy).cost_without_egress_usd
        for policy in (AWS, restrict_to_tier(AWS, 0), restrict_to_tier(AWS, 1))
    )
    assert compute_lower_bound(workload, AWS).cost_without_egress_usd < mixed < 0.8 * min(hot, cold)

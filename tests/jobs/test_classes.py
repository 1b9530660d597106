"""Placement as the jobs carry it out."""

from dataclasses import replace

import pytest

from coldfold.workflows.jobs import apply_egress_pricing
from coldfold_jobs.costs import compute_costs
from coldfold_jobs.gc.batch import preview_gc
from coldfold_placement.policy import make_policy
from coldfold_storage import layout
from coldfold_storage.runtime import DAY
from tests.jobs.recipes_only import SyntheticRepository, make_fingerprints

HOT, COLD = 0, 1
BLOCK_BYTES = 64 << 10
BLOCKS = make_fingerprints(range(256))


@pytest.fixture
def repo():
    policy = make_policy("aws", classes="STANDARD,GLACIER_IR", container_bytes=4 << 20)
    return SyntheticRepository(policy=policy, block_bytes=BLOCK_BYTES, part_blocks=1000)


def make_retention(repo, days, restores_per_year):
    return {"expires": repo.runtime.now() + days * DAY, "restores_per_year": restores_per_year}


def get_classes(repo, prefix=layout.DATA):
    return {stored[1] for key, stored in repo.backend.objects.items() if key.startswith(prefix)}


def record_container_reads(repo):
    reads = []
    repo.repository.metered.observer = lambda request: (
        request.operation == "get" and request.key.startswith(layout.DATA) and reads.append(request.key)
    )
    return reads


def test_containers_are_packed_by_class_and_metadata_is_hot(repo):
    archive = repo.submit("a", BLOCKS, **make_retention(repo, 2000, 0))
    busy = repo.submit("b", BLOCKS[:128:2], **make_retention(repo, 300, 100))
    repo.complete_uploads()
    assert (repo.read_tiers(archive), repo.read_tiers(busy)) == ({HOT, COLD}, {HOT})
    assert len(repo.uploaded) == len(BLOCKS)
    assert get_classes(repo) == {"STANDARD", "GLACIER_IR"}
    assert {s[1] for key, s in repo.backend.objects.items() if not key.startswith(layout.DATA)} == {None}


def test_hot_reference_gets_a_second_copy_that_is_deleted_without_a_rewrite(repo):
    archive = repo.backup("a", BLOCKS, **make_retention(repo, 2000, 0))
    quiet = repo.backup("b", BLOCKS, **make_retention(repo, 30, 0.1))
    assert len(repo.uploaded) == 256
    busy = repo.backup("c", BLOCKS, **make_retention(repo, 30, 200))
    assert (repo.read_tiers(quiet), repo.read_tiers(busy), len(repo.uploaded)) == ({COLD}, {HOT}, 512)
    later = repo.backup("d", BLOCKS, **make_retention(repo, 2000, 0))
    assert repo.read_tiers(later) == {HOT}

    reads = record_container_reads(repo)
    repo.gc()
    assert repo.read_tiers(busy) == {HOT}
    repo.forget(busy)
    repo.gc()
    assert reads == []
    assert (get_classes(repo), repo.count_stored_slots()) == ({"GLACIER_IR"}, 256)
    assert repo.restore_fingerprints(later) == repo.restore_fingerprints(archive) == BLOCKS


def test_hot_copy_that_is_not_uploaded_falls_back_to_the_cold_copy(repo):
    repo.backup("a", BLOCKS, **make_retention(repo, 2000, 0))
    busy = repo.submit("b", BLOCKS, **make_retention(repo, 30, 200))
    repo.dedup()
    repo.upload("b", unavailable=BLOCKS)
    repo.dedup()
    assert (repo.get_snapshot_state(busy), repo.read_tiers(busy)) == ("ready", {COLD})


def test_blocks_move_to_the_cold_class_when_their_hot_reference_is_dropped(repo):
    archive = repo.submit("a", BLOCKS, **make_retention(repo, 2000, 0))
    busy = repo.submit("b", BLOCKS, **make_retention(repo, 300, 100))
    repo.complete_uploads()
    repo.forget(busy)
    plan = repo.gc().plan
    assert plan.bytes_changing_class == plan.bytes_rewritten > 0
    assert plan.savings_usd > plan.cost_usd > 0
    assert (get_classes(repo), repo.restore_fingerprints(archive)) == ({"GLACIER_IR"}, BLOCKS)


def test_gc_reads_only_the_cold_containers_that_it_rewrites(repo):
    old = repo.backup("a", BLOCKS, **make_retention(repo, 2000, 0))
    repo.backup("a", BLOCKS[:4] + BLOCKS[70:], **make_retention(repo, 2000, 0))
    first, *others = repo.list_keys(layout.DATA)
    repo.runtime.sleep(100 * DAY)
    repo.forget(old)
    reads = record_container_reads(repo)
    (kept,) = preview_gc(repo.repository, repo.engine, 0).plan.garbage_kept
    assert (kept.storage_class, kept.size_bytes) == ("GLACIER_IR", pytest.approx(6 * BLOCK_BYTES, rel=0.01))
    assert repo.gc().counts["containers_rewritten"] == 1
    assert set(reads) == {first}
    assert set(others) < set(repo.list_keys(layout.DATA))


def test_costs_add_up(repo):
    full = repo.backup("a", BLOCKS, **make_retention(repo, 2000, 0))
    repo.backup("b", BLOCKS[:96], **make_retention(repo, 2000, 0))
    stored_bytes, gb = repo.sum_stored_bytes(layout.DATA), 2**30
    bill = compute_costs(repo.repository, repo.engine, {full})
    assert [cost.size_bytes for cost in bill.classes] == [0, stored_bytes]
    assert bill.classes[COLD].monthly_cost_usd == pytest.approx(stored_bytes / gb * 0.004)
    assert [cost.size_bytes / stored_bytes for cost in bill.systems] == pytest.approx([208 / 256, 48 / 256])
    assert bill.saved_by_dedup.monthly_cost_usd == pytest.approx(stored_bytes * 96 / 256 / gb * 0.023)
    assert bill.monthly_placement_savings_usd == pytest.approx(stored_bytes / gb * (0.023 - 0.004))
    assert bill.freed_by_forgetting.size_bytes == pytest.approx(stored_bytes * 160 / 256, abs=2)
    assert bill.garbage == []


def test_gc_on_a_cloud_counts_egress_unless_it_is_in_the_region(repo):
    old = repo.backup("a", BLOCKS, **make_retention(repo, 60, 100))
    repo.backup("a", BLOCKS[::2], **make_retention(repo, 60, 100))
    repo.forget(old)
    on_cloud = replace(repo.repository, location="gs://bucket")
    rewritten = [
        preview_gc(
            apply_egress_pricing(on_cloud, in_region=in_region), repo.engine, 0
        ).plan.containers_rewritten
        for in_region in (True, False)
    ]
    assert rewritten == [4, 0]

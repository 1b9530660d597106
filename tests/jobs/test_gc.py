import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coldfold_common.errors import ColdfoldError, DamageError
from coldfold_jobs.gc import batch, mark, rewrite
from coldfold_jobs.gc.batch import preview_gc
from coldfold_jobs.retention import set_hold, undo_forget
from coldfold_placement.policy import make_policy
from coldfold_storage import layout
from coldfold_storage.runtime import DAY, HOUR
from tests.jobs.recipes_only import SyntheticRepository, make_fingerprint, make_fingerprints

ALL, EVEN = make_fingerprints(range(64)), make_fingerprints(range(0, 64, 2))


def make_half_dead_containers(repo):
    old, kept = repo.backup("a", ALL), repo.backup("a", EVEN)
    repo.forget(old)
    return kept


def select_snapshot(name):
    return lambda snapshots: [snapshot for snapshot in snapshots if snapshot.id == name]


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.lists(st.integers(0, 70), max_size=50), st.booleans()), min_size=1, max_size=7))
def test_exactly_the_live_blocks_remain_stored_and_indexed(steps):
    repo, live = SyntheticRepository(part_blocks=9, bucket_entries=32), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mark, "MAX_RANGE_CONTAINERS", 3)
        for block_ids, forgets_oldest in steps:
            blocks = [make_fingerprint(block_id, shared_prefixes=True) for block_id in block_ids]
            missing = set(blocks).difference(*live.values())
            repo.uploaded.clear()
            live[repo.backup("a", blocks)] = blocks
            assert sorted(repo.uploaded) == sorted(missing)
            if forgets_oldest:
                repo.forget(oldest := next(iter(live)))
                del live[oldest]
            assert repo.gc().problems == []
            assert {name: repo.restore_fingerprints(name) for name in live} == live
            assert repo.count_stored_slots() == len(set().union(*live.values()))


def test_rewriting_keeps_file_order():
    repo = SyntheticRepository()
    kept = make_half_dead_containers(repo)
    repo.gc()
    assert repo.read_addresses(kept) == sorted(repo.read_addresses(kept))
    assert repo.list_keys(layout.DATA) == repo.list_keys(f"{layout.DATA}{layout.GC_UPLOADER}/")


def test_the_dry_run_is_the_plan_that_runs_and_changes_nothing():
    repo = SyntheticRepository()
    make_half_dead_containers(repo)
    before = repo.list_keys("")
    plan = preview_gc(repo.repository, repo.engine, 0).plan
    assert repo.list_keys("") == before
    data_bytes = repo.sum_stored_bytes(layout.DATA)
    assert repo.gc().plan == plan
    assert list(plan.snapshots_dropped.values()) == ["forgotten"]
    assert data_bytes - repo.sum_stored_bytes(layout.DATA) == pytest.approx(plan.bytes_freed, rel=0.02)


def test_nothing_is_deleted_before_the_undo_and_grace_periods_end():
    repo = SyntheticRepository()
    name = repo.backup("a", ALL)
    containers = repo.list_keys(layout.DATA)
    repo.forget(name)
    repo.runtime.sleep(7 * DAY - HOUR)
    repo.gc(None)
    undo_forget(repo.repository, select_snapshot(name))
    repo.runtime.sleep(2 * HOUR)
    repo.gc(None)
    assert repo.restore_fingerprints(name) == ALL
    repo.forget(name)
    repo.runtime.sleep(7 * DAY)
    repo.gc(None)
    repo.runtime.sleep(DAY - HOUR)
    repo.gc(None)
    assert repo.list_keys(layout.DATA) == containers
    repo.runtime.sleep(HOUR)
    repo.finalize()
    assert (
        repo.list_keys(layout.DATA) == repo.list_keys(layout.SLOTS) == repo.list_keys(layout.LISTINGS) == []
    )


def test_expiry_skips_last_copies_and_held_or_unfinished_snapshots():
    repo = SyntheticRepository()
    manifest_fields = {"expires": repo.runtime.now() + DAY}
    expired, held, last = (repo.backup("silent", make_fingerprints([n]), **manifest_fields) for n in range(3))
    other_series = repo.backup("silent", make_fingerprints([3]), series="logs", **manifest_fields)
    set_hold(repo.repository, select_snapshot(held))
    uploading = repo.submit("silent", make_fingerprints([0, 4]), **manifest_fields)
    repo.dedup()
    repo.runtime.sleep(10 * DAY)
    assert repo.gc().plan.snapshots_dropped == {expired: "expired"}
    assert set(repo.read_state().snapshots) == {held, last, other_series, uploading}
    with pytest.raises(ColdfoldError, match="is held"):
        repo.forget(held)


def test_an_uploading_snapshot_loses_nothing():
    repo = SyntheticRepository()
    old = repo.backup("a", ALL)
    blocks = EVEN + make_fingerprints(range(100, 130))
    name = repo.submit("b", blocks)
    repo.dedup()
    repo.upload("b", max_count=1)
    unconfirmed = repo.write_containers("b")
    repo.forget(old)
    assert repo.gc().counts["containers_rewritten"]
    repo.send_receipt("b", unconfirmed)
    repo.finalize()
    assert (repo.get_snapshot_state(name), repo.restore_fingerprints(name)) == ("ready", blocks)


def test_dropping_an_owner_reassigns_its_blocks_to_waiting_snapshots():
    repo = SyntheticRepository()
    waiter, owner = repo.submit("waiter", EVEN), repo.submit("owner", ALL)
    repo.dedup()
    repo.write_containers("owner")
    repo.forget(owner)
    repo.gc()
    assert repo.list_keys(layout.DATA) == []
    repo.complete_uploads()
    assert repo.restore_fingerprints(waiter) == EVEN


def test_an_unreadable_live_recipe_stops_all_deletion():
    repo = SyntheticRepository()
    kept = make_half_dead_containers(repo)
    repo.truncate_object(repo.read_state().snapshots[kept].parts[0].key)
    before = set(repo.list_keys(""))
    with pytest.raises(DamageError, match=kept):
        repo.gc()
    assert before <= set(repo.list_keys(""))


def test_corrupt_container_is_reported_and_not_rewritten():
    repo = SyntheticRepository()
    repo.forget(repo.backup("a", ALL))
    repo.backup("a", ALL[1::2])
    corrupt_key = repo.list_keys(layout.DATA)[1]
    repo.truncate_object(corrupt_key)
    report = repo.gc()
    assert report.damage_found
    assert [key for key in repo.list_keys(layout.DATA) if layout.GC_UPLOADER not in key] == [corrupt_key]


def test_submit_without_a_manifest_is_swept_after_its_timeout_regardless_of_grace():
    repo = SyntheticRepository()
    name = repo.submit("a", ALL)
    key = layout.make_manifest_key("a", name)
    manifest = repo.store.get(key)
    repo.store.delete([key])
    repo.runtime.sleep(27 * DAY)
    repo.gc()
    assert repo.list_keys(layout.RECIPES)
    repo.runtime.sleep(DAY)
    repo.gc(None)
    repo.store.create(key, manifest)
    repo.dedup()
    assert repo.get_snapshot_state(name) == "failed"
    repo.gc()
    assert repo.list_keys(layout.RECIPES) == repo.list_keys(layout.LISTINGS) == []


def test_long_gc_releases_the_lease_between_slices(monkeypatch):
    monkeypatch.setattr(batch, "SLICE_SECONDS", -1)
    monkeypatch.setattr(rewrite, "MAX_TASK_CONTAINERS", 3)
    repo, between = SyntheticRepository(), []
    kept = make_half_dead_containers(repo)
    sleep = repo.runtime.sleep

    def back_up_in_the_pause(seconds):
        sleep(seconds)
        if seconds > 1:
            between.append(repo.backup("b", ALL[::4]))

    repo.runtime.sleep = back_up_in_the_pause
    assert len(repo.gc().runs) == len(between) + 1 == 3
    assert repo.count_stored_slots() == len(EVEN)
    assert [repo.restore_fingerprints(name) for name in (kept, *between)] == [EVEN, ALL[::4], ALL[::4]]


def test_a_gc_that_pays_egress_does_not_download_garbage():
    block_bytes, read = 1 << 16, []
    policy = make_policy("aws", classes="STANDARD", gc_pays_egress=True)
    repo = SyntheticRepository(policy=policy, block_bytes=block_bytes)
    old = repo.backup("a", ALL[:40])
    repo.backup("a", [ALL[0], ALL[39]])
    repo.forget(old)
    repo.repository.metered.observer = read.append
    assert repo.gc().counts["containers_rewritten"] == 1
    downloads = [
        request for request in read if request.operation == "get" and request.key.startswith(layout.DATA)
    ]
    assert sum(request.size_bytes for request in downloads) == 2 * block_bytes

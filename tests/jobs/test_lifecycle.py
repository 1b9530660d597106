"""Changed sources, late owners and bad receipts."""

from coldfold_jobs.dedup.batch import run_batch_dedup
from coldfold_storage import layout
from coldfold_storage.plans import UploadedContainer
from coldfold_storage.runtime import DAY, HOUR
from tests.jobs.recipes_only import SyntheticRepository, make_fingerprint, make_fingerprints

BLOCKS = make_fingerprints(range(40))


def submit_overlapping_snapshots(repo):
    """The owner is the newer one."""
    waiter, owner = (
        repo.submit("waiter", BLOCKS),
        repo.submit("owner", BLOCKS + make_fingerprints(range(100, 140))),
    )
    repo.dedup()
    return waiter, owner


def test_a_snapshot_is_ready_only_when_every_block_is_confirmed():
    repo = SyntheticRepository()
    waiter, owner = submit_overlapping_snapshots(repo)
    repo.upload("owner", max_count=2)
    repo.finalize()
    assert (repo.get_snapshot_state(waiter), repo.get_snapshot_state(owner)) == ("uploading", "uploading")
    repo.upload("owner")
    repo.finalize()
    assert (repo.get_snapshot_state(waiter), repo.get_snapshot_state(owner)) == ("ready", "ready")
    assert (
        repo.list_keys(layout.RECIPES)
        == repo.list_keys(layout.RECEIPTS)
        == repo.list_keys(layout.SUBMITS)
        == []
    )


def test_block_unavailable_at_its_owner_is_uploaded_by_another_system():
    repo = SyntheticRepository()
    waiter, owner = submit_overlapping_snapshots(repo)
    repo.upload("owner", unavailable=BLOCKS[3:20])
    repo.finalize()
    assert (repo.get_snapshot_state(waiter), repo.get_snapshot_state(owner)) == ("uploading", "uploading")
    repo.complete_uploads()
    assert (repo.get_snapshot_state(waiter), repo.get_snapshot_state(owner)) == ("ready", "ready")
    assert repo.restore_fingerprints(owner)[:40] == repo.restore_fingerprints(waiter) == BLOCKS
    assert len(repo.uploaded) == 80
    assert not any(
        part.requested_count for snapshot in repo.read_state().snapshots.values() for part in snapshot.parts
    )


def test_unavailable_block_makes_the_snapshot_partial_until_a_backup_uploads_it():
    repo = SyntheticRepository()
    name = repo.submit("a", BLOCKS)
    repo.dedup()
    repo.upload("a", unavailable=BLOCKS[5:7])
    repo.finalize()
    assert repo.get_snapshot_state(name) == "partial"
    assert repo.restore_fingerprints(name) == [*BLOCKS[:5], None, None, *BLOCKS[7:]]
    repo.gc()
    repo.backup("b", BLOCKS[5:6])
    assert repo.get_snapshot_state(name) == "partial"
    repo.backup("b", BLOCKS[6:7])
    assert (repo.get_snapshot_state(name), repo.restore_fingerprints(name)) == ("ready", BLOCKS)


def test_snapshot_becomes_partial_after_three_failed_uploads():
    repo = SyntheticRepository()
    name = repo.submit("a", [make_fingerprint(1)] * 30)
    for _ in range(3):
        assert repo.dedup().counts["blocks_to_upload"] == 1
        repo.upload("a", unavailable=[make_fingerprint(1)])
        repo.finalize()
    assert repo.get_snapshot_state(name) == "partial"


def test_slow_owner_delays_others_only_until_the_deadline():
    repo = SyntheticRepository()
    waiter, owner = submit_overlapping_snapshots(repo)
    repo.runtime.sleep(DAY - HOUR)
    repo.upload("owner", max_count=1)
    late = repo.write_containers("owner")[1:]
    assert repo.finalize().problems == []
    repo.runtime.sleep(HOUR)
    assert "missed its deadline" in repo.finalize().problems[0]
    repo.send_receipt("owner", late)
    repo.dedup()
    assert repo.get_snapshot_state(waiter) == "uploading", "a late receipt revives nothing"
    repo.upload("waiter")
    repo.finalize()
    assert repo.restore_fingerprints(waiter) == BLOCKS
    repo.complete_uploads()
    assert (repo.get_snapshot_state(waiter), repo.get_snapshot_state(owner)) == ("ready", "ready")


def test_a_dead_owner_does_not_take_blocks_back_from_a_slow_one():
    repo = SyntheticRepository()
    waiter, dead = submit_overlapping_snapshots(repo)
    repo.runtime.sleep(DAY)
    repo.dedup()
    for _ in range(5):
        repo.runtime.sleep(DAY - HOUR)
        repo.upload("waiter", max_count=1)
        assert "containers_abandoned" not in repo.dedup().counts
    assert repo.get_snapshot_state(waiter) == "ready"
    repo.runtime.sleep(10 * DAY)
    repo.finalize()
    assert (repo.get_snapshot_state(dead), repo.read_state().plans) == ("failed", [])


def test_sole_owner_does_not_time_out_while_it_makes_progress():
    repo = SyntheticRepository()
    first = repo.submit("a", BLOCKS)
    repo.dedup()
    queued = repo.submit("a", make_fingerprints(range(50, 55)))
    repo.dedup()
    for _ in range(6):
        repo.runtime.sleep(13 * DAY)
        repo.finalize()
        repo.upload("a", max_count=1)
        repo.finalize()
    assert (repo.get_snapshot_state(first), repo.get_snapshot_state(queued)) == ("ready", "ready")


def test_snapshots_of_two_inactive_systems_both_fail():
    repo = SyntheticRepository()
    names = [repo.submit(system, BLOCKS) for system in "ab"]
    for _ in range(20):
        repo.dedup()
        repo.runtime.sleep(DAY)
    assert [repo.get_snapshot_state(name) for name in names] == ["failed", "failed"]


def test_corrupt_receipt_is_reported_and_skipped():
    repo = SyntheticRepository()
    good, bad = repo.submit("good", BLOCKS[:20]), repo.submit("bad", BLOCKS[20:])
    repo.dedup()
    repo.upload("good")
    key = repo.upload("bad")
    repo.truncate_object(key)
    (problem,) = repo.finalize().problems
    assert key in problem
    assert (repo.get_snapshot_state(good), repo.get_snapshot_state(bad)) == ("ready", "uploading")
    repo.complete_uploads()
    assert repo.get_snapshot_state(bad) == "ready"


def test_receipts_are_checked_against_plans_and_stored_objects():
    repo = SyntheticRepository()
    name = repo.submit("a", BLOCKS)
    repo.dedup()
    first, second, third, *rest = repo.write_containers("a")
    repo.send_receipt("other", [first])
    repo.send_receipt("a", [UploadedContainer(first.container_id, second.slot_table)])
    repo.store.delete([layout.make_container_key("a", second.container_id)])
    repo.truncate_object(layout.make_container_key("a", third.container_id))
    repo.send_receipt("a", [second, third, *rest])
    report = repo.finalize()
    assert len(report.problems) == 4
    assert report.counts["containers_confirmed"] == len(rest)
    assert repo.get_snapshot_state(name) == "uploading"
    repo.complete_uploads()
    assert (repo.get_snapshot_state(name), repo.restore_fingerprints(name)) == ("ready", BLOCKS)


def test_replanning_does_not_extend_the_deadline_of_an_inactive_owner():
    repo = SyntheticRepository()
    waiter = repo.submit("waiter", BLOCKS)
    repo.submit("dead", BLOCKS[:20])
    repo.submit("changed", BLOCKS[20:])
    repo.dedup()
    repo.runtime.sleep(DAY - HOUR)
    repo.upload("changed", unavailable=BLOCKS)
    repo.dedup()
    repo.runtime.sleep(HOUR)
    repo.dedup()
    repo.upload("waiter")
    repo.finalize()
    assert repo.get_snapshot_state(waiter) == "ready"


def test_inactive_sole_source_of_a_block_delays_others_by_one_deadline():
    repo = SyntheticRepository()
    waiter, owner = submit_overlapping_snapshots(repo)
    repo.runtime.sleep(DAY)
    repo.dedup()
    repo.upload("waiter", unavailable=BLOCKS[:1])
    repo.dedup()
    assert repo.get_snapshot_state(waiter) == "partial"
    repo.complete_uploads()
    assert (
        repo.get_snapshot_state(owner),
        repo.get_snapshot_state(waiter),
        repo.restore_fingerprints(waiter),
    ) == ("ready", "ready", BLOCKS)


def test_agent_that_crashes_in_every_backup_does_not_own_the_same_blocks_again():
    repo = SyntheticRepository()
    waiter, _ = submit_overlapping_snapshots(repo)
    repo.runtime.sleep(DAY)
    run_batch_dedup(repo.repository, repo.engine, preferred_snapshot_id=repo.submit("owner", BLOCKS))
    repo.upload("waiter")
    repo.finalize()
    assert repo.get_snapshot_state(waiter) == "ready"


def test_snapshots_of_an_inactive_system_share_one_inactivity_timeout():
    repo = SyntheticRepository()
    names = [repo.submit("dead", BLOCKS) for _ in range(3)]
    for _ in range(17):
        repo.dedup()
        repo.runtime.sleep(DAY)
    assert [repo.get_snapshot_state(name) for name in names] == ["failed"] * 3

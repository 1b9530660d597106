"""An owner without progress loses awaited blocks in 30 minutes, and no other owner does."""

import json

import msgspec
import pytest

from coldfold_storage import layout
from coldfold_storage.plans import Receipt
from coldfold_storage.runtime import DAY, HOUR, MINUTE
from coldfold_storage.timeouts import Timeouts
from tests.jobs.recipes_only import SyntheticRepository, make_fingerprints
from tests.jobs.test_lifecycle import BLOCKS, submit_overlapping_snapshots


def send_receipt(repo, system, **fields):
    Receipt([], **fields).write(repo.store, layout.make_receipt_prefix(system) + repo.runtime.generate_name())


def count_revoked(repo, after_seconds):
    repo.runtime.sleep(after_seconds)
    return repo.dedup().counts.get("containers_abandoned", 0)


@pytest.mark.parametrize("delivered_count", [0, 1])
def test_killed_owner_is_displaced_after_30_minutes(delivered_count):
    repo = SyntheticRepository()
    waiter, _ = submit_overlapping_snapshots(repo)
    repo.upload("owner", max_count=delivered_count)
    assert not count_revoked(repo, 1)
    assert not count_revoked(repo, 29 * MINUTE)
    assert count_revoked(repo, MINUTE)
    repo.upload("waiter")
    repo.finalize()
    assert (repo.get_snapshot_state(waiter), repo.restore_fingerprints(waiter)) == ("ready", BLOCKS)


def test_timeouts_from_release_0_1_0_get_the_stall_timeout():
    stored = json.dumps({"deadline_seconds": DAY, "silence_seconds": 14 * DAY})
    assert msgspec.json.decode(stored, type=Timeouts).stall_seconds == 30 * MINUTE


def test_progress_on_an_earlier_plan_or_a_heartbeat_keeps_the_owner():
    repo = SyntheticRepository()
    earlier = repo.submit("owner", make_fingerprints(range(200, 300)))
    repo.dedup()
    submit_overlapping_snapshots(repo)
    for _ in range(3):
        repo.upload("owner", max_count=1)
        assert not count_revoked(repo, 20 * MINUTE)
        send_receipt(repo, "owner", active_snapshots=[earlier])
        assert not count_revoked(repo, 20 * MINUTE)
    assert count_revoked(repo, 30 * MINUTE)


def test_receipt_of_another_system_neither_extends_nor_releases_a_plan():
    repo = SyntheticRepository()
    _, owner = submit_overlapping_snapshots(repo)
    plans = repo.read_state().plans
    send_receipt(repo, "waiter", active_snapshots=[owner], released=plans[0].pending)
    assert not count_revoked(repo, 20 * MINUTE)
    assert repo.read_state().plans == plans
    assert count_revoked(repo, 10 * MINUTE)


def test_two_hourly_agents_do_not_displace_each_other_forever():
    """Each agent runs just after it has lost its plans, at the worst possible phase."""
    repo = SyntheticRepository()
    snapshot_ids = [repo.submit(system, BLOCKS) for system in ("a", "b")]
    repo.dedup()
    for system in ("b", "a") * 3:
        count_revoked(repo, HOUR / 2)
        repo.upload(system)
    repo.finalize()
    assert [repo.get_snapshot_state(snapshot_id) for snapshot_id in snapshot_ids] == ["ready", "ready"]


def test_agent_displaces_a_dead_agent_with_the_same_system_name():
    repo = SyntheticRepository()
    waiter = repo.submit("twin", BLOCKS, agent="alive")
    repo.submit("twin", BLOCKS, agent="dead")
    repo.dedup()
    assert count_revoked(repo, 30 * MINUTE)
    assert {plan.snapshot_id for plan in repo.read_state().plans} == {waiter}
    assert list(repo.read_state().overdue_uploaders) == ["twin/dead"]

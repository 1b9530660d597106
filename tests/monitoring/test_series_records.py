"""The repository remembers each series until `retire`."""

from dataclasses import replace

import pytest

from coldfold.workflows.retire import SeriesPattern, retire_series
from coldfold.workflows.status import gather_status
from coldfold_common.errors import ColdfoldError
from coldfold_storage.catalogue import read_catalogue
from coldfold_storage.commits import read_newest_commit
from coldfold_storage.runtime import DAY
from coldfold_storage.series import update_records
from coldfold_storage.snapshots import Manifest, Snapshot
from tests.damage.fleets import DamageableFleet
from tests.monitoring.support import (
    change_state,
    drop_all_snapshots,
    list_problems,
    make_agent_system,
    publish_sets,
    run_gc,
)


def retire(fleet, glob, agent=None, **options):
    retirement = retire_series(fleet.repository, SeriesPattern(glob, agent), **options)
    return [(series.system, series.series, series.agent) for series in retirement.retired]


def test_retire_ends_monitoring_until_a_new_snapshot(fleet):
    nas_system = make_agent_system(fleet, "nas", "a1")
    nas_system.backup(series="home")
    nas_system.submit(series="home")
    fleet.runtime.sleep(3 * DAY)
    assert retire(fleet, "nas/h*", dry_run=True) == [("nas", "home", "a1")]
    assert list_problems(fleet) == ["overdue"]
    retire(fleet, "nas/h*")
    fleet.dedup()
    assert list_problems(fleet) == []
    nas_system.submit(series="home")
    assert list_problems(fleet) == ["overdue"]
    nas_system.backup(series="home")
    fleet.runtime.sleep(30 * DAY)
    assert list_problems(fleet) == ["overdue"]


def test_retire_selects_by_system_series_and_agent(fleet):
    for name, agent_id in (("web-1", "a1"), ("web-1", "b2"), ("web-2", "c3")):
        make_agent_system(fleet, name, agent_id).backup(series="logs/[old]")
    assert len(retire(fleet, "WEB-*", dry_run=True)) == 3
    assert retire(fleet, "web-1/logs/[old]", "b") == [("web-1", "logs/[old]", "b2")]
    commit = read_newest_commit(fleet.store)
    for glob, agent in (("web", None), ("web-1/home", None), ("web-1", "c3"), ("web-1", "")):
        with pytest.raises(ColdfoldError, match="no series"):
            retire(fleet, glob, agent)
    assert read_newest_commit(fleet.store) == commit


def test_a_retired_set_is_expected_again_when_it_is_published_anew(fleet):
    nas_system = make_agent_system(fleet, "nas", "a1")
    nas_system.backup()
    publish_sets(nas_system, home="1d")
    retire(fleet, "nas/home")
    publish_sets(nas_system, home="1h")
    assert list_problems(fleet) == []
    publish_sets(nas_system)
    fleet.runtime.sleep(1)
    publish_sets(nas_system, home="1d")
    assert list_problems(fleet) == ["pending"]


def test_release_lets_the_last_snapshot_expire_at_its_date(fleet):
    nas_system = make_agent_system(fleet, "nas", "a1")
    ids = {keep: nas_system.backup(series=keep, keep=keep) for keep in ("1d", "1y", "forever")}
    retire(fleet, "nas")
    fleet.runtime.sleep(2 * DAY)
    run_gc(fleet)
    assert len(fleet.list_snapshots()) == 3
    retire(fleet, "nas", release=True)
    run_gc(fleet)
    assert [snapshot.id for snapshot in fleet.list_snapshots()] == [ids["1y"], ids["forever"]]
    assert list_problems(fleet) == []


def test_a_new_snapshot_protects_the_released_ones_again(fleet):
    nas_system = make_agent_system(fleet, "nas", "a1")
    complete = nas_system.backup(series="home", keep="1d")
    retire(fleet, "nas", release=True)
    nas_system.write_files({"file": None}).backup(series="home", keep="1d")
    fleet.runtime.sleep(2 * DAY)
    run_gc(fleet)
    assert complete in [snapshot.id for snapshot in fleet.list_snapshots()]


def test_the_records_survive_the_loss_of_the_repository_state(tmp_path):
    populated_repository = DamageableFleet(tmp_path)
    populated_repository.add_system("nas").write_files({"file": b"content"}).backup(series="home")
    drop_all_snapshots(populated_repository)
    populated_repository.remove_objects(read_newest_commit(populated_repository.store).state_key)
    populated_repository.repair()
    assert list_problems(populated_repository, "never") == ["no_snapshots"]
    assert populated_repository.check("data").damage == []


def test_the_first_agent_inherits_a_series_without_an_agent_id(fleet):
    nas_system = make_agent_system(fleet, "nas", "")
    nas_system.backup(series="home")
    nas_system.agent = replace(nas_system.agent, id="a1")
    for step in (lambda: publish_sets(nas_system, home="1d"), lambda: nas_system.submit(series="home")):
        step()
        assert list_problems(fleet) == []
    fleet.runtime.sleep(3 * DAY)
    nas_system.backup(series="home")
    assert list_problems(fleet) == []
    [record] = read_catalogue(fleet.repository, "nas").series
    assert (record.agent, record.snapshot_count) == ("a1", 3)


def test_a_set_that_inherits_a_series_without_an_agent_id_can_be_retired(fleet):
    nas_system = make_agent_system(fleet, "nas", "")
    nas_system.backup(series="home")
    nas_system.agent = replace(nas_system.agent, id="a1")
    publish_sets(nas_system, home="1d")
    retire(fleet, "nas/home")
    fleet.runtime.sleep(3 * DAY)
    assert list_problems(fleet) == []


def test_an_unknown_series_is_expected_only_while_it_has_snapshots(fleet):
    snapshot_id = make_agent_system(fleet, "nas", "").backup(series="default")

    def convert_to_first_release(state):
        state.snapshots[snapshot_id].manifest.sources_label = ""
        state.series = []

    change_state(fleet, convert_to_first_release)
    fleet.runtime.sleep(3 * DAY)
    assert list_problems(fleet) == ["overdue"]
    drop_all_snapshots(fleet)
    assert gather_status(fleet.repository).systems == []
    assert read_catalogue(fleet.repository, "nas").series == []


def test_snapshots_without_a_record_are_counted_once():
    snapshots = {name: Snapshot(Manifest(name, "nas", 1.0, series="home"), "ready") for name in "ab"}
    [record] = update_records([], snapshots.values(), recorded_ids=snapshots)
    assert record.snapshot_count == 2
    assert update_records([record], snapshots.values(), recorded_ids=snapshots) == [record]

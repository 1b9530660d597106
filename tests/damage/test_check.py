"""What a check reads, reports and records."""

import calendar

import numpy as np
import pytest

from coldfold_common.errors import TransientError, UsageError
from coldfold_jobs.check.selection import DataSubset
from coldfold_jobs.report import JobReport
from coldfold_jobs.run import run_job
from coldfold_placement.policy import make_policy
from coldfold_storage import layout
from coldfold_storage.containers import build_container, read_slot_table
from coldfold_storage.lease import acquire_lease
from coldfold_storage.recipes import ProcessedRecipe
from coldfold_storage.runtime import DAY
from coldfold_storage.store.base import AccessDeniedError, OfflineError
from coldfold_storage.tables.index import read_index_run, write_index_run
from tests.damage.fleets import DamageableFleet, RecordingStore, build_two_system_fleet, make_noise
from tests.exit_codes import get_exit_code


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return build_two_system_fleet(tmp_path_factory.mktemp("check"))


def get_file_names(affected):
    return {row.id: [path.rpartition("/")[2] for path in row.files] for row in affected}


def test_check_of_intact_repository_writes_nothing_and_structure_reads_no_data(template):
    fleet = template[0].copy(RecordingStore)
    assert get_exit_code(fleet.check()) == 0
    read = {key.partition("/")[0] for operation, key in fleet.recorder.requests if operation == "get"}
    assert "slots" in read and not read & {"data", "listings"}
    assert get_exit_code(fleet.check("checksums")) == get_exit_code(fleet.check("data")) == 0
    assert {operation for operation, _ in fleet.recorder.requests} <= {"get", "head", "list"}


@pytest.mark.parametrize("depth", ["checksums", "data"])
def test_corrupt_block_is_mapped_to_files_and_resupplied_by_another_system(template, depth):
    fleet, nas, web = template[0].copy(), *template[1:]
    fleet.flip_bit(*fleet.locate_file(nas, "shared"))
    assert get_exit_code(fleet.check()) == 0

    report = fleet.check(depth, key=True)
    assert (get_exit_code(report), get_file_names(report.affected)) == (6, {nas: ["shared"], web: ["shared"]})
    assert fleet.get_states() == {nas: "damaged", web: "damaged"}
    assert fleet.restore(nas)[1] == ["shared"]
    later = fleet.check()
    assert (get_exit_code(later), later.damage, later.recorded) == (6, [], False)
    assert [row.files for row in later.affected] == [None, None]

    fleet.backup("web")
    fleet.assert_intact()


def test_only_the_snapshots_that_use_a_missing_container_are_marked(template):
    fleet, nas, web = template[0].copy(), *template[1:]
    fleet.remove_objects(fleet.locate_file(web, "site")[0])
    report = fleet.check(read_only=True, key=True)
    assert get_file_names(report.affected) == {web: ["site"]}
    assert fleet.get_states() == {nas: "ready", web: "ready"}
    assert fleet.check().recorded
    assert fleet.get_states() == {nas: "ready", web: "damaged"}


def test_corrupt_embedded_slot_table_affects_no_snapshot_and_is_reported_once(template):
    fleet = template[0].copy()
    fleet.flip_bit(fleet.list_keys(layout.DATA)[0], 30)
    report = fleet.check("checksums")
    assert "its blocks are intact" in report.damage[0] and not report.affected
    fleet.assert_intact()


def forge_first_block(fleet, key):
    """Replace the first block with garbage whose checksum matches, as a faulty agent could."""
    table = read_slot_table(fleet.store, layout.parse_container_id(key))
    blocks = [fleet.store.get(key, *table.offsets[n : n + 2].tolist()) for n in range(len(table.sizes))]
    blocks[0] = blocks[0][:20] + bytes(len(blocks[0]) - 20)
    forged, data = build_container(table.container_id, table.uploader, table.tier, table.fingerprints, blocks)
    fleet.overwrite(key, data)
    fleet.overwrite(layout.make_slot_table_key(table.container_id), forged.encoded)


def test_undecryptable_block_is_detected_and_cleared_only_with_the_key(template):
    fleet, _, web = template[0].copy(), *template[1:]
    forge_first_block(fleet, fleet.list_keys("data/web/")[0])
    assert get_exit_code(fleet.check("checksums")) == 0
    assert "its uploader stored 1 blocks" in fleet.check("data").damage[0]
    fleet.check("checksums")
    assert fleet.repair().damage_found
    assert fleet.get_states()[web] == "damaged"
    fleet.backup("web")
    fleet.assert_intact()


def test_recipe_with_wrong_addresses_is_detected_through_the_listing(template):
    fleet, nas, _ = template[0].copy(), *template[1:]
    key = fleet.get_snapshot(nas).parts[0].key
    addresses = ProcessedRecipe.read(fleet.store, key).expand_addresses()
    addresses[:2] = addresses[1::-1].copy()
    fleet.overwrite(key, ProcessedRecipe.from_addresses(addresses).encode(key))
    assert get_file_names(fleet.check("data").affected) == {nas: ["own"]}
    fleet.repair()
    assert fleet.get_states()[nas] == "damaged"


@pytest.mark.parametrize("column", ["fingerprints", "addresses", "tiers", "rows"])
def test_an_index_that_is_readable_but_wrong_is_found_and_rebuilt(template, column):
    fleet = template[0].copy()

    def corrupt_index(run):
        file, *others = run.state.index.files
        entries = read_index_run(fleet.store, file)
        entries = entries.take(np.arange(column == "rows", file.row_count))
        if column != "rows":
            getattr(entries, column).view(np.uint8)[{"fingerprints": 31}.get(column, 0)] ^= 1
        key = layout.make_table_file_key("index", run.number, "0")
        run.state.index.files = (write_index_run(fleet.store, key, file.bucket, entries), *others)

    run_job(fleet.repository, JobReport("dedup"), corrupt_index)
    assert fleet.check().damage == ["the index does not agree with the slot tables"]
    assert "rebuild the index" in fleet.repair().steps
    fleet.assert_intact()


@pytest.mark.parametrize("error", [AccessDeniedError, OfflineError, TransientError])
def test_read_errors_invalidate_no_slot(template, error):
    fleet = template[0].copy(RecordingStore)
    before = dict(fleet.store.objects)

    def deny_request(operation, key):
        if operation == "get" and key.startswith(layout.DATA):
            raise error(f"cannot read {key}")

    fleet.recorder.before = deny_request
    if error is TransientError:
        with pytest.raises(TransientError):
            fleet.check("data")
    else:
        report = fleet.check("data")
        assert (get_exit_code(report), len(report.unread)) == (3, report.containers)
    assert fleet.store.objects == before


def test_check_works_with_the_permissions_of_the_jobs_role(template):
    fleet = template[0].copy(RecordingStore)

    def deny_request(operation, key):
        if operation in ("get", "head") and key.startswith((layout.KEYS, layout.LISTINGS)):
            raise AccessDeniedError(f"cannot read {key}")

    fleet.recorder.before = deny_request
    report = fleet.check("checksums")
    assert (get_exit_code(report), len(report.warnings)) == (0, 2)
    fleet.remove_objects(fleet.list_keys(layout.LISTINGS)[0])
    assert len(fleet.check().affected) == 1


def test_one_corrupted_read_invalidates_no_slot(template):
    fleet, corrupted_keys = template[0].copy(RecordingStore), set()

    def corrupt_first_read(key, data):
        if key.startswith((layout.DATA, layout.LISTINGS)) and key not in corrupted_keys:
            corrupted_keys.add(key)
            return bytes(len(data))
        return data

    fleet.recorder.after_get = corrupt_first_read
    assert get_exit_code(fleet.check("checksums")) == 0
    assert corrupted_keys == set(fleet.list_keys(layout.DATA, layout.LISTINGS))


def test_a_running_job_blocks_only_the_recording(template):
    fleet = template[0].copy()
    acquire_lease(fleet.repository, "gc", 0, lambda _: True)
    assert get_exit_code(fleet.check("data")) == 0
    fleet.remove_objects(fleet.list_keys(layout.DATA)[0])
    report = fleet.check()
    assert report.affected and not report.recorded and "busy" in report.warnings[0]


@pytest.fixture(scope="module")
def template_with_garbage(tmp_path_factory):
    fleet = DamageableFleet(tmp_path_factory.mktemp("due"))
    old = fleet.backup("nas", {f"f{n}": make_noise(n, 1000) for n in range(8)})
    kept = fleet.backup("nas", {f"f{n}": None for n in range(8) if n % 4})
    fleet.forget(old)
    return fleet, kept


def run_gc_before_request(fleet, request_index):
    """Run BatchGC before that request, through an unwrapped store so that its own are not counted."""
    other = fleet.open_unwrapped()
    fleet.recorder.requests.clear()
    fleet.recorder.before = lambda *_: len(fleet.recorder.requests) == request_index and other.gc()


def test_a_gc_at_any_request_of_a_check_causes_no_report(template_with_garbage):
    baseline = template_with_garbage[0].copy(RecordingStore)
    baseline.check("data")
    for request_index in range(1, len(baseline.recorder.requests)):
        fleet = template_with_garbage[0].copy(RecordingStore)
        run_gc_before_request(fleet, request_index)
        report = fleet.check("data")
        assert (get_exit_code(report), report.recorded, report.warnings) == (0, False, []), request_index
        assert not fleet.list_keys("data/nas/")


def test_a_forged_block_is_followed_when_a_gc_moves_it(template_with_garbage):
    fleet, kept = template_with_garbage[0].copy(RecordingStore), template_with_garbage[1]
    first, *_, last = fleet.list_keys(layout.DATA)
    forge_first_block(fleet, first)
    other = fleet.open_unwrapped()
    fleet.recorder.before = lambda _, key: (
        key == last and other.list_keys(last[: last.rindex("/") + 1]) and other.gc()
    )
    assert [line[:9] for line in fleet.check("data").damage] == ["data/_gc/"]
    assert fleet.get_states() == {kept: "damaged"}


def test_dry_run_cost_matches_the_data_to_read(tmp_path):
    policy = make_policy("aws", container_bytes=1 << 20)
    fleet = DamageableFleet(tmp_path, tiny=False, policy=policy)
    fleet.backup("nas", {"big": make_noise(1, 3 << 20)}, restores_per_year=0.001)
    fleet = fleet.copy(RecordingStore)
    price = fleet.check("checksums", dry_run=True).price
    assert not [key for operation, key in fleet.recorder.requests if operation == "get" and "data/" in key]
    assert price.cold_bytes == sum(info.size_bytes for info in fleet.store.list(layout.DATA))
    cold = policy.classes[
        read_slot_table(fleet.store, layout.parse_container_id(fleet.list_keys(layout.DATA)[0])).tier
    ]
    expected = price.cold_bytes / 2**30 * cold.retrieval_per_gb + price.containers * cold.get_per_1000 / 1000
    assert price.cost_usd == pytest.approx(expected, rel=0.05)
    assert price.egress_cost_usd == pytest.approx(price.size_bytes / 2**30 * policy.prices.egress_per_gb)


@pytest.mark.parametrize("period", ["day", "week", "month"])
def test_subsets_rotate_through_all_containers_evenly(period):
    def get_timestamp(step):
        if period == "month":
            return calendar.timegm((2027 + (step + 5) // 12, (step + 5) % 12 + 1, 1, 3, 0, 0))
        return 1_800_000_000 + step * DAY * (7 if period == "week" else 1)

    ids = np.arange(12_000) * 12
    is_selected = np.array(
        [DataSubset.parse("1/12", None, period, get_timestamp(step)).contains(ids) for step in range(12)]
    )
    assert (is_selected.sum(axis=0) == 1).all()
    assert (abs(is_selected.sum(axis=1) - 1000) < 50).all()


def test_subset_parts_read_each_container_once(template):
    fleet = template[0].copy(RecordingStore)
    for part in (1, 2, 3):
        fleet.check("checksums", subset=DataSubset(part, 3))
    read = [key for operation, key in fleet.recorder.requests if operation == "get" and "data/" in key]
    assert sorted(read) == fleet.list_keys(layout.DATA)


@pytest.mark.parametrize(
    ("text", "part"), [("3/12", None), ("1/0", None), ("10%", None), ("1/12", 13), ("1/2", 0)]
)
def test_invalid_subset_is_rejected(text, part):
    with pytest.raises(UsageError, match="--share"):
        DataSubset.parse(text, part, "month", 0.0)

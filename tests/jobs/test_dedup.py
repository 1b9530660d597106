import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coldfold_common.errors import DamageError
from coldfold_jobs.dedup import batch as dedup_batch
from coldfold_jobs.dedup.messages import LookupRequest
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.index import MAX_RUNS
from coldfold_storage import layout
from coldfold_storage.addresses import get_container_id
from coldfold_storage.recipes import ProcessedRecipe
from tests.jobs.recipes_only import SyntheticRepository, make_fingerprint, make_fingerprints
from tests.jobs.reference import BATCHES, check_against_reference


@settings(max_examples=120, deadline=None)
@given(BATCHES, st.sampled_from([4, 32, 1000]), st.sampled_from([0, 1 << 20]))
def test_dedup_matches_the_reference_implementation(batches, bucket_entries, exchange_memory_bytes):
    repo = SyntheticRepository(part_blocks=7, bucket_entries=bucket_entries)
    repo.engine = LocalEngine(repo.runtime, exchange_memory_bytes)
    check_against_reference(repo, batches)


def test_new_blocks_are_packed_in_file_order():
    repo = SyntheticRepository(part_blocks=1000)
    name = repo.backup("a", make_fingerprints(range(80)))
    recipe = ProcessedRecipe.read(repo.store, repo.read_state().snapshots[name].parts[0].key)
    assert sum(recipe.extent_lengths) == 80
    assert len(recipe.extent_lengths) == len(set(map(get_container_id, repo.read_addresses(name)))) == 10


def test_the_index_doubles_its_buckets_and_merges_its_runs():
    repo, bits = SyntheticRepository(bucket_entries=256), []
    for batch in range(40):
        repo.backup("a", make_fingerprints(range(12 * batch, 12 * batch + 12)))
        index = repo.read_state().index
        bits.append(index.bits)
        assert index.row_count == 12 * batch + 12
        assert max(sum(file.bucket == b for file in index.files) for b in range(1 << index.bits)) <= MAX_RUNS
    assert sorted(set(bits)) == [0, 1, 2, 3]
    repo.backup("b", make_fingerprints(range(480)))
    assert len(repo.uploaded) == 480


def test_a_repeated_block_is_sent_to_its_bucket_once_a_group():
    repo, request_sizes = SyntheticRepository(part_blocks=5000), []

    class RecordingEngine(LocalEngine):
        def run(self, repository, inputs, stages):
            sent = stages[0].run(repository, 0, [None])
            request_sizes.extend(
                len(payload.rows) for _, payload in sent if isinstance(payload, LookupRequest)
            )
            return super().run(repository, inputs, stages)

    repo.engine = RecordingEngine(repo.runtime)
    name = repo.backup("a", [make_fingerprint(1)] * 20_000)
    assert request_sizes == [1]
    assert len(set(repo.read_addresses(name))) == 1


def test_a_batch_over_the_limit_is_planned_in_several_commits(monkeypatch):
    monkeypatch.setattr(dedup_batch, "MAX_BATCH_BLOCKS", 25)
    repo = SyntheticRepository()
    names = [repo.submit("a", make_fingerprints(range(n, n + 20))) for n in range(3)]
    assert len(repo.dedup().runs) == 3
    repo.complete_uploads()
    assert [repo.restore_fingerprints(name) for name in names] == [
        make_fingerprints(range(n, n + 20)) for n in range(3)
    ]
    assert len(repo.uploaded) == 22


def test_job_without_work_writes_nothing():
    repo = SyntheticRepository()
    repo.backup("a", make_fingerprints(range(5)))
    before = set(repo.backend.objects)
    assert repo.dedup().runs == repo.finalize().runs == []
    assert set(repo.backend.objects) == before


@pytest.mark.parametrize("object_kind", ["manifest", "recipe", "listing"])
def test_corrupt_submit_fails_without_affecting_other_snapshots(object_kind):
    repo = SyntheticRepository()
    good = repo.submit("good", make_fingerprints(range(120)))
    bad = repo.submit("bad", make_fingerprints(range(120)))
    key = {
        "manifest": layout.make_manifest_key("bad", bad),
        "recipe": layout.make_recipe_part_key("bad", bad, 1),
        "listing": layout.make_listing_part_key("bad", bad, 0),
    }[object_kind]
    repo.truncate_object(key)
    (problem,) = repo.dedup().problems
    assert key in problem
    repo.complete_uploads()
    assert (repo.get_snapshot_state(good), repo.get_snapshot_state(bad)) == ("ready", "failed")
    assert repo.restore_fingerprints(good) == make_fingerprints(range(120))


def test_corrupt_index_aborts_the_run_and_releases_the_lease():
    repo = SyntheticRepository()
    repo.backup("a", make_fingerprints(range(5)))
    repo.truncate_object(repo.read_state().index.files[0].key)
    repo.submit("a", make_fingerprints(range(6)))
    for _ in range(2):
        with pytest.raises(DamageError, match="coldfold repair"):
            repo.dedup()

"""Metadata is billed in the bucket's default class, even where containers may not use that class."""

from contextlib import closing

import pytest
from msgspec.structs import replace

from coldfold.workflows.jobs import run_and_store_report
from coldfold_agent.restore.fetching import Fetcher
from coldfold_jobs.check.selection import estimate_check_cost
from coldfold_jobs.costs import compute_costs
from coldfold_placement.policy import make_policy
from coldfold_storage.policy import GB
from coldfold_storage.store.metered import OperationUsage
from coldfold_storage.tables.containers import ContainerColumns
from tests.jobs.recipes_only import SyntheticRepository, make_fingerprints

COLD_ONLY = make_policy("aws", classes="GLACIER_IR")
STANDARD = COLD_ONLY.prices.classes[0]


def test_metadata_storage_uses_the_default_class_price():
    repo = SyntheticRepository(policy=COLD_ONLY)
    repo.backup("a", make_fingerprints(range(8)))
    metadata = compute_costs(repo.repository, repo.engine).metadata
    assert metadata.monthly_cost_usd == pytest.approx(metadata.size_bytes * STANDARD.gb_month / GB)


def test_metadata_reads_by_check_and_restore_use_the_default_class_price():
    reads, none = OperationUsage(1000, GB), ContainerColumns.from_rows([])
    assert estimate_check_cost(COLD_ONLY, none, none, reads).cost_usd == pytest.approx(STANDARD.get_per_1000)
    with closing(Fetcher(SyntheticRepository(policy=COLD_ONLY).repository, egress=False)) as fetcher:
        assert fetcher.estimate_cost_usd(reads) == pytest.approx(STANDARD.get_per_1000)


def test_job_requests_use_the_default_class_price_and_lists_the_list_price():
    repo = SyntheticRepository(policy=replace(COLD_ONLY, prices=replace(COLD_ONLY.prices, list_per_1000=1.0)))
    repo.submit("a", make_fingerprints(range(8)))
    report = run_and_store_report(repo.repository, repo.dedup)
    used = report.requests
    assert 1000 * report.request_cost_usd == pytest.approx(
        used.create.requests * STANDARD.put_per_1000
        + (used.get + used.head).requests * STANDARD.get_per_1000
        + used.list.requests
    )

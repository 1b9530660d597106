"""Opens a repository whose config may be damaged, repairs it, and reports the remaining damage."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from coldfold_agent.verify.keyring import check_keyring, repair_keyring
from coldfold_common.errors import DamageError
from coldfold_jobs.check.affected import find_affected_snapshots
from coldfold_jobs.check.commit_log import find_newest_intact_commit, find_newest_readable_commit
from coldfold_jobs.check.selection import estimate_check_cost
from coldfold_jobs.check.structure import inspect_newest_commit
from coldfold_jobs.engines.base import Engine
from coldfold_jobs.repair.repair import RepairReport, RepairStep, plan_repair, run_repair
from coldfold_storage import layout
from coldfold_storage.config import read_config
from coldfold_storage.repository import Repository, open_repository
from coldfold_storage.runtime import Runtime
from coldfold_storage.store.base import Store
from coldfold_storage.store.locations import open_backend
from coldfold_storage.store.retrying import RetryingStore


def open_damaged_repository(
    location: str, runtime: Runtime | None = None, backend: Store | None = None
) -> Repository:
    """Open a repository, using the newest replica of the config if the config itself is damaged."""
    runtime, backend = runtime or Runtime(), backend or open_backend(location)
    try:
        return open_repository(location, runtime, backend)
    except DamageError:
        store = RetryingStore(backend, runtime)
        for newest in sorted(store.list(layout.CONFIG_COPIES), key=lambda info: info.modified)[-1:]:
            with suppress(DamageError):
                config = read_config(store, newest.key)
                return open_repository(location, runtime, backend, config)
        raise


def repair_repository(
    repository: Repository,
    engine: Engine,
    wait_seconds: float = 0.0,
    *,
    dry_run: bool = False,
    roll_back: bool = False,
    on_plan: Callable[[RepairReport], None] = lambda _: None,
) -> RepairReport:
    """Plan and execute a repair. `on_plan` receives the steps and their cost before any is executed."""
    find_commit = find_newest_intact_commit if roll_back else find_newest_readable_commit
    inspection, keyring = inspect_newest_commit(repository, engine, find_commit), check_keyring(repository)
    plan, findings = plan_repair(repository.store, inspection), inspection.findings
    keyring_step = RepairStep("rewrite the keyring from its replica", partial(repair_keyring, repository))
    keyring_steps = [keyring_step] if keyring.is_repairable else []
    report = RepairReport(
        "repair",
        found=[*findings.damage.values(), *findings.warnings.values(), *keyring.problems.values()],
        steps=[step.description for step in (*keyring_steps, *plan.steps, *plan.steps_after_commit)],
        price=estimate_check_cost(repository.config.policy, plan.to_scrub, plan.without_slot_table),
    )
    on_plan(report)
    if dry_run:
        report.damage_found = bool(report.found)
        return report

    report.steps = []
    for step in keyring_steps:
        step.execute(keyring, report)
        keyring = check_keyring(repository)
    if plan.steps:
        run_repair(repository, engine, inspection, plan, report, find_commit, wait_seconds)
        inspection = inspect_newest_commit(repository, engine)
    for message in (*keyring.problems.values(), *inspection.findings.damage.values()):
        report.record_damage(message)
    for affected in find_affected_snapshots(repository, engine, inspection):
        report.record_damage(
            f"snapshot {affected.snapshot.id} of {affected.snapshot.system}: {affected.summary}"
        )
    return report

"""The real commands, each with a check of what it reports."""

import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from coldfold.workflows import backup as backup_workflow
from coldfold.workflows import check as check_workflow
from coldfold.workflows import repair as repair_workflow
from coldfold.workflows.check import CheckRequest
from coldfold.workflows.jobs import run_and_store_report
from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.restore import restore as restore_module
from coldfold_agent.restore.request import RestoreRequest
from coldfold_agent.submit import submit as submit_module
from coldfold_agent.submit.request import SubmitRequest
from coldfold_agent.upload import upload as upload_module
from coldfold_common.errors import ColdfoldError, DamageError, TransientError
from coldfold_jobs import finalize as finalize_module
from coldfold_jobs import retention
from coldfold_jobs.dedup.batch import run_batch_dedup
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.gc.batch import run_batch_gc
from coldfold_storage.catalogue import read_catalogue
from tests.exit_codes import get_exit_code
from tests.harness import PASSPHRASE, read_files
from tests.simulation.model import require


class Command(NamedTuple):
    name: str
    run: Callable
    """Called with the SimulationState, and with an Agent if `system` is set or else a Repository."""
    system: str | None = None
    runs_jobs: bool = True


def _make_request(agent, options):
    process = agent.repository.runtime
    process.accepts_shrink = options.get("accept_shrink", False)
    return SubmitRequest([process.source.directory], **options)


def submit(system, **options):
    def run(simulation, agent):
        submit_module.submit_snapshot(agent, _make_request(agent, options))

    return Command("submit", run, system, runs_jobs=False)


def upload(system):
    def run(simulation, agent):
        simulation.require_no_false_damage(
            agent.repository.runtime, upload_module.upload_containers(agent).problems
        )

    return Command("upload", run, system, runs_jobs=False)


def backup(system, **options):
    def run(simulation, agent):
        result = backup_workflow.run_backup(agent, _make_request(agent, options), idle_timeout_seconds=1)
        simulation.require_no_false_damage(agent.repository.runtime, result.uploaded.problems)

    return Command("backup", run, system)


def _make_job_command(command_name, job):
    def run(simulation, repository):
        report = run_and_store_report(
            repository, lambda: job(simulation, repository, LocalEngine(repository.runtime))
        )
        simulation.event_counts.update(name for name in report.counts)
        simulation.require_no_false_damage(repository.runtime, report.damage_found and report.problems)

    return Command(command_name, run)


def dedup(wait_seconds=0):
    return _make_job_command(
        "dedup", lambda _, repository, engine: run_batch_dedup(repository, engine, wait_seconds)
    )


def finalize(wait_seconds=0):
    return _make_job_command(
        "finalize", lambda _, repository, __: finalize_module.run_finalize(repository, wait_seconds)
    )


def gc(wait_seconds=0, grace_seconds=None):
    def job(simulation, repository, engine):
        simulation.has_waived_grace |= grace_seconds is not None
        return run_batch_gc(repository, engine, wait_seconds, grace_seconds)

    return _make_job_command("gc", job)


def check(depth="structure", wait_seconds=0):
    def run(simulation, repository):
        request = CheckRequest(depth, wait_seconds=wait_seconds)
        load_keys = partial(UnlockedKeys, repository, PASSPHRASE) if depth == "data" else lambda: None
        report = check_workflow.run_check(repository, LocalEngine(repository.runtime), request, load_keys)
        simulation.require_no_false_damage(
            repository.runtime, report.damage + report.affected + report.unread
        )

    return Command("check", run)


def repair(wait_seconds=0):
    return _make_job_command(
        "repair",
        lambda _, repository, engine: repair_workflow.repair_repository(repository, engine, wait_seconds),
    )


def _make_retention_command(
    command_name, operation, name, wait_seconds, is_eligible=lambda _: True, **options
):
    def run(_, repository):
        operation(
            repository,
            lambda snapshots: [s for s in snapshots if s.id == name and is_eligible(s)],
            wait_seconds,
            **options,
        )

    return Command(command_name, run)


def forget(name, wait_seconds=0):
    return _make_retention_command(
        "forget", retention.forget_snapshots, name, wait_seconds, lambda snapshot: not snapshot.held
    )


def undo(name, wait_seconds=0):
    return _make_retention_command("undo", retention.undo_forget, name, wait_seconds)


def hold(name, wait_seconds=0, *, held=True):
    return _make_retention_command("hold", retention.set_hold, name, wait_seconds, held=held)


def restore(system, name):
    def run(simulation, agent):
        snapshots = read_catalogue(agent.repository, agent.system).snapshots
        if snapshot := next(
            (snapshot for snapshot in snapshots if snapshot.id == name and snapshot.is_restorable), None
        ):
            target = Path(tempfile.mkdtemp(dir=simulation.directory))
            try:
                _restore_and_compare(simulation, agent, snapshot, target)
            finally:
                shutil.rmtree(target)

    return Command("restore", run, system, runs_jobs=False)


def _restore_and_compare(simulation, agent, snapshot, target):
    expected, name = simulation.checker.expected[snapshot.id], snapshot.id
    lost = simulation.checker.ever_lost_names[name]
    try:
        report = restore_module.restore_snapshot(agent, snapshot, RestoreRequest(target, flush=False))
    except ColdfoldError as error:
        if isinstance(error, TransientError) or not expected.is_dropped:
            raise
        simulation.require_no_false_damage(
            agent.repository.runtime, isinstance(error, DamageError) and str(error)
        )
        return
    reported_names = {os.path.basename(omission.path) for omission in report.omitted}
    directory = target / expected.source.directory.relative_to("/")
    files = {path: content for path, content in read_files(directory).items() if not path.startswith(".")}
    expected.compare(name, files, reported_names - files.keys())
    require(
        bool(reported_names) == bool(get_exit_code(report)),
        f"the exit code of restoring {name} hides omissions",
    )
    require(expected.omitted_names <= reported_names, f"the restore of {name} hides what its backup omitted")
    omittable_names = expected.omitted_names | (set() if snapshot.state == "ready" else lost)
    require(
        reported_names <= omittable_names or simulation.corrupt_addresses,
        f"the restore of {name} omits {sorted(reported_names)}",
    )
    simulation.require_no_false_damage(agent.repository.runtime, report.damage and report.omitted)
    if [part.key for part in snapshot.parts] != [
        p.key for p in simulation.checker.state.snapshots.get(name, snapshot).parts
    ]:
        simulation.event_counts["recipe replaced during restore"] += 1

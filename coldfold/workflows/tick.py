"""Uploads pending blocks and submits the sets that are due. Earlier runs are read from the repository."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from os import fsencode
from os.path import abspath, realpath
from pathlib import Path
from typing import Literal

import msgspec

from coldfold.workflows.backup import complete_snapshot, run_backup
from coldfold.workflows.backup_sets import BackupSettings, is_due, run_hooks
from coldfold.workflows.completion import (
    SnapshotResult,
    complete_with_local_jobs,
    get_snapshot_result,
)
from coldfold.workflows.exit_codes import (
    EXIT_OMISSIONS,
    get_error_exit_code,
    get_snapshot_exit_code,
    get_submit_exit_code,
    get_upload_exit_code,
    get_worst_exit_code,
)
from coldfold.workflows.set_reporter import SetReporter
from coldfold.workflows.verification import scrub_if_due, verify_cached_snapshots
from coldfold_agent.agent import Agent
from coldfold_agent.listing.locations import iter_lost_paths
from coldfold_agent.locks import acquire_tick_lock
from coldfold_agent.submit.request import SubmitRequest
from coldfold_agent.submit.snapshot_writer import SubmitTotals
from coldfold_agent.submit.submit import submit_snapshot
from coldfold_agent.upload.upload import UploadReport, upload_containers
from coldfold_common.errors import ColdfoldError, DamageError, UsageError
from coldfold_common.units import parse_duration
from coldfold_storage import layout
from coldfold_storage.catalogue import list_snapshots
from coldfold_storage.lifecycle import may_become_complete
from coldfold_storage.snapshots import Snapshot

MAX_STALLED_SNAPSHOTS = 7
"""While the jobs do not run, a set with this many unfinished snapshots gets no further one."""


class BackupSetResult(msgspec.Struct):
    """What `tick` did with one backup set."""

    set: str
    action: Literal["not due", "due", "submitted"]
    snapshot: SnapshotResult | None = msgspec.field(default=None, name="outcome")
    """The snapshot that this run made, or else the period's newest."""
    totals: SubmitTotals | None = None


class TickReport(msgspec.Struct):
    """The result of `coldfold tick`."""

    uploaded: UploadReport = msgspec.field(default_factory=UploadReport)
    sets: list[BackupSetResult] = []
    errors: list[str] = []
    exit_code: int = 0


class TickRunner:
    """One run of `tick` for the settings loaded from `file`."""

    def __init__(self, agent: Agent, settings: BackupSettings, file: Path) -> None:
        self._agent, self._settings, self._file = agent, settings, file
        self._report = TickReport()
        self._stalled_jobs_by_snapshot: dict[str, str] = {}

    def run(
        self, set_names: Sequence[str] = (), *, ignore_schedule: bool = False, dry_run: bool = False
    ) -> TickReport:
        """Run the sets `set_names`, or all. A step that fails is reported, and the others still run."""
        agent, report, sets = self._agent, self._report, self._settings.sets
        if unknown := [name for name in set_names if name not in sets]:
            raise UsageError(f"{self._file} has no set {unknown[0]!r}; it has {', '.join(sets)}")
        reporter = SetReporter(agent, self._file)
        with acquire_tick_lock(agent, sets):
            if not dry_run:
                reporter.publish_sets(sets)
                reporter.publish_upload_result(self._run_step("upload", self._resume_uploads))
                if self._settings.run_jobs:
                    self._run_step("verify", partial(scrub_if_due, agent, self._settings.verify_budget))
            snapshots = [
                snapshot
                for snapshot in list_snapshots(agent.repository, agent.system)
                if agent.owns_snapshot(snapshot)
            ]
            self._run_step("jobs", partial(self._check_jobs, snapshots))
            for name in dict.fromkeys(set_names or sets):
                series = [snapshot for snapshot in snapshots if snapshot.manifest.series == name]
                error = self._run_step(name, partial(self._run_set, name, series, ignore_schedule, dry_run))
                if not dry_run and (error or report.sets[-1].action == "submitted"):
                    reporter.publish_set_result(name, error)
        if report.uploaded.problems or not self._settings.run_jobs:
            self._record_exit_code(get_upload_exit_code(report.uploaded))
        return report

    def _resume_uploads(self) -> None:
        if self._settings.run_jobs:
            complete_with_local_jobs(self._agent, self._report.uploaded)
        else:
            upload_containers(self._agent, uploaded=self._report.uploaded)

    def _check_jobs(self, snapshots: list[Snapshot]) -> None:
        timeout = self._settings.job_timeout
        stalled = find_stalled_snapshots(self._agent, snapshots, parse_duration(timeout))
        self._stalled_jobs_by_snapshot = stalled
        if stalled:
            jobs = " and ".join(f"`coldfold {job}`" for job in sorted(set(stalled.values())))
            raise ColdfoldError(
                f"{len(stalled)} of this system's snapshots cannot be restored yet, after waiting longer "
                f"than job_timeout ({timeout}) for {jobs}; schedule the jobs, "
                f"or set run_jobs = true in {self._file}"
            )

    def _run_set(self, name: str, series: list[Snapshot], ignore_schedule: bool, dry_run: bool) -> None:
        backup_set, now = self._settings.sets[name], self._agent.repository.runtime.now()
        recent = backup_set.select_current_period(series, now)
        must_run = ignore_schedule or is_due(recent, deferred_ids=self._report.uploaded.deferred_snapshots)
        result = BackupSetResult(name, "due" if must_run else "not due")
        self._report.sets.append(result)
        # Validate a set that is not due too, so that an error is reported before a backup is missed.
        backup_set.validate(name, self._file, now)
        request = backup_set.to_request(name, self._file)
        changed_paths = self._find_changed_paths(request, series)
        if changed_paths and is_due(recent, newest_has_failed=True):
            result.action = "due"
        if result.action == "not due":
            result.snapshot = SnapshotResult(recent[-1].id, recent[-1].state, recent[-1].error)
            self._report_if_incomplete(name, recent[-1])
        elif not dry_run:
            if not ignore_schedule:
                self._check_backlog(series)
            self._back_up_set(
                result, replace(request, priority_paths=changed_paths | self._load_lost_paths(series))
            )
        if result.snapshot and result.snapshot.state not in ("submitted", "uploading"):
            self._record_exit_code(get_snapshot_exit_code(result.snapshot))

    def _find_changed_paths(self, request: SubmitRequest, series: list[Snapshot]) -> set[bytes]:
        """Return the paths below the sources of `request` that this run's upload found changed."""
        if not series or series[-1].state != "uploading":
            return set()
        sources = {normalize(path) for path in request.paths for normalize in (abspath, realpath)}
        return {
            fsencode(path)
            for path in self._report.uploaded.changed
            if any(Path(path).is_relative_to(source) for source in sources)
        }

    def _load_lost_paths(self, series: list[Snapshot]) -> set[bytes]:
        """Return the paths that the last finished snapshot lacks, if it is partial."""
        finished = [snapshot for snapshot in series if snapshot.is_terminal]
        if finished and finished[-1].state == "partial":
            with suppress(DamageError):
                return {b"/" + path for path in iter_lost_paths(self._agent, finished[-1])}
        return set()

    def _report_if_incomplete(self, name: str, snapshot: Snapshot) -> None:
        if not may_become_complete(snapshot):
            reason = snapshot.error or snapshot.shortfall
            self._agent.progress.warn(f"coldfold: {name}: snapshot {snapshot.id} is incomplete: {reason}")
            self._record_exit_code(EXIT_OMISSIONS)

    def _check_backlog(self, series: list[Snapshot]) -> None:
        """Bound the spools by refusing another snapshot. None is deleted: it may be a stream's only copy."""
        unfinished = [snapshot for snapshot in series if not snapshot.is_terminal]
        is_stalled = any(snapshot.id in self._stalled_jobs_by_snapshot for snapshot in unfinished)
        if is_stalled and len(unfinished) >= MAX_STALLED_SNAPSHOTS:
            raise ColdfoldError(
                f"not backed up, because {len(unfinished)} of its snapshots are waiting for the jobs; "
                "it resumes when they have run"
            )

    def _back_up_set(self, result: BackupSetResult, request: SubmitRequest) -> None:
        agent, backup_set, uploaded = self._agent, self._settings.sets[result.set], self._report.uploaded
        if self._settings.run_jobs and not request.priority_paths:
            request = replace(request, stage_recent=False)
        upload_needs_source = not (request.stage or request.stream)
        if self._settings.run_jobs and not upload_needs_source:
            verify_cached_snapshots(agent)
        with run_hooks(result.set, backup_set, agent.progress):
            if self._settings.run_jobs and upload_needs_source:
                backup = run_backup(agent, request, uploaded=uploaded)
                result.snapshot, result.totals = backup.snapshot, backup.totals
            else:
                submitted = submit_snapshot(agent, request)
                result.snapshot = SnapshotResult(submitted.manifest.id, "submitted", waits_for_job="dedup")
                result.totals = submitted.totals
            result.action = "submitted"
        if self._settings.run_jobs and not upload_needs_source:
            result.snapshot = get_snapshot_result(
                agent, complete_snapshot(agent, result.snapshot.id, uploaded)
            )
        self._record_exit_code(get_submit_exit_code(result.totals))

    def _run_step(self, name: str, step: Callable[[], None]) -> Exception | None:
        """Run `step`, and report and return its error."""
        try:
            step()
        except (ColdfoldError, OSError) as error:
            self._agent.progress.warn(f"coldfold: {name}: {error}")
            self._report.errors.append(f"{name}: {error}")
            self._record_exit_code(get_error_exit_code(error))
            return error
        return None

    def _record_exit_code(self, code: int) -> None:
        self._report.exit_code = get_worst_exit_code([self._report.exit_code, code])


def find_stalled_snapshots(agent: Agent, snapshots: list[Snapshot], timeout_seconds: float) -> dict[str, str]:
    """Return, by id, the job that each of `snapshots` has awaited for longer than `timeout_seconds`."""
    repository = agent.repository
    cutoff = repository.runtime.now() - timeout_seconds
    stalled = {}
    has_stale_receipt: bool | None = None
    for snapshot in snapshots:
        if snapshot.is_terminal or snapshot.manifest.created >= cutoff:
            continue
        if snapshot.is_planning_due:
            if (snapshot.deadline_start or 0) < cutoff:
                stalled[snapshot.id] = "dedup"
            continue
        # An upload may take longer than the timeout, so the wait for `finalize` begins with a receipt.
        if has_stale_receipt is None:
            receipts = repository.store.list(layout.make_receipt_prefix(agent.system))
            has_stale_receipt = any(receipt.modified < cutoff for receipt in receipts)
        if has_stale_receipt:
            stalled[snapshot.id] = "finalize"
    return stalled

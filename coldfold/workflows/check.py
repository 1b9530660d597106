"""Runs a check: the structure, then the selected data, with the key if needed. Records the findings."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Literal

import msgspec

from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.progress import Progress
from coldfold_agent.verify.keyring import check_keyring
from coldfold_agent.verify.snapshots import can_decrypt_block, iter_affected_paths, verify_listing
from coldfold_common.errors import ColdfoldError, DamageError, UsageError
from coldfold_jobs.check import selection
from coldfold_jobs.check.affected import AffectedSnapshot, find_affected_snapshots
from coldfold_jobs.check.findings import EMPTY_INTERVALS, CheckFindings, Inspection, record_read_errors
from coldfold_jobs.check.invalidation import has_unrecorded_findings, record_findings, require_intact_log
from coldfold_jobs.check.scrub import ScrubOptions, verify_data
from coldfold_jobs.check.selection import ALL_DATA, DataSubset, ReadCost, ScrubBudget, ScrubRange
from coldfold_jobs.check.structure import inspect_newest_commit
from coldfold_jobs.engines.base import Engine
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.report import JobReport
from coldfold_storage import layout
from coldfold_storage.catalogue import find_referrers
from coldfold_storage.intervals import Intervals
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import Snapshot
from coldfold_storage.store.base import AccessDeniedError

Depth = Literal["structure", "checksums", "data"]
type KeyLoader = Callable[[], UnlockedKeys | None]
MAX_REPORTED_FILES = 10_000
"""For each snapshot. Further files are only counted."""


@dataclass(frozen=True)
class CheckRequest:
    """What a check reads, and whether it may record its findings."""

    depth: Depth = "structure"
    subset: DataSubset = ALL_DATA
    dry_run: bool = False
    """Check the structure, and only estimate the cost of reading the data."""
    read_only: bool = False
    wait_seconds: float = 0.0
    budget: ScrubBudget | None = None
    """Read the next containers of the rotating scrub instead of `subset`."""

    @property
    def may_write(self) -> bool:
        return not (self.read_only or self.dry_run)


class AffectedSnapshotRow(msgspec.Struct):
    """An affected snapshot as it is reported. `files` is None without the key."""

    id: str
    system: str
    problem: str
    files: list[str] | None = None
    more_files: int = 0


class CheckReport(msgspec.Struct):
    """The result of `check`. Its field names are the keys of `--json`."""

    depth: Depth
    part: int
    parts: int
    snapshots: int
    containers: int
    price: ReadCost | None = None
    damage: list[str] = []
    affected: list[AffectedSnapshotRow] = []
    warnings: list[str] = []
    unread: list[str] = []
    """The errors for objects that the store refused to return, which were therefore not checked."""
    recorded: bool = False
    """True if findings were committed to the repository state."""
    pass_days: int | None = None
    """With a budget: the estimated time in which the rotating scrub reads every container."""

    def to_job_report(self) -> JobReport:
        """Convert to a run report. That is stored unencrypted, so it has no file names."""
        affected = [f"snapshot {row.id} of {row.system}: {row.problem}" for row in self.affected]
        return JobReport(
            "check",
            counts={"snapshots": self.snapshots, "containers": self.containers},
            problems=self.damage + affected + self.unread,
            damage_found=bool(self.damage or affected),
        )


def run_check(
    repository: Repository,
    engine: Engine,
    request: CheckRequest,
    load_keys: KeyLoader = lambda: None,
    progress: Progress | None = None,
    on_plan: Callable[[ReadCost], None] = lambda _: None,
    inspection: Inspection | None = None,
) -> CheckReport:
    """Check the repository, and report the affected files too if `load_keys` returns keys.

    `on_plan` receives the cost before any data is read. A given `inspection` replaces the structural check.
    """
    inspection, progress = inspection or _check_structure(repository, engine), progress or Progress()
    findings = inspection.findings
    report = CheckReport(
        depth=request.depth,
        part=request.subset.part,
        parts=request.subset.part_count,
        snapshots=len(inspection.state.snapshots),
        containers=len(inspection.containers.ids),
    )
    if scrub_range := request.budget and _start_scrub(repository, inspection, request, request.budget):
        report.pass_days = scrub_range.pass_days

    mismatches: dict[str, Intervals] = {}
    if request.depth != "structure":
        selected, with_key = scrub_range or request.subset, request.depth == "data"
        plan = selection.plan_data_read(repository.config.policy, inspection, selected, with_key=with_key)
        report.price = plan.cost
        on_plan(plan.cost)
        if not request.dry_run:
            options, data_engine, keys = ScrubOptions.from_state(inspection.state), engine, None
            if with_key:
                if not (keys := load_keys()):
                    raise UsageError("--read-data needs the passphrase")
                # Any other engine would send the key out of this process.
                data_engine = LocalEngine(repository.runtime)
                options = options._replace(can_decrypt=partial(can_decrypt_block, keys))
            if isinstance(data_engine, LocalEngine):
                progress.begin_step("Reading", int(plan.containers.sizes_bytes.sum()))
                options = options._replace(on_bytes_read=progress.advance)
            verify_data(repository, data_engine, inspection, plan, options)
            mismatches = _verify_listings(keys, plan.snapshots, findings) if keys else {}

    verified_ids = {snapshot_id for snapshot_id, blocks in mismatches.items() if not blocks}
    affected = find_affected_snapshots(repository, engine, inspection, verified_ids)
    needs_recording = request.may_write and has_unrecorded_findings(inspection, verified_ids)
    if needs_recording:
        try:
            record_findings(repository, engine, inspection, verified_ids, request.wait_seconds)
            report.recorded = True
        except ColdfoldError as error:
            report.warnings.append(f"the damage was not recorded, so snapshots may show as ready: {error}")
    if request.may_write and scrub_range and not scrub_range.is_empty and report.recorded == needs_recording:
        try:
            selection.advance_scrub_cursor(repository, scrub_range, request.wait_seconds)
        except ColdfoldError as error:
            report.warnings.append(f"the next run will read the same containers again: {error}")
    keys = load_keys() if affected else None
    report.affected = [_make_row(keys, entry, mismatches) for entry in affected]
    report.damage = list(dict.fromkeys(findings.damage.values()))
    report.warnings += findings.warnings.values()
    report.unread = list(dict.fromkeys(findings.read_errors.values()))
    return report


def _check_structure(repository: Repository, engine: Engine) -> Inspection:
    inspection, keyring = inspect_newest_commit(repository, engine), check_keyring(repository)
    inspection.findings.damage |= keyring.problems
    if not keyring.keyring and not keyring.problems:
        inspection.findings.warnings[layout.KEYS] = "the keyring was not checked: access to it was denied"
    return inspection


def _start_scrub(
    repository: Repository, inspection: Inspection, request: CheckRequest, budget: ScrubBudget
) -> ScrubRange:
    """Select this run's range and spend its budget. The range is empty if the budget cannot be spent."""
    policy, state, now = repository.config.policy, inspection.state, repository.runtime.now()
    scrub_range = selection.select_scrub_range(policy, state, inspection.containers, budget, now)
    if not request.may_write or scrub_range.is_empty:
        return scrub_range
    try:
        require_intact_log(inspection)
        if selection.spend_scrub_budget(repository, state.scrub_cursor, request.wait_seconds):
            return scrub_range
    except ColdfoldError as error:
        inspection.findings.warnings[layout.COMMITS] = f"no checksums were verified: {error}"
    return scrub_range._replace(end_id=scrub_range.start_id)


def _verify_listings(
    keys: UnlockedKeys, snapshots: list[Snapshot], findings: CheckFindings
) -> dict[str, Intervals]:
    """Return, for each snapshot with a readable listing, the blocks at which its recipe differs from it."""
    repository, mismatches = keys.repository, {}

    def is_referenced(snapshot: Snapshot, key: str) -> bool:
        with suppress(DamageError):
            return find_referrers(repository, snapshot.system, key).snapshot is not None
        return True

    def verify_snapshot(snapshot: Snapshot) -> None:
        key = layout.make_listing_prefix(snapshot.system, snapshot.id)
        try:
            with record_read_errors(findings, key):
                mismatches[snapshot.id] = verify_listing(keys, snapshot)
            if blocks := mismatches.get(snapshot.id):
                raise DamageError(f"the recipe differs from {key} in {blocks.count_points():,} blocks")
        except DamageError as error:
            if is_referenced(snapshot, key):
                findings.record_fault(snapshot.id, key, str(error))
        if key in findings.read_errors and not is_referenced(snapshot, key):
            del findings.read_errors[key]

    damaged_ids = {snapshot_id for snapshot_id, key in findings.faults if key.startswith(layout.LISTINGS)}
    selected = [s for s in snapshots if s.is_restorable and s.id not in damaged_ids]
    list(repository.runtime.map(verify_snapshot, selected, repository.runtime.count_cores()))
    return mismatches


def _make_row(
    keys: UnlockedKeys | None, affected: AffectedSnapshot, mismatches: dict[str, Intervals]
) -> AffectedSnapshotRow:
    snapshot = affected.snapshot
    row = AffectedSnapshotRow(snapshot.id, snapshot.system, affected.summary)
    if keys:
        blocks = affected.blocks | mismatches.get(snapshot.id, EMPTY_INTERVALS)
        with suppress(AccessDeniedError):
            paths = iter_affected_paths(keys, snapshot, blocks, every_page=bool(affected.faults))
            row.files = list(islice(paths, MAX_REPORTED_FILES))
            row.more_files = sum(1 for _ in paths)
    return row

"""Restores a snapshot, or a selection of its paths, below a target directory: first plan, then write."""

import fcntl
import os
import sqlite3
import tempfile
from contextlib import ExitStack, closing, suppress

from coldfold_agent.agent import Agent
from coldfold_agent.listing.entries import OmissionRow, format_path, make_path_sort_key
from coldfold_agent.listing.reader import Listing
from coldfold_agent.processes import TaskExecutor
from coldfold_agent.restore.planning import RestoreContext, RestorePlan, RestorePlanner
from coldfold_agent.restore.recipe import RecipeReader
from coldfold_agent.restore.request import RestoreReport, RestoreRequest, check_restorable
from coldfold_agent.restore.target import FilePublisher
from coldfold_agent.restore.writing import ContentWriter, DirectoryWriter, HardLinkWriter
from coldfold_agent.selection import PathSelection
from coldfold_common.errors import BusyError, ColdfoldError, DamageError, NotFoundError
from coldfold_storage.snapshots import Snapshot
from coldfold_storage.store.metered import OperationUsage, StoreUsage


def restore_snapshot(
    agent: Agent, snapshot: Snapshot, request: RestoreRequest, usage_baseline: StoreUsage | None = None
) -> RestoreReport:
    """Restore `snapshot`. The report counts the requests since `usage_baseline`, or since this call."""
    check_restorable(snapshot)
    for path in request.reuse:
        if not path.exists():
            raise ColdfoldError(f"--reuse {path} does not exist")
    usage_baseline = usage_baseline or agent.repository.metered.usage
    with ExitStack() as stack:
        try:
            return _Restore(agent, snapshot, request, stack).run(usage_baseline)
        except NotFoundError:
            # Raises if the snapshot was deleted meanwhile, which is not damage.
            RecipeReader(agent.repository, snapshot).reload_if_moved(snapshot)
            raise
        except sqlite3.OperationalError as error:
            raise ColdfoldError(
                f"cannot write a temporary file in TMPDIR ({tempfile.gettempdir()}): {error}; "
                "free some space, or set TMPDIR to another directory"
            ) from error


class _Restore(RestoreContext):
    def __init__(self, agent: Agent, snapshot: Snapshot, request: RestoreRequest, stack: ExitStack) -> None:
        super().__init__(agent, snapshot, request, stack)
        self._snapshot, self._selection = snapshot, PathSelection(request.include, request.exclude)
        self._writer = ContentWriter(self)

    def run(self, usage_baseline: StoreUsage) -> RestoreReport:
        progress, request, tracker = self.agent.progress, self.request, self.tracker
        root = self._open_target() if os.path.lexists(self.target) else None
        listing = Listing(self.agent.keys, self._snapshot.manifest)
        for path in request.reuse:
            progress.begin_step(f"reading {path}")
            self.local.add_tree(os.fsencode(path))
        progress.begin_step("comparing with the target")
        entries = self._selection.iter_entries(listing, tracker.omit_page, with_ancestors=True)
        plan = RestorePlanner(self, root, self._selection.matches).make_plan(entries)
        omissions = self._read_omissions(listing)
        if not tracker.unreadable_pages and b"" not in omissions:
            self._selection.check_all_matched(f"snapshot {self._snapshot.id}")
        if request.dry_run:
            self._writer.simulate_writes(plan.tasks)
        else:
            progress.begin_step("restoring", plan.size_bytes)
            self._execute_plan(self._open_target() if root is None else root, listing, plan)

        metered = self.agent.repository.metered.usage - usage_baseline
        usage = OperationUsage(metered.requests, metered.get.size_bytes)
        if request.dry_run:
            usage += self.fetcher.usage
        return RestoreReport(
            snapshot=self._snapshot.id,
            dry_run=request.dry_run,
            files=plan.file_count,
            unchanged_files=plan.unchanged_count,
            size_bytes=plan.size_bytes,
            reused_bytes=self._writer.reused_bytes,
            downloaded_bytes=usage.size_bytes,
            requests=usage.requests,
            cost_usd=self.fetcher.estimate_cost_usd(usage),
            omitted=_list_reasons(omissions | tracker.omitted),
            notes=tracker.format_warnings(),
            damage=tracker.found_damage,
            permission_errors=_list_reasons(tracker.permission_errors),
        )

    def _read_omissions(self, listing: Listing) -> dict[bytes, str]:
        """Return the backup's omissions by path. Unlike the tracker's, such paths may still be written."""
        reasons = {}
        try:
            for omission in self._selection.iter_omissions(listing):
                reasons[omission.path] = omission.reason
        except DamageError as error:
            self.tracker.found_damage = True
            reasons[b""] = f"the list of paths that the backup omitted is unreadable: {error}"
        return reasons

    def _open_target(self) -> int:
        target = self.request.target
        try:
            with suppress(FileExistsError):
                os.makedirs(self.target)
            root = os.open(self.target, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise ColdfoldError(f"cannot restore to {target}: {error.strerror}") from error
        self.stack.callback(os.close, root)
        try:
            if not self.request.dry_run:
                fcntl.flock(root, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BusyError(f"another restore is writing to {target}: wait until it ends") from None
        except OSError:
            pass  # NFS cannot lock a directory.
        return root

    def _execute_plan(self, root: int, listing: Listing, plan: RestorePlan) -> None:
        enter, tracker, request = self.stack.enter_context, self.tracker, self.request
        runtime = self.agent.repository.runtime
        executor = enter(TaskExecutor(runtime, [root]))
        publisher = enter(closing(FilePublisher(runtime, executor, root, tracker, flush=request.flush)))
        directories = DirectoryWriter(self, root, publisher, plan)
        self._writer.write_files(directories.create_directories(plan.tasks), root, executor, publisher)
        publisher.drain()
        links = HardLinkWriter(root, publisher, tracker)
        if unlinked := links.create_links(plan.links):
            entries = self._selection.iter_entries(listing, lambda *_: None)
            copies = RestorePlanner(self, root, None).make_plan(e for e in entries if e.path in unlinked)
            self._writer.write_files(copies.tasks, root, executor, publisher)
            plan.unchanged_count += copies.unchanged_count
        publisher.drain()
        directories.apply_metadata()
        publisher.flush()
        plan.file_count, plan.size_bytes = publisher.published_count, self._writer.completed_bytes
        plan.unchanged_count += links.unchanged_count


def _list_reasons(reasons: dict[bytes, str]) -> list[OmissionRow]:
    return [OmissionRow(format_path(path), reasons[path]) for path in sorted(reasons, key=make_path_sort_key)]

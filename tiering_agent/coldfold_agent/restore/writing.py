"""Executes a restore plan: creates directories, writes batches of files concurrently, then hard links."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from coldfold_agent.listing.entries import Entry, make_path_sort_key
from coldfold_agent.paths import Descriptor
from coldfold_agent.processes import TaskExecutor
from coldfold_agent.restore.fetching import BlockResolver, RefetchingReader, ResolvedBatch
from coldfold_agent.restore.files import (
    RestoreTask,
    TargetRange,
    WriteRequest,
    create_partial,
    open_partial,
    write_ranges,
)
from coldfold_agent.restore.metadata import apply_metadata, apply_permissions
from coldfold_agent.restore.planning import NAME_COLLISION, RestoreContext, RestorePlan
from coldfold_agent.restore.recipe import RestoreBatch, iter_batches
from coldfold_agent.restore.request import RestoreTracker
from coldfold_agent.restore.scratch import InodeSet, ScratchList
from coldfold_agent.restore.target import (
    UNFINISHED_DIRECTORY_MODE,
    DirectoryCursor,
    FilePublisher,
    discard_partial,
    is_safe_path,
    make_partial_path,
    make_proc_path,
    open_at,
    stat_at,
)

_LARGE_RANGE_BLOCKS = 8


class ContentWriter:
    """Runs `write_ranges` on each batch, and passes the completed partial files to a FilePublisher."""

    def __init__(self, context: RestoreContext) -> None:
        self._agent, self._prefix, self._tracker = context.agent, context.target + b"/", context.tracker
        self._recipe, self._fetcher, self._local = context.recipe, context.fetcher, context.local
        self._resolver = BlockResolver(context.agent.repository.runtime, context.fetcher, context.local)
        self._descriptors: dict[bytes, int] = {}
        """The open partial files that consist of several ranges."""
        self.reused_bytes = self.completed_bytes = 0

    def simulate_writes(self, tasks: Iterable[RestoreTask]) -> None:
        """Choose every block's source as `write_files` would, without downloading or writing."""
        batches = self._iter_batches(task for task in tasks if not task.entry.is_directory)
        for resolved, _ in self._resolver.map_batches(lambda _: None, batches):
            self._release_batch(resolved)

    def write_files(
        self, tasks: Iterable[RestoreTask], root: int, executor: TaskExecutor, publisher: FilePublisher
    ) -> None:
        """Restore `tasks`, none of which is a directory, below the descriptor `root`."""
        with DirectoryCursor(root, create=True) as cursor:
            batches = (self._open_split_files(cursor, batch) for batch in self._iter_batches(tasks))
            results = self._resolver.map_batches(partial(self._write_batch, root, executor), batches)
            try:
                with closing(results):
                    for resolved, _ in results:
                        self._publish_batch(cursor, resolved.batch, publisher)
                        self._release_batch(resolved)
                for path in self._descriptors:
                    discard_partial(cursor, path)
            finally:
                while self._descriptors:
                    os.close(self._descriptors.popitem()[1])

    def _iter_batches(self, tasks: Iterable[RestoreTask]) -> Iterator[RestoreBatch]:
        for batch in iter_batches(self._agent.repository.runtime, self._recipe, self._skip_failed(tasks)):
            for path, error in batch.errors:
                self._tracker.omit_path(path, error)
            yield batch

    def _skip_failed(self, tasks: Iterable[RestoreTask]) -> Iterator[RestoreTask]:
        """Drop the later segments of a failed file, except an emptied last one, which closes the file."""
        for task in tasks:
            entry = task.entry
            if not (entry.offset and entry.path in self._tracker.omitted):
                yield task
            elif entry.end_offset == entry.size_bytes:
                entry.offset, entry.lengths, entry.digest = entry.size_bytes, (), b""
                yield task

    def _open_split_files(self, cursor: DirectoryCursor, batch: RestoreBatch) -> RestoreBatch:
        for file_range in batch.ranges:
            entry = file_range.task.entry
            if not file_range.start_offset and file_range.end_offset != entry.size_bytes:
                try:
                    directory, name = cursor.open_parent(entry.path)
                    self._descriptors[entry.path] = open_partial(directory, name, file_range.task)
                    os.ftruncate(self._descriptors[entry.path], entry.size_bytes)
                except OSError as error:
                    self._tracker.omit_path(entry.path, error)
            file_range.descriptor = self._descriptors.get(entry.path)
        return batch

    def _write_batch(self, root: int, executor: TaskExecutor, resolved: ResolvedBatch) -> None:
        """Write what a worker can, if the batch has many files, and the remaining ranges inline."""
        batch, omitted = resolved.batch, self._tracker.omitted
        ranges = [file_range for file_range in batch.ranges if file_range.task.entry.path not in omitted]
        with closing(RefetchingReader(self._agent.keys, self._recipe, self._fetcher, resolved)) as reader:
            request = WriteRequest(root, ranges, reader, batch.offsets, self._find_present_rows(resolved))
            if executor.should_use_worker(len(ranges)):
                worker_request = replace(request, ranges=[], reader=reader.export_downloads())
                is_exported, request.ranges = worker_request.reader.sealed.__contains__, []
                for file_range in ranges:
                    is_new_file = file_range.descriptor is None and file_range.task.partial_inode is None
                    in_worker = is_new_file and all(map(is_exported, file_range.rows))
                    (worker_request if in_worker else request).ranges.append(file_range)
                request.ranges += self._run_task(executor, worker_request, in_worker=True)
                # The reader refetches once, from the first failed row on.
                request.ranges.sort(key=lambda file_range: file_range.start_row)
            self._run_task(executor, request, in_worker=False)

    def _run_task(
        self, executor: TaskExecutor, request: WriteRequest, *, in_worker: bool
    ) -> list[TargetRange]:
        """Record the result of `request`. Return the ranges with blocks that a worker could not decrypt."""
        if not request.ranges:
            return []
        result, ranges_to_retry = executor.run(write_ranges, request, in_worker=in_worker), []
        for message, (path_count, first_path) in result.warnings.items():
            self._tracker.record_warning(first_path, message, path_count)
        self._tracker.permission_errors.update(result.permission_errors)
        for range_index, error in result.errors.items():
            if in_worker and error.is_damage:
                ranges_to_retry.append(request.ranges[range_index])
            else:
                self._tracker.omit_path(request.ranges[range_index].task.entry.path, error)
        return ranges_to_retry

    def _find_present_rows(self, resolved: ResolvedBatch) -> set[int]:
        present_rows = set()
        for file_range in resolved.batch.ranges:
            if file_range.task.partial_inode is not None:
                partial_path = make_partial_path(self._prefix + file_range.task.entry.path)
                for row in file_range.rows:
                    if resolved.sources[row][:2] == (partial_path, resolved.batch.offsets[row]):
                        present_rows.add(row)
        return present_rows

    def _publish_batch(self, cursor: DirectoryCursor, batch: RestoreBatch, publisher: FilePublisher) -> None:
        completed, large_paths, size_bytes = [], [], 0
        for file_range in batch.ranges:
            entry = file_range.task.entry
            size_bytes += file_range.end_offset - file_range.start_offset
            if len(file_range.rows) >= _LARGE_RANGE_BLOCKS:
                large_paths.append(entry.path)
            if file_range.end_offset != entry.size_bytes:
                continue
            if (descriptor := self._descriptors.pop(entry.path, None)) is not None:
                with Descriptor(descriptor):
                    if entry.path not in self._tracker.omitted:
                        apply_metadata(descriptor, entry, self._tracker)
            if entry.path in self._tracker.omitted:
                discard_partial(cursor, entry.path)
            else:
                completed.append((entry.path, file_range.task.replaced_inode))
                self.completed_bytes += entry.size_bytes
        self._agent.progress.advance(size_bytes, len(completed))
        publisher.add_files(completed, sum(batch.lengths), large_paths)

    def _release_batch(self, resolved: ResolvedBatch) -> None:
        """Make later batches copy these blocks from the restored files instead of the downloads."""
        batch = resolved.batch
        paths = [self._prefix + file_range.task.entry.path for file_range in batch.ranges]
        path_indexes = [index for index, file_range in enumerate(batch.ranges) for _ in file_range.rows]
        self._local.add_blocks(paths, batch.stored.fingerprints, path_indexes, batch.offsets)
        self._resolver.release_batch(resolved)
        self.reused_bytes += sum(batch.lengths) - sum(batch.lengths[row] for row in resolved.fetched_rows)


class DirectoryWriter:
    """Creates directories with a private mode, and applies their metadata once they are filled."""

    def __init__(
        self, context: RestoreContext, root: int, publisher: FilePublisher, plan: RestorePlan
    ) -> None:
        self._publisher, self._tracker, self._uid = publisher, context.tracker, os.geteuid()
        self._paths_to_reset, self._overwrite = plan.directories_to_reset, context.request.overwrite
        self._cursor = context.stack.enter_context(DirectoryCursor(root, create=True))
        self._unfinished = context.stack.enter_context(closing(ScratchList(list[Entry])))
        self._inodes = context.stack.enter_context(closing(InodeSet()))

    def create_directories(self, tasks: Iterable[RestoreTask]) -> Iterator[RestoreTask]:
        """Execute the directory tasks, and yield each other task once its parent exists."""
        omitted_prefix: bytes | None = None
        for task in tasks:
            entry = task.entry
            if omitted_prefix is not None and entry.path.startswith(omitted_prefix):
                continue
            if not stat.S_ISDIR(entry.mode):
                yield task
                continue
            try:
                self._create_directory(entry)
            except OSError as error:
                self._tracker.omit_path(entry.path, error)
                omitted_prefix = self._tracker.omit_subtree(entry.path)

    def apply_metadata(self) -> None:
        """Apply the saved metadata, children before their parents."""
        for entry in reversed(self._unfinished):
            try:
                parent, name = self._cursor.open_parent(entry.path)
                with open_at(parent, name, os.O_RDONLY | os.O_DIRECTORY) as directory:
                    apply_metadata(directory, entry, self._tracker)
            except OSError as error:
                reason = f"metadata not restored ({error.strerror})"
                if entry.path in self._paths_to_reset:
                    self._tracker.record_permission_error(entry.path, reason)
                else:
                    self._tracker.record_warning(entry.path, reason)

    def _create_directory(self, entry: Entry) -> None:
        parent, name = self._cursor.open_parent(entry.path)
        try:
            os.mkdir(name, UNFINISHED_DIRECTORY_MODE, dir_fd=parent)
            is_new = True
        except FileExistsError:
            is_new = False
        existing = os.stat(name, dir_fd=parent, follow_symlinks=False)
        if not stat.S_ISDIR(existing.st_mode) or not self._inodes.add_if_new(existing):
            raise FileExistsError(NAME_COLLISION)
        if is_new or self._prepare_existing(parent, name, existing, entry):
            self._unfinished.append(entry, len(entry.path) // 32)
        self._publisher.add_file_system(parent, name, existing.st_dev)

    def _prepare_existing(self, parent: int, name: bytes, existing: os.stat_result, entry: Entry) -> bool:
        """Make a directory writable and return True if it is to get the saved metadata.

        Without `overwrite`, a directory with a stricter mode keeps it.
        """
        if self._uid not in (0, existing.st_uid) or entry.path in self._tracker.permission_errors:
            return False
        if entry.path in self._paths_to_reset:
            with open_at(parent, name, os.O_PATH | os.O_DIRECTORY) as directory:
                # Failures recur in `apply_metadata`, which records them.
                writable = replace(entry, mode=entry.mode | stat.S_IRWXU)
                apply_permissions(make_proc_path(directory), writable, RestoreTracker())
            return True
        has_saved_owner = self._uid != 0 or (existing.st_uid, existing.st_gid) == (entry.uid, entry.gid)
        is_unfinished = existing.st_mode & 0o1777 == UNFINISHED_DIRECTORY_MODE
        if not (self._overwrite or is_unfinished or (has_saved_owner and existing.st_mode == entry.mode)):
            return False
        if self._uid != 0 and existing.st_mode & stat.S_IRWXU != stat.S_IRWXU:
            with open_at(parent, name, os.O_PATH | os.O_DIRECTORY) as directory:
                os.chmod(make_proc_path(directory), UNFINISHED_DIRECTORY_MODE)
        return True


class HardLinkWriter:
    """Creates hard links. Their source files must already have their final names."""

    def __init__(self, root: int, publisher: FilePublisher, tracker: RestoreTracker) -> None:
        self._root, self._publisher, self._tracker = root, publisher, tracker
        self.unchanged_count = 0

    def create_links(self, links: Iterable[tuple[RestoreTask, bytes]]) -> set[bytes]:
        """Link each task to its source path. Return the paths that must be restored as copies instead."""
        failed_paths = set()
        with DirectoryCursor(self._root) as sources, DirectoryCursor(self._root, create=True) as targets:
            for task, source in links:
                if self._has_omitted_ancestor(path := task.entry.path):
                    continue
                try:
                    self._create_link(task, source, sources, targets)
                except OSError as error:
                    failed_paths.add(path)
                    self._tracker.record_warning(path, f"hard link restored as a copy ({error.strerror})")
        return failed_paths

    def _create_link(
        self, task: RestoreTask, source: bytes, sources: DirectoryCursor, targets: DirectoryCursor
    ) -> None:
        entry = task.entry
        not_restored = OSError(errno.ENOENT, "its other name was not restored")
        if not self._was_restored(source) or make_path_sort_key(source) >= make_path_sort_key(entry.path):
            raise not_restored
        source_directory, source_name = sources.open_parent(source)
        source_stat = stat_at(source_directory, source_name)
        if not source_stat or stat.S_IFMT(source_stat.st_mode) != stat.S_IFMT(entry.mode):
            raise not_restored
        if entry.is_file and source_stat.st_size != entry.size_bytes:
            raise not_restored
        directory, name = targets.open_parent(entry.path)
        if (existing := stat_at(directory, name)) and os.path.samestat(existing, source_stat):
            self.unchanged_count += 1
            return
        link = partial(os.link, src_dir_fd=source_directory, dst_dir_fd=directory, follow_symlinks=False)
        create_partial(directory, name, partial(link, source_name))
        self._publisher.add_files([(entry.path, task.replaced_inode)])

    def _was_restored(self, path: bytes) -> bool:
        """Return False if the file at `path` may be unrelated to the snapshot."""
        if not is_safe_path(path) or path in self._tracker.omitted or self._has_omitted_ancestor(path):
            return False
        get_key, pages = make_path_sort_key, self._tracker.unreadable_pages
        return not any(get_key(page.first_path) <= get_key(path) <= get_key(page.last_path) for page in pages)

    def _has_omitted_ancestor(self, path: bytes) -> bool:
        while self._tracker.omitted_directories and (path := path.rpartition(b"/")[0]):
            if path in self._tracker.omitted_directories:
                return True
        return False

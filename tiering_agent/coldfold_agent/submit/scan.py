"""Walks the sources in listing order, and distinguishes deleted paths from unreadable ones."""

import os
import stat
import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from coldfold_agent.agent import Agent
from coldfold_agent.listing.entries import Omission
from coldfold_agent.paths import MAX_PATH_BYTES, support_long_paths
from coldfold_agent.submit.contents import NO_CONTENT, ScanItem, read_xattrs
from coldfold_agent.submit.excludes import Excludes
from coldfold_agent.submit.own_files import ColdfoldFiles
from coldfold_agent.submit.sources import SourceNode, Sources

_RECENT_NS = 2 * 10**9

_stat = support_long_paths(os.stat)
_read_link: Callable[[bytes], bytes] = support_long_paths(os.readlink)
_read_xattrs = support_long_paths(read_xattrs)


@support_long_paths
def _list_directory(path: bytes) -> list[bytes]:
    return sorted(os.listdir(path or b"/"))


class _DirectoryFrame(NamedTuple):
    path: bytes
    """Empty for the root."""
    device: int
    names: Iterator[bytes]
    source_nodes: dict[bytes, SourceNode]
    source: bytes | None
    """The nearest source at or above the directory. None if it is entered only to reach a source."""
    source_device: int
    coldfold_names: dict[bytes, str]
    """Coldfold's own files in the directory, which are entered only to reach a source."""


class Scanner:
    """Iterates once over the paths in `sources` and their ancestors. An unread file has no segment."""

    def __init__(self, agent: Agent, sources: Sources, excludes: Excludes, one_file_system: bool) -> None:
        self._sources, self._excludes, self._one_file_system = sources, excludes, one_file_system
        self._warn = agent.progress.warn
        self._stack: list[_DirectoryFrame] = []
        self._coldfold_files = ColdfoldFiles(agent)
        for path in sources.paths:
            self._coldfold_files.check_source(path)
        for pattern in excludes.find_unmatchable(sources.paths):
            self._warn(
                f"warning: the exclude pattern {pattern!r} is an absolute path and matches nothing below a "
                "source; a path relative to the source starts with ./"
            )

    def __iter__(self) -> Iterator[ScanItem | Omission]:
        root, excludes, stack = self._sources.root, self._excludes or None, self._stack
        item, source = ScanItem(b"", os.stat("/")), b"" if root.is_source else None
        yield from self._push_directory(item, root, source, item.stat_result.st_dev)
        while stack:
            directory, device, names, source_nodes, source, _, _ = stack[-1]
            prefix = directory + b"/"
            for name in names:
                path, node = prefix + name, source_nodes.get(name)
                follow_symlink = node is not None and node.follow_symlink
                try:
                    is_plain = not follow_symlink and len(path) <= MAX_PATH_BYTES
                    stat_result = os.lstat(path) if is_plain else _stat(path, follow_symlinks=follow_symlink)
                except OSError as error:
                    if node is None and is_deleted(path, error, source, device):
                        continue
                    if not (excludes and source is not None and excludes.match(path, source, True)):
                        yield make_omission(path, error)
                    continue
                mode = stat_result.st_mode
                excluded = source is None or (excludes and excludes.match(path, source, stat.S_ISDIR(mode)))
                if excluded and node is None:
                    continue
                item = ScanItem(path, stat_result)
                item.source = None if node else source
                if stat.S_ISREG(mode) or (node and stat.S_ISBLK(mode)):
                    if node:
                        item.origin = "named"
                    yield item
                elif stat.S_ISDIR(mode):
                    yield from self._visit_directory(item, node, bool(excluded))
                    break
                elif stat.S_ISSOCK(mode):
                    self._warn(f"left out {os.fsdecode(path)}: it is a socket")
                else:
                    yield from _read_metadata(item, follow_symlink)
            else:
                stack.pop()

    def _visit_directory(
        self, item: ScanItem, node: SourceNode | None, excluded: bool
    ) -> Iterator[ScanItem | Omission]:
        source, device = self._stack[-1].source, self._stack[-1].source_device
        is_coldfold = node is not None and os.path.basename(item.path) in self._stack[-1].coldfold_names
        if node and node.is_source:
            source, device = item.path, item.stat_result.st_dev
        elif excluded or is_coldfold or (self._one_file_system and item.stat_result.st_dev != device):
            source = None
        if results := list(_read_metadata(item, node is not None)):
            # The user may lack permissions on an ancestor of a source, which is not an omission.
            yield from (result for result in results if source is not None or isinstance(result, ScanItem))
            yield from self._push_directory(item, node or SourceNode(), source, device)

    def _push_directory(
        self, item: ScanItem, node: SourceNode, source: bytes | None, device: int
    ) -> Iterator[Omission]:
        coldfold_names = self._coldfold_files.get_names(item.stat_result)
        names: list[bytes] = []
        try:
            names = [] if source is None else _list_directory(item.path)
        except OSError as error:
            yield from iter_omissions(item, error, "what it holds")
        if coldfold_names:
            for description in sorted({coldfold_names[name] for name in names if name in coldfold_names}):
                self._warn(f"left out {description} in {os.fsdecode(item.path or b'/')}")
            names = [name for name in names if name not in coldfold_names]
        frame = _DirectoryFrame(
            path=item.path,
            device=item.stat_result.st_dev,
            names=iter(sorted({*names, *node.children}) if node.children else names),
            source_nodes=node.children,
            source=source,
            source_device=device,
            coldfold_names=coldfold_names,
        )
        self._stack.append(frame)


def _read_metadata(item: ScanItem, follow_symlink: bool) -> Iterator[ScanItem | Omission]:
    """Yield `item` with its link target and extended attributes, or nothing if it was deleted."""
    item.segment = NO_CONTENT
    try:
        if stat.S_ISLNK(item.stat_result.st_mode):
            item.link_target = _read_link(item.path)
    except OSError as error:
        yield from iter_omissions(item, error)
        return
    try:
        item.xattrs = _read_xattrs(item.path, follow_symlink)
    except OSError as error:
        if not (omissions := list(iter_omissions(item, error, "its extended attributes"))):
            return
        yield from omissions
    yield item


def make_omission(path: bytes, error: OSError, part: str = "") -> Omission:
    """Describe the failure to read the absolute `path`, or the given `part` of it."""
    cause = "it vanished during the backup" if isinstance(error, FileNotFoundError) else str(error.strerror)
    return Omission(path[1:], f"{part} could not be read: {cause}" if part else cause)


def iter_omissions(item: ScanItem, error: OSError, part: str = "") -> Iterator[Omission]:
    """Yield the omission for `error`, or nothing if it means that `item` was deleted."""
    if not is_deleted(item.path, error, item.source, item.stat_result.st_dev):
        yield make_omission(item.path, error, part)


def is_deleted(path: bytes, error: OSError, source: bytes | None, device: int) -> bool:
    """Return True if `error` means that `path`, which was on `device`, was deleted from `source`.

    False if `source` itself is gone, if `device` was unmounted, or if the directory still lists the name.
    """
    if not isinstance(error, FileNotFoundError | NotADirectoryError) or source is None:
        return False
    while len(path) > len(source):
        path, _, name = path.rpartition(b"/")
        try:
            parent = _stat(path or b"/")
            if parent.st_dev != device:
                return False
            # A temporary file may have been re-created, so a directory that has just changed is not listed.
            is_changing = abs(time.time_ns() - parent.st_ctime_ns) < _RECENT_NS
            return is_changing or name not in _get_cached_names(path, parent.st_ctime_ns)
        except FileNotFoundError, NotADirectoryError:
            continue
        except OSError:
            return False
    return False


@lru_cache(maxsize=1)
def _get_cached_names(directory: bytes, _ctime_ns: int) -> frozenset[bytes]:
    """List `directory`. `_ctime_ns` is part of the cache key."""
    return frozenset(_list_directory(directory))

"""Normalizes the source paths into one tree in which no path appears twice."""

import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from coldfold_common.errors import ColdfoldError, UsageError


@dataclass
class SourceNode:
    """A source, or an ancestor of one."""

    children: dict[bytes, SourceNode] = field(default_factory=dict)
    is_source: bool = False
    follow_symlink: bool = True


class Sources:
    """The sources as sorted absolute `paths` and as a tree below `root`."""

    def __init__(self, given: Sequence[str | Path]) -> None:
        modes = {path: _get_mode(path) for path in map(_make_absolute, given)}
        if not any(stat.S_ISDIR(mode) or stat.S_ISREG(mode) or stat.S_ISBLK(mode) for mode in modes.values()):
            raise UsageError(
                f"{given[0]} is not a file, directory or block device; to save its output, use --stdin"
            )
        self._real_paths = {path: os.path.realpath(path) for path in modes}
        while hidden_paths := [path for path in self._real_paths if self._crosses_saved_link(path)]:
            for path in hidden_paths:
                real_path = self._real_paths.pop(path)
                self._real_paths[real_path] = real_path
        links = {path: self._real_paths[path] for path in filter(self._points_into_source, self._real_paths)}
        # An exclude or a mount point must not hide the target of such a link.
        self.paths = sorted({*self._real_paths, *links.values()})
        self.root = SourceNode()
        for path in self.paths:
            node = self.root
            for name in filter(None, path.split(b"/")):
                node.follow_symlink = True
                node = node.children.setdefault(name, SourceNode())
            node.is_source, node.follow_symlink = True, path not in links

    def _crosses_saved_link(self, path: bytes) -> bool:
        """Return True if `path` is below a symbolic link that another source saves as a link."""
        return any(
            os.path.join(self._real_paths[ancestor], os.path.relpath(path, ancestor))
            != self._real_paths[path]
            for ancestor in _list_ancestors(path)
            if ancestor in self._real_paths
        )

    def _points_into_source(self, path: bytes) -> bool:
        """Return True if `path` is a link into a source, and so is saved as a link (/bin in `/*`)."""
        real_path = self._real_paths[path]
        is_link = real_path != path and os.path.islink(path)
        return is_link and not self._real_paths.keys().isdisjoint((real_path, *_list_ancestors(real_path)))


def _make_absolute(given: str | Path) -> bytes:
    path = os.fsencode(given)
    if not path:
        raise UsageError("a source path is empty")
    _get_mode(path)
    # After a symbolic link, ".." does not undo the name before it.
    path = os.path.realpath(path) if b".." in path.split(b"/") else os.path.abspath(path)
    return b"/" + path.lstrip(b"/")


def _get_mode(path: bytes) -> int:
    try:
        return os.stat(path).st_mode
    except OSError as error:
        raise ColdfoldError(f"cannot back up {os.fsdecode(path)}: {error.strerror}") from error


def _list_ancestors(path: bytes) -> list[bytes]:
    return list(map(os.fsencode, Path(os.fsdecode(path)).parents))

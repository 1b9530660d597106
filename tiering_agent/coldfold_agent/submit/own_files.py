"""Identifies Coldfold's own files, which a backup skips. User files beside them are backed up."""

import os
import re
from contextlib import suppress
from pathlib import Path

from coldfold_agent.agent import Agent
from coldfold_agent.state_directory import get_repository_directory
from coldfold_common.errors import UsageError
from coldfold_storage import layout
from coldfold_storage.store.filesystem import TEMPORARY_DIRECTORY
from coldfold_storage.store.locations import parse_location

REPOSITORY_NAMES = frozenset(
    os.fsencode(prefix.removesuffix("/"))
    for prefix in (
        *(TEMPORARY_DIRECTORY, layout.CONFIG, layout.CONFIG_COPIES, layout.KEYS, layout.COMMITS),
        *(layout.HEARTBEATS, layout.RUNS, layout.TABLES, layout.SLOTS, layout.REPORTS),
        *layout.AGENT_PREFIXES,
    )
)
"""The top-level names of a directory repository."""

_REPOSITORY_ID = re.compile(r"[0-9a-f]{32}")
_STATE_GLOBS = (".agent.json", "*/upload.lock", "*/tick.*.lock", "*/*-*-*/begun")
_STATE, _REPOSITORY = "Coldfold's state", "the repository"


class ColdfoldFiles:
    """Recognises directories by device and inode, so that symbolic links and bind mounts do not matter."""

    def __init__(self, agent: Agent) -> None:
        self._names: dict[tuple[int, int], dict[bytes, str]] = {}
        self._invalid_sources: dict[tuple[int, int], str] = {}
        for state_dir in (agent.state_dir, *agent.fallback_state_dirs):
            names = _list_state_names(state_dir, agent.repository.config.id)
            self._add(state_dir, dict.fromkeys(names, _STATE))
        with suppress(OSError):
            self._invalid_sources[_get_identity(get_repository_directory(agent).stat())] = _STATE
        if isinstance(location := parse_location(agent.repository.location), str):
            self._add(Path(location), dict.fromkeys(REPOSITORY_NAMES, _REPOSITORY))
            with suppress(OSError):
                self._invalid_sources[_get_identity(os.stat(location))] = _REPOSITORY

    def get_names(self, directory: os.stat_result) -> dict[bytes, str]:
        """Return the names in `directory` that are Coldfold's own, each with a description."""
        return self._names.get(_get_identity(directory), {})

    def check_source(self, path: bytes) -> None:
        """Raise UsageError if `path` is the repository, or this repository's state directory."""
        if description := self._invalid_sources.get(_get_identity(os.stat(path))):
            raise UsageError(f"{os.fsdecode(path)} is {description}, which cannot be a source")

    def _add(self, directory: Path, names: dict[bytes, str]) -> None:
        with suppress(OSError):
            self._names.setdefault(_get_identity(directory.stat()), {}).update(names)


def _list_state_names(state_dir: Path, repository_id: str) -> list[bytes]:
    """List the per-repository directories in `state_dir`.

    A user's directory can also have a hash as its name, so another repository's must contain state files.
    """
    names = [repository_id]
    with suppress(OSError):
        names += [
            path.name
            for path in state_dir.iterdir()
            if _REPOSITORY_ID.fullmatch(path.name) and any(any(path.glob(glob)) for glob in _STATE_GLOBS)
        ]
    return list(map(os.fsencode, names))


def _get_identity(stat_result: os.stat_result) -> tuple[int, int]:
    return stat_result.st_dev, stat_result.st_ino

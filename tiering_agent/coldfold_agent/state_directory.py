"""Manages the state directory, which has each snapshot's cache and spool and may be lost at any time."""

import fcntl
import os
import pwd
import shutil
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from coldfold_agent.agent import Agent
from coldfold_agent.paths import Descriptor
from coldfold_common.errors import ColdfoldError, DamageError, TransientError
from coldfold_storage.catalogue import list_snapshots
from coldfold_storage.snapshots import Snapshot

SYSTEM_STATE_DIRECTORY = Path("/var/lib/coldfold")
_RELATIVE_TO_HOME = ".local/state/coldfold"
_MAX_CACHES = 128


class SnapshotDirectory(NamedTuple):
    """The local state of one snapshot, in a directory named `<created>-<sources_hash>-<snapshot_id>`."""

    path: Path
    sources_hash: str
    """Of the series name and the source paths. It selects the cache for a later submit."""
    snapshot_id: str

    @property
    def cache(self) -> Path:
        return self.path / "cache"

    @property
    def spool(self) -> Path:
        return self.path / "spool"


def locate_state_directories() -> list[Path]:
    """Return the state directory, followed by the other default locations that may hold spools.

    A shell, `sudo`, cron and systemd must agree, so XDG_STATE_HOME, which cron lacks, is only a fallback.
    """
    candidates = [Path(os.path.expanduser("~"), _RELATIVE_TO_HOME).absolute()]
    if os.geteuid() == 0:
        with suppress(KeyError):
            # `sudo -E` keeps the HOME of the invoking user.
            candidates.insert(0, Path(pwd.getpwuid(0).pw_dir, _RELATIVE_TO_HOME))
        if any(os.access(path, os.W_OK) for path in (SYSTEM_STATE_DIRECTORY, SYSTEM_STATE_DIRECTORY.parent)):
            candidates.insert(0, SYSTEM_STATE_DIRECTORY)
    if xdg_state_home := os.environ.get("XDG_STATE_HOME"):
        candidates.append(Path(xdg_state_home, "coldfold").absolute())
    if configured := os.environ.get("COLDFOLD_STATE_DIR"):
        state_directory = Path(os.path.expanduser(configured)).absolute()
        if state_directory != candidates[0]:
            return [state_directory]
    return list({os.path.realpath(path): path for path in candidates}.values())


def get_repository_directory(agent: Agent) -> Path:
    """Return the path of this repository's state, which may not exist."""
    return agent.state_dir / agent.repository.config.id


def list_snapshot_directories(agent: Agent) -> list[SnapshotDirectory]:
    """List this system's snapshot directories, including those in fallback locations, newest first."""
    fallbacks = (state_dir / agent.repository.config.id for state_dir in agent.fallback_state_dirs)
    parents = [get_repository_directory(agent), *filter(_is_owned_by_user, fallbacks)]
    paths = [path for parent in parents for path in (parent / agent.system).glob("*-*-*")]
    paths.sort(key=lambda path: path.name, reverse=True)
    return [SnapshotDirectory(path, *path.name.split("-")[-2:]) for path in paths]


@contextmanager
def create_snapshot_directory(
    agent: Agent, created: float, sources_hash: str, snapshot_id: str
) -> Iterator[SnapshotDirectory]:
    """Create the directory, and lock it against `delete_obsolete_state` until the context manager exits."""
    path = create_system_directory(agent) / f"{created:017.3f}-{sources_hash}-{snapshot_id}"
    path.mkdir(0o700)
    with _open_directory(path) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        (path / "begun").touch()
        yield SnapshotDirectory(path, sources_hash, snapshot_id)


def find_newest_cache(
    agent: Agent, sources_hash: str, snapshot_ids: Container[str] | None = None
) -> Path | None:
    """Return the newest cache of the same sources, or else the newest; among `snapshot_ids` if given."""
    candidates = [
        directory
        for directory in list_snapshot_directories(agent)
        if (snapshot_ids is None or directory.snapshot_id in snapshot_ids) and directory.cache.exists()
    ]
    best = min(candidates, key=lambda directory: directory.sources_hash != sources_hash, default=None)
    return best.cache if best else None


def drop_caches(agent: Agent) -> None:
    """Delete all of this system's caches, so that the next submit reads every file."""
    for directory in list_snapshot_directories(agent):
        directory.cache.unlink(missing_ok=True)


def get_ready_snapshot_ids(snapshots: Iterable[Snapshot]) -> set[str]:
    """Return the ids of the `snapshots` that are ready and not forgotten."""
    return {s.id for s in snapshots if s.state == "ready" and s.forgotten_at is None}


def delete_obsolete_state(agent: Agent, snapshots: list[Snapshot]) -> None:
    """Delete unneeded state. Keep unfinished snapshots' spools, and the newest and newest ready caches.

    `snapshots` may be out of date or incomplete. The state of other agents' snapshots is kept.
    """
    idle_directories = list(filter(_is_idle, list_snapshot_directories(agent)))
    if {directory.snapshot_id for directory in idle_directories} - {snapshot.id for snapshot in snapshots}:
        # Listed after the locks were tested, so that a submit that has just ended has its manifest.
        try:
            snapshots = list_snapshots(agent.repository, agent.system, forgotten=True)
        except DamageError, TransientError:
            return
    snapshots_by_id = {snapshot.id: snapshot for snapshot in snapshots}
    ready_ids = get_ready_snapshot_ids(snapshots_by_id.values())
    kept_keys: set[tuple[str, bool]] = set()
    for directory in idle_directories:
        snapshot = snapshots_by_id.get(directory.snapshot_id)
        cache_key = (directory.sources_hash, directory.snapshot_id in ready_ids)
        if snapshot and not agent.owns_snapshot(snapshot):
            continue
        is_superseded = cache_key in kept_keys or (directory.sources_hash, True) in kept_keys
        if snapshot and not is_superseded and len(kept_keys) < _MAX_CACHES and directory.cache.exists():
            kept_keys.add(cache_key)
            if not _needs_spool(snapshot):
                directory.spool.unlink(missing_ok=True)
        elif snapshot is None or not _needs_spool(snapshot):
            shutil.rmtree(directory.path, ignore_errors=True)


def _needs_spool(snapshot: Snapshot) -> bool:
    """Return True if the agent may still be asked for blocks of `snapshot`."""
    is_pending = any(part.awaited_containers or part.requestable_count for part in snapshot.parts)
    return snapshot.forgotten_at is None and (is_pending or not snapshot.is_terminal)


def create_system_directory(agent: Agent) -> Path:
    """Create this system's state directory, accessible only to the user, and return its path."""
    directory = get_repository_directory(agent) / agent.system
    try:
        agent.state_dir.mkdir(0o700, parents=True, exist_ok=True)
        directory.parent.mkdir(0o700, exist_ok=True)
        directory.parent.chmod(0o700)
        directory.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise ColdfoldError(
            f"cannot use the state directory {agent.state_dir}: {error.strerror}; set COLDFOLD_STATE_DIR"
        ) from error
    return directory


def _is_owned_by_user(path: Path) -> bool:
    """Return False for another user's state, which a fallback directory may be under `sudo -E`."""
    try:
        return path.lstat().st_uid == os.geteuid()
    except OSError:
        return False


def _is_idle(directory: SnapshotDirectory) -> bool:
    """Return True if no submit uses `directory`. An empty one may be about to be locked."""
    with suppress(BlockingIOError, FileNotFoundError), _open_directory(directory.path) as lock:
        if os.listdir(lock):
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
    return False


def _open_directory(path: Path) -> Descriptor:
    return Descriptor(os.open(path, os.O_RDONLY))

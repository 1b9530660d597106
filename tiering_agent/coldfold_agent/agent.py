"""Defines `Agent`, the context of every operation that reads files or needs a key."""

from dataclasses import dataclass, field
from pathlib import Path

from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.progress import Progress
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import Snapshot


@dataclass(frozen=True)
class Agent:
    """A Coldfold installation that acts for `system` in `repository`."""

    repository: Repository
    keys: UnlockedKeys
    system: str
    state_dir: Path
    """Shared by all repositories and systems of one user. It may not exist yet, and may be lost."""
    progress: Progress = field(default_factory=Progress)
    id: str = ""
    """Distinguishes this agent from others that use the same system name; see `Manifest.agent`."""
    fallback_state_dirs: tuple[Path, ...] = ()
    """Searched for existing caches and spools. New ones are created only in `state_dir`."""
    _printed_warnings: set[str] = field(default_factory=set)

    def warn_once(self, message: str) -> None:
        """Print `message` as a warning, unless this agent has already printed it."""
        if message not in self._printed_warnings:
            self._printed_warnings.add(message)
            self.progress.warn(f"warning: {message}")

    def owns_snapshot(self, snapshot: Snapshot) -> bool:
        """Return True if this agent uploads for `snapshot`. Any agent does for one without an agent id."""
        return snapshot.system == self.system and snapshot.manifest.agent in ("", self.id)

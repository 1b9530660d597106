"""Refuses a wrong clock before it sets or applies an expiry date.

An object store has a clock of its own. A directory's timestamps usually come from this host's clock, so
there the only independent reference is the time in the newest commit.
"""

from contextlib import suppress

from coldfold_common.errors import ColdfoldError, DamageError
from coldfold_storage import layout
from coldfold_storage.commits import Commit, read_newest_commit
from coldfold_storage.repository import Repository
from coldfold_storage.runtime import DAY, HOUR
from coldfold_storage.store.locations import is_filesystem_location


def has_reference_clock(repository: Repository) -> bool:
    """Return True if the store has its own clock, or if the runtime's clock is injected and so is right."""
    return not (repository.runtime.shares_store_clock and is_filesystem_location(repository.location))


def check_clock_against_store(repository: Repository, key_just_written: str) -> float:
    """Return the store's time, or raise if this host's clock is too far from it."""
    now = repository.runtime.now()
    if not repository.runtime.shares_store_clock:
        return now
    store_time = repository.store.head(key_just_written).modified
    if abs(now - store_time) > repository.timeouts.clock_skew_seconds:
        raise ColdfoldError(
            f"this host's clock is {_format_offset(abs(now - store_time))} "
            f"{'ahead of' if now > store_time else 'behind'} the store's: set it and try again"
        )
    return store_time


def measure_clock_lag(repository: Repository, commit: Commit) -> float:
    """Return the seconds by which the clock is behind `commit`, or 0 if that is within the tolerance."""
    now, tolerance_seconds = repository.runtime.now(), repository.timeouts.clock_skew_seconds
    if has_reference_clock(repository) or commit.time - now <= tolerance_seconds:
        return 0.0
    # On a network file system, the server's timestamp exposes a writer whose own clock ran ahead.
    modified = repository.store.head(layout.make_commit_key(commit.number)).modified
    lag_seconds = min(commit.time, modified) - now
    return lag_seconds if lag_seconds > tolerance_seconds else 0.0


def check_clock_against_log(repository: Repository, commit: Commit | None = None) -> None:
    """Raise if the store has no clock and this host's is behind `commit`, by default the newest."""
    if commit is None and not has_reference_clock(repository):
        # A damaged commit log must not prevent a submit.
        with suppress(DamageError):
            commit = read_newest_commit(repository.store)
    if commit and (lag_seconds := measure_clock_lag(repository, commit)):
        raise ColdfoldError(
            f"this host's clock is {_format_offset(lag_seconds)} behind the repository's newest commit: "
            "set it and try again; if it is right, run `coldfold finalize --accept-clock`"
        )


def _format_offset(seconds: float) -> str:
    return f"{seconds / HOUR:,.1f} hours" if seconds < 2 * DAY else f"{seconds / DAY:,.0f} days"

"""The configuration file of `tick`: its backup sets, their schedules and their hooks."""

import os
import re
import subprocess
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from coldfold.workflows.verification import validate_budget
from coldfold_agent.progress import Progress
from coldfold_agent.submit.excludes import Excludes
from coldfold_agent.submit.request import SubmitRequest
from coldfold_agent.submit.streams import (
    COMMAND_TIMEOUT,
    format_return_code,
    make_child_environment,
    make_command_source,
    terminate_process_group,
)
from coldfold_common.errors import ColdfoldError, UsageError
from coldfold_common.toml_files import load_toml
from coldfold_common.units import parse_duration
from coldfold_storage.lifecycle import is_complete, may_become_complete
from coldfold_storage.runtime import DAY, HOUR, MINUTE
from coldfold_storage.snapshots import Snapshot
from coldfold_storage.store.locations import parse_location

MAX_ATTEMPTS_PER_PERIOD = 3
_STANDARD_ERROR = 2
_FIRST_MONDAY = 4 * DAY

_Text = Annotated[str, Meta(pattern=r"^[^\x00]*\Z")]
_Texts = _Text | list[_Text]
Hook = _Texts
"""A line for the shell, or a program and its arguments."""


def _to_list(value: _Texts) -> list[str]:
    return [value] if isinstance(value, str) else value


def resolve_config_path(file: Path, path: str) -> Path:
    """Resolve `path` relative to the configuration `file`, not to the working directory."""
    if not path:
        raise UsageError("a path is empty")
    return file.absolute().parent / os.path.expanduser(path)


class BackupSet(Struct, forbid_unknown_fields=True):
    """A `[sets.NAME]` table. Its fields are the documented TOML keys."""

    paths: _Texts = []
    command: list[_Text] = []
    command_timeout: str = COMMAND_TIMEOUT
    filename: _Text = "stdin"
    every: str = "1d"
    at: str = "00:00"
    keep: str = "forever"
    restores_per_year: float | None = None
    tags: _Texts = []
    exclude: _Texts = []
    exclude_files: _Texts = []
    one_file_system: bool = False
    stage: bool | None = None
    accept_shrink: bool = False
    before: Hook = ""
    after: Hook = ""
    hook_timeout: str = "1h"

    def __post_init__(self) -> None:
        if bool(self.paths) == bool(self.command):
            raise ValueError("a set needs either `paths` or `command`")
        if parse_duration(self.every) < MINUTE:
            raise ValueError("`every` must be at least 1min")
        if not re.fullmatch(r"([01]?[0-9]|2[0-3]):[0-5][0-9]", self.at.strip()):
            raise ValueError(f"`at` is {self.at!r}; write a time from 00:00 to 23:59")
        parse_duration(self.hook_timeout)

    def to_request(self, name: str, file: Path) -> SubmitRequest:
        """Build the submit request of the set `name`, which is defined in `file`."""
        stream = None
        if self.command:
            stream = make_command_source(self.filename, self.command, self.command_timeout)
        return SubmitRequest(
            paths=[resolve_config_path(file, path) for path in _to_list(self.paths)],
            stream=stream,
            excludes=_to_list(self.exclude),
            exclude_files=[resolve_config_path(file, path) for path in _to_list(self.exclude_files)],
            one_file_system=self.one_file_system,
            # An `after` hook removes what `before` set up, so the upload cannot read the source.
            stage=bool(self.after) if self.stage is None else self.stage,
            series=name,
            tags=_to_list(self.tags),
            keep=self.keep,
            restores_per_year=self.restores_per_year,
            accept_shrink=self.accept_shrink,
            stage_recent=self.stage is None,
        )

    def validate(self, name: str, file: Path, now: float) -> None:
        """Raise UsageError if the set cannot run at `now`, such as for a `keep` date in the past."""
        request = self.to_request(name, file)
        request.validate(now)
        Excludes(request.excludes, request.exclude_files)

    def select_current_period(self, series: list[Snapshot], now: float) -> list[Snapshot]:
        """Return the snapshots of the current period. Periods are a fixed grid, so late runs do not drift."""
        hours, minutes = map(int, self.at.split(":"))
        start, length = _FIRST_MONDAY + hours * HOUR + minutes * MINUTE, parse_duration(self.every)

        def get_period_index(timestamp: float) -> float:
            return (timestamp + time.localtime(timestamp).tm_gmtoff - start) // length

        return [
            snapshot
            for snapshot in series
            if get_period_index(snapshot.manifest.created) == get_period_index(now)
            and not snapshot.is_manifest_lost
        ]


def is_due(
    recent_snapshots: list[Snapshot], *, newest_has_failed: bool = False, deferred_ids: Collection[str] = ()
) -> bool:
    """Return True if the period has an attempt left, and no snapshot that is or may become complete.

    `newest_has_failed` means that its upload lacked blocks, which its state does not show yet.
    The snapshots in `deferred_ids` lack their spools, so they count only as attempts.
    """
    usable = (snapshot for snapshot in recent_snapshots if snapshot.id not in deferred_ids)
    is_satisfied = is_complete if newest_has_failed else may_become_complete
    return len(recent_snapshots) < MAX_ATTEMPTS_PER_PERIOD and not any(map(is_satisfied, usable))


class BackupSettings(Struct, forbid_unknown_fields=True):
    """The top level of the configuration file."""

    sets: dict[str, BackupSet]
    repository: _Text | None = None
    system: str | None = None
    password_file: _Text | None = None
    limit_upload: str | None = None
    limit_download: str | None = None
    run_jobs: bool = False
    """Run BatchDedup and finalize here, as `backup` does."""
    job_timeout: str = "2d"
    """How long a snapshot may wait for `dedup` or `finalize` before `tick` reports an error."""
    verify_budget: float = 1.0
    """With `run_jobs`: US dollars in 30 days for verifying stored checksums. 0 disables it."""

    def __post_init__(self) -> None:
        parse_duration(self.job_timeout)
        validate_budget("`verify_budget`", self.verify_budget)

    def resolve_location(self, file: Path) -> str | None:
        """Return the configured repository. A relative directory is resolved against `file`."""
        location = self.repository and parse_location(self.repository)
        if location and isinstance(location, str):
            return str(resolve_config_path(file, location))
        return self.repository


def load_settings(file: Path) -> BackupSettings:
    """Load `file`. What can fail for one set alone is left to `BackupSet.validate`."""
    settings = load_toml(file, BackupSettings)
    if not settings.sets:
        raise UsageError(f"{file} has no set: add a table such as [sets.home]")
    return settings


@contextmanager
def run_hooks(name: str, backup_set: BackupSet, progress: Progress) -> Iterator[None]:
    """Run the `before` hook, the body and the `after` hook. `after` runs even if the others fail."""
    timeout_seconds = parse_duration(backup_set.hook_timeout)
    try:
        _run_hook("before", backup_set.before, timeout_seconds, COLDFOLD_SET=name)
        yield
    except BaseException:
        try:
            _run_hook("after", backup_set.after, timeout_seconds, COLDFOLD_SET=name, COLDFOLD_RESULT="failed")
        except ColdfoldError as error:
            progress.warn(f"{name}: {error}")
        raise
    _run_hook("after", backup_set.after, timeout_seconds, COLDFOLD_SET=name, COLDFOLD_RESULT="ok")


def _run_hook(hook_name: str, hook: Hook, timeout_seconds: float, **variables: str) -> None:
    if not hook:
        return
    command = ["/bin/sh", "-ec", hook] if isinstance(hook, str) else hook
    environment = make_child_environment() | variables
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=_STANDARD_ERROR, env=environment, process_group=0
        )
    except OSError as error:
        raise ColdfoldError(f"cannot run the `{hook_name}` hook {command[0]!r}: {error.strerror}") from error
    try:
        return_code = process.wait(timeout_seconds)
    except subprocess.TimeoutExpired:
        raise ColdfoldError(f"the `{hook_name}` hook ran longer than hook_timeout, and was killed") from None
    finally:
        if process.returncode is None:
            terminate_process_group(process)
    if return_code:
        raise ColdfoldError(f"the `{hook_name}` hook {format_return_code(return_code)}")

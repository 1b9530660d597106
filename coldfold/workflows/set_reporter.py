"""Publishes an agent's backup sets and their last errors, so that `status` knows what to expect."""

import os
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from coldfold.workflows.backup_sets import BackupSet
from coldfold_agent.agent import Agent
from coldfold_common.errors import (
    AlreadyExistsError,
    BusyError,
    ColdfoldError,
    DamageError,
    TransientError,
    UsageError,
    WrongPassphraseError,
)
from coldfold_common.units import parse_duration
from coldfold_storage import layout
from coldfold_storage.agent_reports import AgentReport, SetReport, read_agent_report, select_newest_keys
from coldfold_storage.snapshots import MAX_LABEL_LENGTH, MAX_TIMESTAMP
from coldfold_storage.store.base import AccessDeniedError

_MAX_WRITE_ATTEMPTS = 3
_ERROR_CATEGORIES = {
    UsageError: "invalid settings or a missing source",
    WrongPassphraseError: "wrong passphrase",
    BusyError: "the repository is busy",
    DamageError: "damage in the repository",
    AccessDeniedError: "the store denied access",
    TransientError: "the store is unavailable",
}


def categorize_error(error: Exception | None) -> str:
    """Return a fixed text for the type of `error`. Its message may hold paths or a command's output."""
    if error is None:
        return ""
    for error_type, category in _ERROR_CATEGORIES.items():
        if isinstance(error, error_type):
            return category
    for cause in (error, error.__cause__):
        if isinstance(cause, OSError) and cause.errno:
            return os.strerror(cause.errno)
    return "a source, command or hook failed"


class SetReporter:
    """Writes the agent's report when it changes. A failure is one warning, and never stops a backup."""

    def __init__(self, agent: Agent, config_file: Path) -> None:
        self._agent = agent
        self._config_id = f"{zlib.crc32(os.fsencode(os.path.abspath(config_file))):08x}"
        self._newest: tuple[int, AgentReport] | None = None
        self._has_warned = False

    def publish_sets(self, sets: Mapping[str, BackupSet]) -> None:
        """Replace the published sets of this configuration file. Call it before any of them runs."""
        now = self._agent.repository.runtime.now()

        def update(report: AgentReport) -> AgentReport:
            entries = {name: old for name, old in report.sets.items() if old.config_id != self._config_id}
            for name, backup_set in sets.items():
                period_seconds = min(parse_duration(backup_set.every), MAX_TIMESTAMP)
                label = name[:MAX_LABEL_LENGTH]
                entry = report.sets.get(label) or SetReport(period_seconds, now)
                entries[label] = replace(entry, period_seconds=period_seconds, config_id=self._config_id)
            return replace(report, sets=entries)

        self._update_report(update)

    def publish_set_result(self, name: str, error: Exception | None) -> None:
        """Record that the set `name` ran, and failed with `error` unless that is None."""
        category, now = categorize_error(error), self._agent.repository.runtime.now()

        def update(report: AgentReport) -> AgentReport:
            entry = report.sets.get(label := name[:MAX_LABEL_LENGTH])
            if entry is None or entry.error == category:
                return report
            entry = replace(entry, error=category, error_since=(entry.error_since or now) if error else None)
            return replace(report, sets=report.sets | {label: entry})

        self._update_report(update)

    def publish_upload_result(self, error: Exception | None) -> None:
        """Record the category of the last upload's error, or that it had none."""
        self._update_report(lambda report: replace(report, upload_error=categorize_error(error)))

    def _update_report(self, update: Callable[[AgentReport], AgentReport]) -> None:
        try:
            for _ in range(_MAX_WRITE_ATTEMPTS - 1):
                # A `tick` with another configuration file may take the number first.
                with suppress(AlreadyExistsError):
                    return self._write_if_changed(update)
            self._write_if_changed(update)
        except (ColdfoldError, OSError) as error:
            if not self._has_warned:
                prefix = f"{layout.AGENTS}{self._agent.system}/"
                self._agent.progress.warn(
                    f"warning: cannot publish the sets for `coldfold status`: {error}; "
                    f"this system needs to read and create objects under {prefix}"
                )
            self._has_warned = True

    def _write_if_changed(self, update: Callable[[AgentReport], AgentReport]) -> None:
        agent = self._agent
        report_number, report = self._newest or self._read_newest()
        self._newest = None
        if (changed := update(report)) != report:
            report_number += 1
            changed.write(
                agent.repository.store, layout.make_agent_report_key(agent.system, agent.id, report_number)
            )
        self._newest = report_number, changed

    def _read_newest(self) -> tuple[int, AgentReport]:
        """Return the number and content of this agent's newest report. A damaged one counts as empty."""
        agent, store = self._agent, self._agent.repository.store
        report_number, report = 0, AgentReport(agent.id)
        for key in select_newest_keys(store.list(layout.make_agent_report_prefix(agent.system, agent.id))):
            report_number = layout.parse_agent_report_number(key) or 0
            with suppress(DamageError):
                report = read_agent_report(store, key)
        return report_number, report

"""Each agent's report on its backup sets. It is not encrypted, so it contains no path and no output.

An agent's reports are numbered and create-only, and the newest supersedes the others.
"""

from collections.abc import Iterable
from typing import ClassVar

import msgspec

from coldfold_common.errors import DamageError, NotFoundError
from coldfold_storage import layout
from coldfold_storage.envelope import NewerFormatError, StoredStruct, make_corruption_error
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import Label, Seconds
from coldfold_storage.store.base import AccessDeniedError, ObjectInfo, OfflineError, Store


class SetReport(msgspec.Struct, frozen=True, omit_defaults=True):
    """The schedule and the last error of one backup set."""

    period_seconds: Seconds
    since: Seconds
    """When the agent first published it."""
    config_id: Label = ""
    """Distinguishes the configuration files of one agent, each of which replaces only its own sets."""
    error: Label = ""
    """The category of the error of its last run, or "" if that succeeded."""
    error_since: Seconds | None = None


class AgentReport(StoredStruct):
    """The backup sets of one agent, by name, and the result of its last upload."""

    max_bytes: ClassVar[int] = 1 << 20

    agent: Label = ""
    sets: dict[Label, SetReport] = {}
    upload_error: Label = ""
    """The category of the error of the last upload, or ""."""


class AgentReports(msgspec.Struct):
    """The newest report of every agent."""

    by_agent: dict[tuple[str, str], AgentReport] = {}
    """By system and agent id."""
    errors: dict[str, str] = {}
    """By key, why an agent's newest report cannot be read."""


def select_newest_keys(infos: Iterable[ObjectInfo]) -> list[str]:
    """Return the key of each agent's newest report. Objects with other names are ignored."""
    newest: dict[str, str] = {}
    for key in sorted(info.key for info in infos if layout.parse_agent_report_number(info.key) is not None):
        newest.setdefault(key.rpartition("/")[0], key)
    return list(newest.values())


def read_agent_report(store: Store, key: str) -> AgentReport:
    """Read the report at `key`. Raise DamageError if it is corrupt, too large or another agent's."""
    report = AgentReport.read(store, key)
    prefix = layout.make_agent_report_prefix(layout.get_system(key), report.agent)
    if not key.startswith(prefix):
        raise make_corruption_error(
            key, f"it is the report of another agent, {report.agent!r}, expected under {prefix}"
        )
    return report


def read_agent_reports(repository: Repository) -> AgentReports:
    """Read the newest report of each agent. One that cannot be read is an entry of `errors`."""
    store = repository.store

    def read(key: str) -> AgentReport | str:
        try:
            return read_agent_report(store, key)
        except NotFoundError:
            # BatchGC deletes a report that was superseded after the list request.
            newer_keys = select_newest_keys(store.list(key.rpartition("/")[0] + "/"))
            return read(newer_keys[0]) if newer_keys and newer_keys[0] < key else f"{key} was deleted"
        except (DamageError, NewerFormatError, AccessDeniedError, OfflineError) as error:
            return str(error)

    keys, reports = select_newest_keys(store.list(layout.AGENTS)), AgentReports()
    for key, result in zip(keys, repository.runtime.map(read, keys), strict=True):
        if isinstance(result, str):
            reports.errors[key] = result
        else:
            reports.by_agent[layout.get_system(key), result.agent] = result
    return reports

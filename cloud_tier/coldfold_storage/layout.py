"""Builds and parses the key of every object in a repository. docs/format.md describes the layout.

A `run` is the number of the commit with which a job acquired the lease. A parser returns None for a key
of another form.
"""

import re
import zlib

from coldfold_common.errors import UsageError

CONFIG = "config"
CONFIG_COPIES = "configs/"
KEYS = "keys/"
COMMITS = "commits/"
HEARTBEATS = "heartbeats/"
RUNS = "runs/"
TABLES = "tables/"
SLOTS = "slots/"
REPORTS = "reports/"

SUBMITS = "submits/"
RECIPES = "recipes/"
LISTINGS = "listings/"
RECEIPTS = "receipts/"
DATA = "data/"
PROBES = "probes/"
AGENTS = "agents/"
AGENT_PREFIXES = (SUBMITS, RECIPES, LISTINGS, RECEIPTS, DATA, PROBES, AGENTS)
"""An agent creates objects only below `<one of these><its system>/`."""

GC_UPLOADER = "_gc"
"""Replaces the system in the keys of containers that BatchGC wrote. No system can have this name."""

SYSTEM_PATTERN = r"^[a-z0-9][a-z0-9._-]{0,127}\Z"
SNAPSHOT_PATTERN = r"^[0-9a-f]{16}\Z"

_MAX_NUMBER = 10**12 - 1


def normalize_system_name(text: str) -> str:
    """Return `text` in lower case, since host names and some file systems ignore case. Validate it too."""
    name = text.lower()
    if not re.match(SYSTEM_PATTERN, name):
        raise UsageError(
            f"--system {text!r}: use up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit"
        )
    return name


def make_config_copy_key(repository_id: str) -> str:
    """Return the key of the copy from which `repair` restores the config."""
    return CONFIG_COPIES + repository_id


def make_commit_key(number: int) -> str:
    """Return a key that sorts the newest commit first, with at most 1,000 entries in each directory."""
    digits = f"{_MAX_NUMBER - number:012d}"
    return f"{COMMITS}{digits[:6]}/{digits[6:9]}/{digits[9:]}"


def parse_commit_number(key: str) -> int | None:
    """Return the number that `make_commit_key` encoded in `key`."""
    match = re.fullmatch(rf"{COMMITS}([0-9]{{6}})/([0-9]{{3}})/([0-9]{{3}})", key)
    return _MAX_NUMBER - int("".join(match.groups())) if match else None


def make_heartbeat_prefix(run: int) -> str:
    """Return the prefix of the empty objects whose dates keep the lease of `run` alive."""
    return f"{HEARTBEATS}{run:012d}/"


def make_run_object_key(run: int, kind: str, attempt: str) -> str:
    """Return the key of a job's metadata object. `attempt` is random, so a retry never collides."""
    return f"{RUNS}{run:012d}/{kind}-{attempt}"


def make_recipe_copy_key(key: str) -> str:
    """Return the key of a processed recipe's identical copy, which only `check` and `repair` read."""
    return f"{key}-copy"


def parse_run_number(key: str) -> int | None:
    """Return the run that wrote a heartbeat, a run object or a table file."""
    match = re.match(rf"(?:{HEARTBEATS}|{RUNS}|{TABLES}[a-z]+/)([0-9]{{12}})[-/.]", key)
    return int(match[1]) if match else None


def make_report_prefix(job: str) -> str:
    """Return the prefix of the run reports of `job`."""
    return f"{REPORTS}{job}/"


def make_report_key(job: str, run: int, time: float) -> str:
    """Return a key that sorts a job's newest report first."""
    return f"{make_report_prefix(job)}{_MAX_NUMBER - run:012d}-{_MAX_NUMBER - int(time):012d}.json"


def make_table_prefix(name: str) -> str:
    """Return the root of the Delta table `name`."""
    return f"{TABLES}{name}/"


def make_table_file_key(name: str, run: int, attempt: str) -> str:
    """Return the key of a Parquet file of the table `name`. `attempt` is random."""
    return f"{make_table_prefix(name)}{run:012d}-{attempt}.parquet"


def make_manifest_key(system: str, snapshot_id: str) -> str:
    """Return the key of a manifest, which exists until a job has ingested it."""
    return f"{SUBMITS}{system}/{snapshot_id}"


def parse_submit_key(key: str) -> tuple[str, str] | None:
    """Return the system and snapshot id in the key of a manifest, an unprocessed recipe or a listing."""
    _, system, snapshot_id, *_ = *key.split("/"), "", ""
    valid = re.match(SYSTEM_PATTERN, system) and re.match(SNAPSHOT_PATTERN, snapshot_id)
    return (system, snapshot_id) if valid else None


def make_recipe_part_key(system: str, snapshot_id: str, part_index: int) -> str:
    """Return the key of an unprocessed recipe, which exists until its snapshot is finished."""
    return f"{RECIPES}{system}/{snapshot_id}/{part_index:06d}"


def make_listing_prefix(system: str, snapshot_id: str) -> str:
    """Return the prefix of a snapshot's encrypted listing."""
    return f"{LISTINGS}{system}/{snapshot_id}/"


def make_listing_part_key(system: str, snapshot_id: str, part_index: int) -> str:
    """Return the key of one part of a snapshot's encrypted listing."""
    return f"{make_listing_prefix(system, snapshot_id)}{part_index:06d}"


def make_receipt_prefix(system: str) -> str:
    """Return the prefix under which the agents of `system` write receipts."""
    return f"{RECEIPTS}{system}/"


def make_probe_prefix(system: str) -> str:
    """Return the prefix of the temporary objects that test a store's behaviour."""
    return f"{PROBES}{system}/"


def make_agent_report_prefix(system: str, agent: str) -> str:
    """Return the prefix of an agent's reports. An id that is not safe in a key is replaced by its hash."""
    name = agent if re.match(SYSTEM_PATTERN, agent) else f"_{zlib.crc32(agent.encode()):08x}"
    return f"{AGENTS}{system}/{name}/"


def make_agent_report_key(system: str, agent: str, number: int) -> str:
    """Return the key of a report. It counts down, so that an agent's newest sorts first."""
    return f"{make_agent_report_prefix(system, agent)}{_MAX_NUMBER - number:012d}"


def parse_agent_report_number(key: str) -> int | None:
    """Return the number that `make_agent_report_key` encoded in `key`."""
    match = re.fullmatch(rf"{AGENTS}([^/]+)/[^/]+/([0-9]{{12}})", key)
    return _MAX_NUMBER - int(match[2]) if match and re.match(SYSTEM_PATTERN, match[1]) else None


def get_system(key: str) -> str:
    """Return the system in a `key` below one of the `AGENT_PREFIXES`."""
    return key.split("/")[1]


def make_container_key(uploader: str, container_id: int) -> str:
    """Return the key of a container. `uploader` is a system or GC_UPLOADER."""
    return f"{DATA}{uploader}/{_format_container_path(container_id)}"


def make_slot_table_key(container_id: int) -> str:
    """Return the key of the hot copy of a container's slot table."""
    return f"{SLOTS}{_format_container_path(container_id)}"


def _format_container_path(container_id: int) -> str:
    digits = f"{container_id:012x}"
    return f"{digits[:9]}/{digits[9:]}"


_CONTAINER_KEY = re.compile(rf"(?:{SLOTS}|{DATA}[^/]+/)([0-9a-f]{{9}})/([0-9a-f]{{3}})")


def parse_container_id(key: str) -> int | None:
    """Return the id in the key of a container or a slot table."""
    match = _CONTAINER_KEY.fullmatch(key)
    return int(match[1] + match[2], 16) if match else None

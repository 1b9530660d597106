"""Options that several commands share."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from typer import Argument, Option

lazy from coldfold_common.units import parse_duration
lazy from coldfold_jobs.run import record_clock_correction
lazy from coldfold_storage.layout import normalize_system_name
lazy from coldfold_storage.repository import Repository, open_repository

Location = Annotated[
    str,
    Option(
        "-r",
        "--repository",
        envvar="COLDFOLD_REPOSITORY",
        metavar="LOCATION",
        help="A directory, or an s3://, gs:// or az:// URL.",
    ),
]
System = Annotated[
    str | None,
    Option(
        "--system",
        envvar="COLDFOLD_SYSTEM",
        metavar="NAME",
        help="This system's name. Default: the host name.",
    ),
]
OnlySystem = Annotated[
    str | None, Option("--system", metavar="NAME", help="Only this system. COLDFOLD_SYSTEM does not filter.")
]
SnapshotName = Annotated[
    str, Argument(metavar="SNAPSHOT", help="An id, its prefix, or 'latest' (this system's newest complete).")
]
LatestSeries = Annotated[
    str | None, Option("--series", metavar="NAME", help="Take 'latest' from this series. Default: from any.")
]
Patterns = Annotated[
    list[str] | None,
    Argument(metavar="GLOB", help="Only these paths. A leading / anchors a pattern at the root."),
]
_IN_REGION_HELP = "This host is in the bucket's cloud region, so reads cost no egress."
InRegion = Annotated[bool, Option("--in-region", help=_IN_REGION_HELP)]
JobsInRegion = Annotated[bool, Option("--in-region", envvar="COLDFOLD_IN_REGION", help=_IN_REGION_HELP)]
PasswordFile = Annotated[
    Path | None,
    Option(
        "--password-file",
        envvar="COLDFOLD_PASSWORD_FILE",
        metavar="FILE",
        help="Read the passphrase from FILE. Default: COLDFOLD_PASSWORD, or a prompt.",
    ),
]
LimitUpload = Annotated[
    str | None, Option("--limit-upload", metavar="RATE", help="In bytes a second, such as 10MiB.")
]
LimitDownload = Annotated[
    str | None, Option("--limit-download", metavar="RATE", help="In bytes a second, such as 10MiB.")
]
OverdueAfter = Annotated[
    list[str] | None,
    Option(
        "--overdue-after",
        metavar="[SYSTEM[/SERIES]=]TIME",
        help="Maximum age of the newest complete snapshot, or 'never'. Repeat for exceptions. "
        "Default: from the series' period, such as 4h for hourly, 2d for daily and 8d for weekly.",
    ),
]
Prices = Annotated[Path | None, Option("--prices", metavar="FILE", help="A custom price list.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show what would be done, and change nothing.")]
EngineName = Annotated[
    Literal["local", "spark"] | None,
    Option("--engine", help="Run on local threads (the default) or on Spark.", show_default=False),
]
Master = Annotated[
    str | None,
    Option("--master", metavar="URL", help="Spark's master, such as local[*]; k8s in the chart's pods."),
]
WaitBusy = Annotated[
    str,
    Option("--wait-busy", metavar="TIME", help="How long to wait while another job owns the lease."),
]
DEFAULT_WAIT = "1min"
AcceptClock = Annotated[
    bool,
    Option("--accept-clock", help="This host's clock is correct, although a commit is dated later."),
]


class JobOptions(NamedTuple):
    """How a job opens the repository and waits for the lease."""

    location: Location
    wait_busy: WaitBusy = DEFAULT_WAIT
    accept_clock: AcceptClock = False

    def open_repository(self, *, dry_run: bool = False) -> tuple[Repository, float]:
        """Return the repository and the seconds to wait for its lease, after applying --accept-clock."""
        wait_seconds, repository = parse_duration(self.wait_busy), open_repository(self.location)
        if self.accept_clock and not dry_run:
            record_clock_correction(repository, wait_seconds)
        return repository, wait_seconds


def resolve_system_name(system: System) -> str:
    """Return the normalized value of --system, which defaults to the host name."""
    return normalize_system_name(os.uname().nodename if system is None else system)


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Present each NamedTuple parameter of `command` to Typer as one option for each of its fields."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, tuple):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def run_command(**options: Any) -> None:
        for name, group in groups.items():
            options[name] = group._make(map(options.pop, group._fields))
        command(**options)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    vars(run_command)["__signature__"] = inspect.Signature(parameters)
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command

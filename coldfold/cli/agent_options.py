"""Option groups of the commands that unlock the repository; see `expand_option_groups`."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Option

from coldfold.cli.options import LatestSeries, LimitDownload, LimitUpload, Location, PasswordFile, System
from coldfold_common.errors import UsageError
lazy from coldfold.cli.unlock import open_agent
lazy from coldfold_agent.agent import Agent
lazy from coldfold_agent.submit.request import SubmitRequest
lazy from coldfold_agent.submit.streams import COMMAND_TIMEOUT, make_command_source, make_stdin_source


class WriterOptions(NamedTuple):
    """How `backup`, `submit` and `upload` open the repository."""

    location: Location
    system: System = None
    password_file: PasswordFile = None
    limit_upload: LimitUpload = None
    limit_download: LimitDownload = None

    def open_agent(self) -> AbstractContextManager[Agent]:
        """Unlock the repository, importing the backup code meanwhile."""
        preload = ["coldfold.workflows.completion", "coldfold_agent.submit.submit"]
        return open_agent(**self._asdict(), preload=preload)


class ReaderOptions(NamedTuple):
    """How `ls`, `diff`, `cat` and `restore` open the repository and resolve "latest"."""

    location: Location
    series: LatestSeries = None
    system: System = None
    password_file: PasswordFile = None

    def open_agent(self, *preload: str, limit_download: str | None = None) -> AbstractContextManager[Agent]:
        """Unlock the repository, importing the modules `preload` meanwhile."""
        return open_agent(
            self.location, self.system, self.password_file, preload=preload, limit_download=limit_download
        )


class SourceOptions(NamedTuple):
    """What `backup` and `submit` save."""

    paths: Annotated[
        list[str] | None, Argument(metavar="PATH", help="Files, directories, block devices.")
    ] = None
    keep: Annotated[
        str,
        Option(metavar="TERM", help="Retention: 30d, a date, or a calendar such as daily=7,weekly=4."),
    ] = "forever"
    restores_per_year: Annotated[
        float | None, Option(metavar="X", help="Expected restores; they decide the storage class.")
    ] = None
    series: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The series to join; its last complete snapshot never expires. Default: from the paths.",
        ),
    ] = None
    accept_shrink: Annotated[
        bool,
        Option("--accept-shrink", help="Count the snapshot as complete even if the source has shrunk."),
    ] = False
    tag: Annotated[list[str] | None, Option(metavar="TEXT", help="An unencrypted tag. Repeatable.")] = None
    exclude: Annotated[
        list[str] | None, Option("--exclude", "-e", metavar="GLOB", help="As in .gitignore. Repeatable.")
    ] = None
    exclude_file: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Exclude patterns, one a line.")
    ] = None
    one_file_system: Annotated[bool, Option("--one-file-system", "-x", help="Do not cross mounts.")] = False
    stage: Annotated[
        bool | None,
        Option(
            "--stage/--no-stage",
            help="Spool all new blocks in the state directory, or none. "
            "By default `submit` spools recently modified files, in half of the free space.",
        ),
    ] = None
    force: Annotated[bool, Option("--force", help="Read even the files that look unchanged.")] = False
    stdin: Annotated[bool, Option("--stdin", help="Save standard input as one file.")] = False
    stdin_from_command: Annotated[
        bool, Option("--stdin-from-command", help="Save the output of the command after --, if it succeeds.")
    ] = False
    stdin_filename: Annotated[str, Option(metavar="NAME", help="The stream's file name.")] = "stdin"
    command_timeout: Annotated[
        str | None,
        Option(metavar="TIME", help="Terminate the command after TIME without output. Default: 1h."),
    ] = None

    def to_request(self, *, is_upload_deferred: bool = False) -> SubmitRequest:
        """Build the request. `is_upload_deferred` spools recently modified files by default."""
        paths, stream = self.paths or [], None
        if self.stdin and self.stdin_from_command:
            raise UsageError("give --stdin or --stdin-from-command, not both")
        if self.stdin:
            stream = make_stdin_source(self.stdin_filename)
        elif self.stdin_from_command:
            stream = make_command_source(self.stdin_filename, paths, self.command_timeout or COMMAND_TIMEOUT)
            paths = []
        return SubmitRequest(
            paths=paths,
            stream=stream,
            excludes=self.exclude or (),
            exclude_files=self.exclude_file or (),
            one_file_system=self.one_file_system,
            stage=bool(self.stage),
            force=self.force,
            series=self.series,
            tags=self.tag or (),
            keep=self.keep,
            restores_per_year=self.restores_per_year,
            accept_shrink=self.accept_shrink,
            stage_recent=is_upload_deferred and self.stage is None,
        )

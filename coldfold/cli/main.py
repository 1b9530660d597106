"""The entry point: runs the command, and turns an error or a signal into one line and an exit code."""

import importlib
import io
import json
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
lazy from importlib.metadata import version

import typer

from coldfold.cli.logs import start_logging
from coldfold.cli.options import expand_option_groups
from coldfold.cli.output import warn
from coldfold.tuning import tune_process
from coldfold.workflows.exit_codes import (
    EXIT_BUSY,
    EXIT_INTERRUPTED,
    EXIT_OMISSIONS,
    EXIT_TERMINATED,
    get_error_exit_code,
)
from coldfold_agent.environment import remove_passphrase_variables
from coldfold_common.errors import ColdfoldError, DamageError

_MODULES_BY_COMMAND = {
    "init": "init",
    **dict.fromkeys(("backup", "submit", "upload", "tick"), "backup"),
    **dict.fromkeys(("dedup", "finalize", "gc", "costs"), "jobs"),
    **dict.fromkeys(("snapshots", "status", "doctor"), "status"),
    **dict.fromkeys(("ls", "diff"), "browse"),
    **dict.fromkeys(("restore", "cat"), "restore"),
    **dict.fromkeys(("forget", "expire", "hold", "retire"), "retention"),
    **dict.fromkeys(("check", "repair"), "check"),
    **dict.fromkeys(("simulate", "estimate"), "simulate"),
    **{name: name for name in ("key", "cluster", "demo")},
}
"""Each module defines `handle_<command>`, or the Typer group `command`."""
COMMAND_NAMES = tuple(_MODULES_BY_COMMAND)
SHARED_OPTIONS_WITH_VALUE = ("-r", "--repository", "--system", "--password-file")


def _describe_app() -> None:
    """Back up many systems to one bucket. Each block is stored once, in the cheapest storage class.

    Start with `coldfold demo`, or with `coldfold init` and `coldfold backup PATH`.
    """


def build_app(command_names: tuple[str, ...] = COMMAND_NAMES) -> typer.Typer:
    """Build the Typer app, importing only the modules of `command_names`."""
    app = typer.Typer(
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_describe_app)
    for name in command_names:
        module = importlib.import_module(f"coldfold.cli.commands.{_MODULES_BY_COMMAND[name]}")
        command = getattr(module, f"handle_{name}", None) or module.command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(expand_option_groups(command))
    return app


def _move_shared_options(arguments: list[str]) -> list[str]:
    """Move the shared options that precede the command name, as restic allows, behind it."""
    command_index = 0
    while command_index < len(arguments):
        name, equals, _ = arguments[command_index].partition("=")
        if name not in (*SHARED_OPTIONS_WITH_VALUE, "--json"):
            break
        command_index += 1 if equals or name == "--json" else 2
    rest = arguments[command_index:]
    end = rest.index("--") if "--" in rest else len(rest)
    return rest[:end] + arguments[:command_index] + rest[end:]


def _occupy_standard_descriptors() -> None:
    """Open /dev/null on each closed descriptor from 0 to 2, so that no data file or pipe gets it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def main() -> None:
    """Run the command in `sys.argv` and exit with its code."""
    _occupy_standard_descriptors()
    remove_passphrase_variables()
    tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale's encoding.
    arguments = _move_shared_options(sys.argv[1:])
    if arguments == ["--version"]:
        print(f"coldfold {version('coldfold')}")
        return
    app = build_app((arguments[0],) if arguments and arguments[0] in COMMAND_NAMES else COMMAND_NAMES)
    as_json = "--json" in takewhile(lambda argument: argument != "--", arguments)
    with _supervise_process(as_json=as_json):
        try:
            start_logging()
            app(arguments, prog_name="coldfold")
        except (ColdfoldError, OSError) as error:
            exit_code = get_error_exit_code(error)
            needs_hint = isinstance(error, DamageError) and arguments[0] not in ("check", "repair")
            hint = "; run `coldfold check`" if needs_hint and "`coldfold " not in str(error) else ""
            _report_failure(f"{error}{hint}", exit_code, as_json=as_json)
            sys.exit(exit_code)


def _report_failure(message: str, exit_code: int, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"error": message, "exit_code": exit_code}), file=sys.stderr)
    else:
        warn(f"coldfold: {message}", logging.ERROR)


@contextmanager
def _supervise_process(*, as_json: bool) -> Iterator[None]:
    """Run the body and exit. SIGTERM unwinds like Ctrl-C, so that a job releases its lease.

    A Kubernetes Job knows only success and failure. So if COLDFOLD_EXIT_FILE is set, the exit code is written
    to that file, and the process exits with 0 for EXIT_OMISSIONS and EXIT_BUSY.
    """
    terminated = False

    def handle_sigterm(*_: object) -> None:
        nonlocal terminated
        terminated = True
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, handle_sigterm)
    exit_file = os.environ.pop("COLDFOLD_EXIT_FILE", None)
    exit_code: int | str | None = 0
    try:
        yield
    except SystemExit as exit_request:
        exit_code = exit_request.code or 0
    except KeyboardInterrupt:
        exit_code = EXIT_INTERRUPTED
    if terminated and exit_code == EXIT_INTERRUPTED:
        logging.getLogger("coldfold").warning("stopped by SIGTERM")
        exit_code = EXIT_TERMINATED
    if exit_file:
        Path(exit_file).write_text(str(exit_code))
    if exit_code == EXIT_INTERRUPTED:
        _report_failure("interrupted; it is safe to run again", EXIT_INTERRUPTED, as_json=as_json)
    if exit_code in (EXIT_INTERRUPTED, EXIT_TERMINATED):
        # A normal exit would wait for the requests in flight, which are safe to abandon.
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(int(exit_code))
    sys.exit(0 if exit_file and exit_code in (EXIT_OMISSIONS, EXIT_BUSY) else exit_code)

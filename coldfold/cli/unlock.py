"""Reads the passphrase and unlocks the repository for an agent."""

import getpass
import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from coldfold.cli.options import resolve_system_name
from coldfold.cli.progress import show_progress
from coldfold_agent.agent import Agent
from coldfold_agent.environment import get_passphrase_variable
from coldfold_agent.host import HostIdentifiers
from coldfold_agent.identity import identify_agent
from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.state_directory import locate_state_directories
from coldfold_common.errors import UsageError
from coldfold_common.units import parse_bandwidth
from coldfold_storage.repository import open_repository
from coldfold_storage.runtime import Runtime
from coldfold_storage.store.locations import open_backend
from coldfold_storage.store.throttled import ThrottledStore

_MAX_PASSPHRASE_BYTES = 1 << 16


def read_passphrase(file: Path | None, variable: str = "COLDFOLD_PASSWORD", *, new: bool = False) -> str:
    """Read the passphrase from `file`, else `variable`, else a prompt, which asks twice if `new`."""
    if file is not None:
        return _read_passphrase_file(file)
    if (passphrase := get_passphrase_variable(variable)) is not None:
        return passphrase
    if not (os.isatty(0) or os.isatty(2)):
        raise UsageError(f"no passphrase: set {variable}, or name a file that holds it (see --help)")
    try:
        passphrase = getpass.getpass("New passphrase: " if new else "Passphrase: ")
        if new and getpass.getpass("Repeat the passphrase: ") != passphrase:
            raise UsageError("the two passphrases differ")
    except EOFError:
        raise UsageError("no passphrase was typed") from None
    return passphrase


def _read_passphrase_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_PASSPHRASE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the passphrase from {path}: {error.strerror}") from error
    if len(content) > _MAX_PASSPHRASE_BYTES:
        raise UsageError(f"{path} is larger than a passphrase may be (64 KiB)")
    return content.decode("utf-8-sig", "surrogateescape").strip("\r\n")


@contextmanager
def open_agent(
    location: str,
    system: str | None = None,
    password_file: Path | None = None,
    *,
    preload: Sequence[str] = (),
    limit_upload: str | None = None,
    limit_download: str | None = None,
) -> Iterator[Agent]:
    """Yield an unlocked agent, and show its progress until the context exits.

    The modules in `preload` are imported while Argon2id runs on another thread.
    """
    system_name, runtime, backend = resolve_system_name(system), Runtime(), open_backend(location)
    if limit_upload or limit_download:
        backend = ThrottledStore(
            backend, runtime, parse_bandwidth(limit_upload), parse_bandwidth(limit_download)
        )
    repository = open_repository(location, runtime, backend)
    with runtime.create_pool(1) as pool:
        keys_future = pool.submit(UnlockedKeys, repository, read_passphrase(password_file))
        for module in preload:
            importlib.import_module(module)
        keys = keys_future.result()
    with show_progress() as progress:
        for message in keys.problems:
            progress.warn(f"warning: {message}; its copy was used, and `coldfold key rotate` rewrites both")
        state_dir, *fallback_dirs = locate_state_directories()
        agent = Agent(
            repository, keys, system_name, state_dir, progress, fallback_state_dirs=tuple(fallback_dirs)
        )
        with identify_agent(agent, HostIdentifiers.detect()) as identified_agent:
            yield identified_agent

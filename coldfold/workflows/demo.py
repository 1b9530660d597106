"""The demo: two systems back up overlapping files for a few days, and restore every snapshot."""

import os
import shutil
import sysconfig
import tarfile
from collections.abc import Callable
from pathlib import Path

from blake3 import blake3
from msgspec import Struct

from coldfold.workflows.exit_codes import get_restore_exit_code
from coldfold.workflows.init import create_temporary_repository
from coldfold_agent.agent import Agent
from coldfold_agent.restore.request import RestoreReport, RestoreRequest
from coldfold_agent.restore.restore import restore_snapshot
from coldfold_agent.submit.request import SubmitRequest
from coldfold_agent.submit.submit import submit_snapshot
from coldfold_agent.upload.upload import upload_containers
from coldfold_common.errors import ColdfoldError
from coldfold_jobs.dedup.batch import run_batch_dedup
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.finalize import run_finalize
from coldfold_storage.repository import Repository
from coldfold_storage.runtime import Runtime
from coldfold_storage.snapshot_selection import find_snapshot

SYSTEMS = ("web", "mail")
DAYS = 3
_SKIPPED_DIRECTORIES = ("site-packages", "dist-packages", "__pycache__", "test", "tests", "idle_test")


class DemoBackup(Struct):
    """One system's backup on one day."""

    day: int
    system: str
    snapshot: str
    files: int
    size_bytes: int
    uploaded_bytes: int


class DemoReport(Struct):
    """The result of `coldfold demo`."""

    backups: list[DemoBackup]
    size_bytes: int
    stored_bytes: int
    """All that the repository holds, metadata included."""
    compared_files: int
    full_restore_bytes: int
    assisted_restore_bytes: int
    """Bytes downloaded for the same snapshot with --reuse of the files of two days later."""


def run_demo(directory: Path, on_backup: Callable[[DemoBackup], None] = lambda _: None) -> DemoReport:
    """Run the demo in the empty `directory`, calling `on_backup` after each backup."""
    keys = create_temporary_repository(str(directory / "repository"), Runtime())
    repository = keys.repository
    agents = [Agent(repository, keys, system, directory / "state") for system in SYSTEMS]
    backups: list[DemoBackup] = []
    originals: dict[str, dict[Path, bytes]] = {}
    for day in range(1, DAYS + 1):
        for index, system in enumerate(SYSTEMS):
            if day == 1:
                _install_files(Path(sysconfig.get_path("stdlib")), directory / system, index)
            _change_files(directory / system, day, system)
        for backup in _back_up_systems(repository, agents, directory, day):
            originals[backup.snapshot] = _hash_files(directory / backup.system)
            backups.append(backup)
            on_backup(backup)
    first = backups[0]
    restores = [
        _restore_and_compare(agents[0], backup, directory, originals[backup.snapshot]) for backup in backups
    ]
    assisted = _restore_and_compare(
        agents[0], first, directory, originals[first.snapshot], directory / first.system
    )
    return DemoReport(
        backups=backups,
        size_bytes=sum(backup.size_bytes for backup in backups),
        stored_bytes=sum(info.size_bytes for info in repository.store.list("")),
        compared_files=sum(restore.files for restore in restores),
        full_restore_bytes=restores[0].downloaded_bytes,
        assisted_restore_bytes=assisted.downloaded_bytes,
    )


def _back_up_systems(
    repository: Repository, agents: list[Agent], directory: Path, day: int
) -> list[DemoBackup]:
    submits = [submit_snapshot(agent, SubmitRequest([directory / agent.system])) for agent in agents]
    run_batch_dedup(repository, LocalEngine(repository.runtime), preferred_snapshot_id=submits[0].manifest.id)
    uploads = [upload_containers(agent) for agent in agents]
    run_finalize(repository)
    return [
        DemoBackup(
            day,
            submit.manifest.system,
            submit.manifest.id,
            submit.totals.file_count,
            submit.totals.size_bytes,
            upload.stored_bytes,
        )
        for submit, upload in zip(submits, uploads, strict=True)
    ]


def _restore_and_compare(
    agent: Agent, backup: DemoBackup, directory: Path, original: dict[Path, bytes], *reuse: Path
) -> RestoreReport:
    snapshot = find_snapshot(agent.repository, backup.snapshot, backup.system)
    target, source = directory / "restored", directory / backup.system
    report = restore_snapshot(
        agent, snapshot, RestoreRequest(target, [str(source)], reuse=reuse, flush=False)
    )
    if get_restore_exit_code(report) or _hash_files(target / source.relative_to("/")) != original:
        raise ColdfoldError(f"snapshot {snapshot.id} did not restore to the files that were backed up")
    shutil.rmtree(target)
    return report


def _list_files(directory: Path) -> list[Path]:
    files = []
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if name not in _SKIPPED_DIRECTORIES]
        files += [Path(parent, name) for name in names]
    return sorted(files)


def _install_files(library: Path, source: Path, system_index: int) -> None:
    """Copy Python's standard library into `source`. Each system lacks a different tenth of the files."""
    modules = [path for path in _list_files(library) if path.suffix in (".py", ".pyc") and path.is_file()]
    if not modules:
        raise ColdfoldError(f"the demo backs up Python's standard library, but {library} holds none of it")
    for index, module in enumerate(modules):
        if index % 10 != system_index:
            copy = source / "app" / module.relative_to(library)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(module, copy)


def _change_files(source: Path, day: int, system: str) -> None:
    """Append to a few neighbouring files, and rewrite the tar archive of all files."""
    files = _list_files(source / "app")
    for path in files[len(files) * day // 5 :][:5]:
        with path.open("ab") as file:
            file.write(f"# Patched on {system}, day {day}\n".encode())
    with tarfile.open(source / "nightly.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        for path in files:
            member = tarfile.TarInfo(str(path.relative_to(source)))
            member.size = path.stat().st_size
            with path.open("rb") as content:
                archive.addfile(member, content)


def _hash_files(directory: Path) -> dict[Path, bytes]:
    return {
        path.relative_to(directory): blake3(path.read_bytes()).digest() for path in _list_files(directory)
    }

"""A backup skips Coldfold's own files and what a pattern names, and nothing else."""

import pytest

from coldfold_agent.submit.excludes import Excludes
from coldfold_agent.submit.own_files import REPOSITORY_NAMES
from coldfold_storage import layout
from coldfold_storage.runtime import Runtime
from tests.harness import Fleet, read_files, run_coldfold


def back_up_and_restore(system, source, *flags, **options):
    """Return the restored files below `source`, and the standard error of `backup`."""
    options["repository"] = system.fleet.location
    stderr = run_coldfold("backup", source, *flags, **options).stderr
    target = system.fleet.directory / "target"
    run_coldfold("restore", "latest", "--target", target, **options)
    return read_files(target / source.relative_to("/")), stderr


@pytest.mark.parametrize("state_name", [".", "state"])
def test_user_files_in_the_state_directory_are_backed_up(disk_system, tmp_path, state_name):
    names = ("notes", "documents/report", "0" * 32 + "/named/by-a-hash")
    user_files = disk_system.write_files({f"{state_name}/{name}": b"user" for name in names}).read_files()
    variables = {"COLDFOLD_STATE_DIR": disk_system.source / state_name}
    other = Fleet(tmp_path, runtime=Runtime(), location=tmp_path / "other")
    run_coldfold("backup", disk_system.source, repository=other.location, env=variables)
    assert disk_system.read_files().keys() > user_files.keys()
    assert back_up_and_restore(disk_system, disk_system.source, env=variables)[0] == user_files


def test_user_files_in_a_directory_repository_are_backed_up(tmp_path):
    system = Fleet(tmp_path, runtime=Runtime(), location=tmp_path / "test/source/repository").add_system(
        "test"
    )
    user_files = {"data/file": b"1", "repository/README": b"2", "repository/photos/data/file": b"3"}
    restored, stderr = back_up_and_restore(system.write_files(user_files), system.source)
    assert restored == user_files
    assert stderr.count("left out the repository") == 1


def test_every_prefix_of_the_layout_is_a_repository_name():
    prefixes = [value for name, value in vars(layout).items() if name.isupper() and str(value).endswith("/")]
    assert {prefix[:-1].encode() for prefix in prefixes} <= REPOSITORY_NAMES


def test_a_leading_slash_is_absolute_whether_or_not_the_path_exists(disk_system):
    disk_system.write_files(dict.fromkeys(["no-such-scratch/file", "build/file", "src/build/file"], b"1"))
    flags = ("--exclude", "/no-such-scratch", "--exclude", "./build")
    restored, stderr = back_up_and_restore(disk_system, disk_system.source, *flags)
    assert set(restored) == {"no-such-scratch/file", "src/build/file"}
    assert stderr.count("is an absolute path") == 1 and "'/no-such-scratch'" in stderr


def test_only_absolute_patterns_outside_every_source_are_unmatchable():
    matchable = ["/home/ann/x", "/home/*/x", "/**/x", "/home/**", "/srv/x/", "/h[^x]me/ann/x", "./x", "x/y"]
    unmatchable = ["/scratch", "/home", "/home/ann", "/home/bob/x", "!/*.tmp"]
    excludes = Excludes(matchable + unmatchable)
    assert excludes.find_unmatchable([b"/home/ann", b"/srv"]) == unmatchable
    assert excludes.find_unmatchable([b"/"]) == []

import pytest

from coldfold.cli.commands import status
from coldfold.cli.commands.backup import format_snapshot_result
from coldfold.cli.output import format_timestamp
from coldfold.workflows.completion import get_snapshot_result
from coldfold_common.errors import ColdfoldError
from tests.harness import make_random_bytes


def test_the_deadline_text_names_the_stall_timeout_after_which_blocks_are_reassigned(
    fleet, monkeypatch, capsys
):
    files = {"shared": make_random_bytes(5000)}
    owner, waiter = (fleet.add_system(name).write_files(files) for name in ("owner", "waiter"))
    owner.submit()
    fleet.dedup()
    waiter.submit()
    fleet.dedup()
    timeouts = fleet.repository.timeouts
    [snapshot] = [snapshot for snapshot in fleet.list_snapshots() if snapshot.system == "waiter"]
    expected = (
        f"the jobs reassign the blocks at {format_timestamp(snapshot.deadline_start + 86_400)}, "
        "or as early as 30 minutes after their upload stalls"
    )
    assert format_snapshot_result(get_snapshot_result(waiter.agent, snapshot), timeouts).endswith(expected)
    monkeypatch.setattr(status, "open_repository", lambda _: fleet.repository)
    with pytest.raises(ColdfoldError, match="pending"):
        status.handle_status("unused")
    assert expected in capsys.readouterr().out

    fleet.runtime.sleep(31 * 60)
    fleet.dedup()
    assert waiter.upload().blocks > 0


def test_a_partial_snapshot_names_its_cause_and_the_command_that_lists_the_files(fleet):
    system = fleet.add_system("nas").write_files({"file": make_random_bytes(5000)})
    system.submit()
    fleet.dedup()
    system.write_files({"file": b"changed"}).upload()
    fleet.finalize()
    fleet.dedup()
    [snapshot] = fleet.list_snapshots()
    text = format_snapshot_result(get_snapshot_result(system.agent, snapshot), fleet.repository.timeouts)
    assert text.endswith(f"1 file changed before the upload; see `coldfold ls --omitted {snapshot.id}`")

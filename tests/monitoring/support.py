from dataclasses import replace

from coldfold.workflows.backup_sets import BackupSet
from coldfold.workflows.series_status import OverdueRules
from coldfold.workflows.set_reporter import SetReporter
from coldfold.workflows.status import gather_status
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.gc.batch import run_batch_gc
from coldfold_jobs.report import JobReport
from coldfold_jobs.retention import forget_snapshots
from coldfold_jobs.run import run_job


def list_problems(fleet, *rules):
    """Return the kinds of all problems, sorted, and check that `ok` agrees with them."""
    status = gather_status(fleet.repository, OverdueRules.parse(rules))
    owners = [status, *status.systems, *(series for system in status.systems for series in system.series)]
    kinds = sorted(problem.kind for owner in owners for problem in owner.problems)
    assert status.ok == (not kinds)
    return kinds


def make_agent_system(fleet, name, agent_id):
    """Return a system called `name`, with its own source, state directory and agent id."""
    agent_system = fleet.add_system(f"{name}-{agent_id}").write_files({"file": f"{name} {agent_id}".encode()})
    agent_system.agent = replace(agent_system.agent, system=name, id=agent_id)
    return agent_system


def publish_sets(agent_system, config_file="backup.toml", **periods):
    reporter = SetReporter(agent_system.agent, config_file)
    reporter.publish_sets({name: BackupSet(paths="source", every=every) for name, every in periods.items()})
    return reporter


def run_gc(fleet):
    run_batch_gc(fleet.repository, LocalEngine(fleet.runtime), grace_seconds=0)


def drop_all_snapshots(fleet):
    forget_snapshots(fleet.repository, list)
    fleet.runtime.sleep(fleet.repository.timeouts.undo_seconds)
    run_gc(fleet)
    assert not fleet.list_snapshots()


def change_state(fleet, change):
    run_job(fleet.repository, JobReport("test"), lambda run: change(run.state))

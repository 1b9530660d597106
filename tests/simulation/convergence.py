"""Checks convergence: once the faults stop, every snapshot finishes and all garbage is deleted."""

from coldfold_storage import layout
from coldfold_storage.addresses import get_container_id
from coldfold_storage.runtime import DAY, HOUR
from tests.simulation import commands
from tests.simulation.model import require

_MAX_ROUNDS = 30


def list_pending_sources(simulation, offline_sources):
    """Return the names of the sources that have open plans, except `offline_sources`."""
    checker = simulation.checker
    return sorted(
        {checker.expected[plan.snapshot_id].source.name for plan in checker.state.plans}
        - set(offline_sources)
    )


def run_until_converged(simulation, offline_sources=()):
    """Disable the faults and run jobs and uploads until no plan is open. `offline_sources` never upload."""
    simulation.has_faults = False
    while simulation.suspended:
        simulation.resume_process(0, simulation.random.random())
    simulation.scheduler.run_until_idle()
    if simulation.lost_keys:
        simulation.run(commands.repair(HOUR))
    previous_plans = None
    for _ in range(_MAX_ROUNDS):
        simulation.run(commands.dedup(HOUR))
        state = simulation.checker.state
        if not state.plans:
            break
        pending_sources = list_pending_sources(simulation, offline_sources)
        for system in pending_sources:
            simulation.run(commands.upload(system))
        # An agent whose spool is lost leaves its plans open, and only the inactivity timeout closes them.
        if not pending_sources or state.plans == previous_plans:
            simulation.scheduler.run_for(8 * DAY)
        previous_plans = state.plans
    snapshots = simulation.checker.state.snapshots
    for name, expected in simulation.checker.expected.items():
        # Without a grace period, one BatchGC both refuses and drops a submit that had stalled for weeks.
        is_refused = simulation.has_waived_grace and name in simulation.checker.state.abandoned_submits
        require(expected.is_dropped or is_refused or name in snapshots, f"{name} was submitted, and is lost")
        require(name not in snapshots or snapshots[name].is_terminal, f"{name} never finishes")
    require(not simulation.checker.state.plans, "a plan stays open")
    if simulation.corrupt_addresses:
        simulation.run(commands.check("checksums", HOUR))
        for name, contents in simulation.checker.contents.items():
            require(
                not contents.addresses & simulation.corrupt_addresses, f"check overlooks the damage to {name}"
            )


def check_garbage_collection(simulation):
    """Run BatchGC and the deletions after all timeouts, and require that only needed objects remain."""
    timeouts = simulation.config.timeouts
    simulation.scheduler.run_for(timeouts.abandoned_submit_seconds + DAY)
    last_list_keys = {entry.list_key for entry in simulation.checker.state.pending_deletions}
    simulation.run(commands.gc())
    gc_run = simulation.checker.commit.number - 1
    simulation.scheduler.run_for(timeouts.grace_seconds + HOUR)
    simulation.run(commands.finalize())

    checker = simulation.checker
    needed_keys = {key for contents in checker.contents.values() for key in contents.keys}
    needed_keys.update(checker.state.iter_referenced_keys())
    kept_prefixes = (layout.CONFIG, layout.CONFIG_COPIES, layout.KEYS, layout.COMMITS, layout.REPORTS)
    kept_prefixes += tuple(
        layout.make_listing_prefix(snapshot.system, snapshot.id)
        for snapshot in checker.state.snapshots.values()
    )
    if any(snapshot.state == "damaged" for snapshot in checker.state.snapshots.values()):
        # Containers with damaged slots stay, in case the check was wrong.
        kept_prefixes += (layout.DATA, layout.SLOTS)
    for key in sorted(simulation.bucket.objects.keys() - needed_keys):
        is_recent = (layout.parse_run_number(key) or 0) >= gc_run or "/_delta_log/" in key
        # A deletion list remains until the next sweep.
        is_recent |= key in last_list_keys
        require(key.startswith(kept_prefixes) or is_recent, f"{key} is garbage, but is not deleted")
    used_containers = {
        get_container_id(address) for contents in checker.contents.values() for address in contents.addresses
    }
    require(
        used_containers == checker.confirmed or layout.DATA in kept_prefixes,
        "the containers table is not what the snapshots use",
    )
    for snapshot in checker.state.snapshots.values():
        is_droppable = (
            snapshot.forgotten_at is not None and not snapshot.forgotten_by_expiry
        ) or snapshot.state == "failed"
        require(
            snapshot.held or not is_droppable, f"{snapshot.id} is forgotten or failed, but is not dropped"
        )


def restore_sample(simulation, count):
    names = sorted(simulation.checker.contents)
    for name in simulation.random.sample(names, min(count, len(names))):
        simulation.run(commands.restore(simulation.checker.expected[name].source.name, name))

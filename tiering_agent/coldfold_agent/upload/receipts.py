"""Writes the receipts that report uploaded containers to the jobs, and finds an earlier run's uploads."""

from contextlib import suppress

from coldfold_agent.agent import Agent
from coldfold_common.errors import ColdfoldError, DamageError
from coldfold_storage import layout
from coldfold_storage.containers import SlotTable, build_container, read_embedded_slot_table
from coldfold_storage.intervals import Intervals
from coldfold_storage.plans import PlannedContainer, Receipt, UploadedContainer
from coldfold_storage.snapshots import Ranges

_BATCH_SECONDS = 20.0
_BATCH_BYTES = 8 << 20
HEARTBEAT_SECONDS = 15.0
"""With `_BATCH_SECONDS`, this puts a receipt into each minute that another system's `backup` waits."""


class ReceiptWriter:
    """Batches uploaded containers into receipts, by size and by time."""

    def __init__(self, agent: Agent) -> None:
        self._agent, self._now = agent, agent.repository.runtime.now
        self._containers: list[UploadedContainer] = []
        self._table_bytes = 0
        self._written_at = agent.repository.runtime.now()
        self._snapshots_in_transit: dict[int, str] = {}

    def begin_transfer(self, container_id: int, snapshot_id: str) -> None:
        """Include `snapshot_id` in heartbeats until `container_id` is added."""
        self._snapshots_in_transit[container_id] = snapshot_id

    def send_heartbeat(self) -> None:
        """Report the transfers in progress if no receipt was written recently. Any thread may call it."""
        snapshot_ids = sorted(set(self._snapshots_in_transit.copy().values()))
        if snapshot_ids and self._now() - self._written_at >= _BATCH_SECONDS:
            with suppress(ColdfoldError, OSError):
                write_receipt(self._agent, Receipt([], active_snapshots=snapshot_ids))

    def add(self, table: SlotTable) -> None:
        """Queue the container of `table` for the next receipt."""
        self._snapshots_in_transit.pop(table.container_id, None)
        self._containers.append(UploadedContainer(table.container_id, bytes(table.encoded)))
        self._table_bytes += len(table.encoded)
        self.write_if_due()

    def write_if_due(self) -> None:
        """Write a receipt if the batch has reached its size or age limit."""
        if self._table_bytes >= _BATCH_BYTES or self._now() - self._written_at >= _BATCH_SECONDS:
            self.write()

    def write(self) -> None:
        """Write a receipt for the queued containers, if there are any."""
        if self._containers:
            write_receipt(self._agent, Receipt(self._containers))
            self._containers, self._table_bytes, self._written_at = [], 0, self._now()


def write_receipt(agent: Agent, receipt: Receipt) -> None:
    """Store `receipt` under a new key."""
    key = layout.make_receipt_prefix(agent.system) + agent.repository.runtime.generate_name()
    receipt.write(agent.repository.store, key)


def read_receipted_containers(agent: Agent) -> Intervals:
    """Return the containers uploaded or released in receipts that no job has ingested yet."""
    store = agent.repository.store

    def read_ranges(key: str) -> Ranges:
        try:
            receipt = Receipt.read(store, key)
        except DamageError:
            return []
        return [(c.container_id, c.container_id + 1) for c in receipt.containers] + receipt.released

    keys = (info.key for info in store.list(layout.make_receipt_prefix(agent.system)))
    ranges = [pair for pairs in agent.repository.runtime.map(read_ranges, keys, workers=4) for pair in pairs]
    return Intervals.from_ranges(pair for pair in ranges if 0 <= pair[0] < pair[1] < 1 << 63)


class StoredContainers:
    """Tests whether a container is in the store. One listing for each prefix is cheaper than HEADs."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._prefix = ""
        self._keys: set[str] = set()

    def __contains__(self, container_id: int) -> bool:
        key = layout.make_container_key(self._agent.system, container_id)
        if (prefix := key[: key.rindex("/") + 1]) != self._prefix:
            self._keys = {info.key for info in self._agent.repository.store.list(prefix)}
            self._prefix = prefix
        return key in self._keys


def load_stored_slot_table(agent: Agent, planned: PlannedContainer) -> SlotTable:
    """Return the stored container's slot table. If it is damaged, every slot is invalid."""
    store, system, container_id = agent.repository.store, agent.system, planned.container_id
    key = layout.make_container_key(system, container_id)
    with suppress(DamageError):
        table = read_embedded_slot_table(store, system, container_id)
        if not planned.find_mismatch(table, system) and store.head(key).size_bytes == table.container_bytes:
            return table
    agent.progress.warn(f"{key} is damaged and will be replaced")
    empty_blocks = [b""] * len(planned.fingerprints)
    return build_container(container_id, system, planned.tier, planned.fingerprints, empty_blocks)[0]

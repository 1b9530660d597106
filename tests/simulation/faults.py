"""One process's connection to the shared bucket. Every request takes time, and may fail."""

from dataclasses import dataclass, field
from functools import partial

from coldfold_common.errors import AlreadyExistsError, TransientError
from coldfold_storage import layout
from coldfold_storage.runtime import MINUTE
from coldfold_storage.store.retrying import MAX_ATTEMPTS
from tests.simulation.scheduler import ProcessKilled

WRITE_FAULTS = ("crash before", "crash after", "lost response", "late write", "partial delete")
REQUEST_FAULTS = ("stall", "slow", "throttle", "outage")
_MEAN_LATENCY_SECONDS = 0.02


@dataclass
class Faults:
    at_write: dict[int, str] = field(default_factory=dict)
    at_request: dict[int, str] = field(default_factory=dict)
    """Both map the index of a write or request to the name of its fault."""
    page_keys: int = 1000
    receipt_delay_seconds: float = 0.0


class FaultyStore:
    def __init__(self, simulation, process, faults):
        self._simulation, self._process, self._faults = simulation, process, faults
        self._bucket = simulation.bucket
        self._request_count = self._rejection_count = 0
        self.write_count = 0
        self.injected_faults = set()

    def create(self, key, data, storage_class=None):
        if key.startswith(layout.RECEIPTS) and self._faults.receipt_delay_seconds:
            self._process.sleep(self._faults.receipt_delay_seconds)
        self._write("create", key, partial(self._create, key, bytes(data), storage_class))

    def delete(self, keys):
        if keys:
            keys = sorted(keys)
            deleted_subset = [key for key in keys if self._process.random.random() < 0.5]
            self._write("delete", keys[0], partial(self._delete, keys), partial(self._delete, deleted_subset))

    def get(self, key, start=0, end=None):
        self._send_request("get", key)
        self._simulation.checker.before_read(self._process, key)
        return self._bucket.get(key, start, end)

    def head(self, key):
        self._send_request("head", key)
        return self._bucket.head(key)

    def list(self, prefix):
        last_key, page_size = "", self._faults.page_keys
        while True:
            self._send_request("list", prefix)
            self._simulation.checker.before_read(self._process, prefix)
            remaining = [info for info in self._bucket.list(prefix) if info.key > last_key]
            yield from remaining[:page_size]
            if len(remaining) <= page_size:
                return
            last_key = remaining[page_size - 1].key

    def _create(self, key, data, storage_class):
        self._simulation.checker.before_create(self._process, key, data, storage_class)
        self._bucket.create(key, data, storage_class)
        self._simulation.checker.after_create(self._process, key)

    def _delete(self, keys):
        self._simulation.checker.before_delete(self._process, keys)
        self._bucket.delete(keys)
        self._simulation.checker.after_delete(keys)

    def _write(self, operation, key, apply, apply_partially=None):
        self._send_request(operation, key)
        fault = self._record_fault(self._faults.at_write.get(self.write_count))
        self.write_count += 1
        if fault is None:
            return apply()
        if fault == "late write":
            delay_seconds = self._process.random.choice((0.1, 2, 10 * MINUTE))
            self._simulation.scheduler.start(partial(_apply_without_response, apply), delay_seconds)
        elif fault != "crash before":
            _apply_without_response((fault == "partial delete" and apply_partially) or apply)
        if fault.startswith("crash") or self._process.random.random() < 0.2:
            self._process.is_alive = False
            raise ProcessKilled
        raise TransientError(f"no response to {operation} {key}")

    def _send_request(self, operation, key):
        process = self._process
        process.sleep(process.random.expovariate(1 / _MEAN_LATENCY_SECONDS))
        fault = self._record_fault(self._faults.at_request.get(self._request_count))
        self._request_count += 1
        if fault == "stall":
            self._simulation.suspend_process(process)
        elif fault == "slow":
            process.sleep(process.random.choice((1, 7, 25)) * MINUTE)
        elif fault:
            self._rejection_count = MAX_ATTEMPTS + 2 if fault == "outage" else process.random.randint(1, 5)
        self._simulation.log(process.name, operation, key)
        if self._rejection_count:
            self._rejection_count -= 1
            raise TransientError(f"slow down: {operation} {key}")

    def _record_fault(self, fault):
        if fault and self._simulation.has_faults:
            self.injected_faults.add(fault)
            self._simulation.record_event(self._process.name, fault)
            return fault
        return None


def _apply_without_response(apply):
    try:
        apply()
    except AlreadyExistsError:
        return

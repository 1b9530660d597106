"""Pins the encoded field names of stored objects and JSON results.

Decoding ignores unknown keys and fills in defaults, so a renamed field raises no error and loses its value.
To rename an attribute, keep its key with `msgspec.field(name=...)`. To add a field, add its line to
`field_names.txt`; `python -m tests.formats.test_field_names` prints the current lines.
"""

from pathlib import Path

from msgspec import inspect

from coldfold.workflows.backup_sets import BackupSettings
from coldfold.workflows.check import CheckReport
from coldfold.workflows.completion import SnapshotResult
from coldfold.workflows.demo import DemoReport
from coldfold.workflows.doctor import DoctorFinding
from coldfold.workflows.estimate import Estimate
from coldfold.workflows.jobs import RunReport
from coldfold.workflows.retention import ForgetReport
from coldfold.workflows.retire import RetireReport
from coldfold.workflows.snapshots import SnapshotRow
from coldfold.workflows.status import RepositoryStatus
from coldfold.workflows.tick import TickReport
from coldfold_agent.keys.keyring import Keyring
from coldfold_agent.listing.entries import Entry, Omission
from coldfold_agent.listing.pages import ListingIndex
from coldfold_agent.restore.request import RestoreReport
from coldfold_agent.submit.snapshot_writer import SubmitTotals
from coldfold_agent.upload.upload import UploadReport
from coldfold_jobs.costs import CostReport
from coldfold_jobs.gc.plan import GcSummary
from coldfold_jobs.kubernetes.runs import ClusterJobResult as ClusterOutcome
from coldfold_jobs.kubernetes.runs import ClusterOverview
from coldfold_jobs.repair.repair import RepairReport
from coldfold_simulator.comparison import Comparison
from coldfold_simulator.scenario import CostScenario
from coldfold_storage.agent_reports import AgentReport
from coldfold_storage.catalogue import Catalogue, CatalogueRoot
from coldfold_storage.commits import Commit
from coldfold_storage.config import Config, _ConfigFile
from coldfold_storage.containers import _StoredSlotTable
from coldfold_storage.envelope import StoredStruct
from coldfold_storage.plans import Receipt, UploadPlan
from coldfold_storage.policy import Policy
from coldfold_storage.recipes import ProcessedRecipe, UnprocessedRecipe
from coldfold_storage.snapshots import Manifest, Snapshot
from coldfold_storage.state import DeletionList, RepositoryState

PINNED_NAMES = Path(__file__).with_name("field_names.txt")

ROOT_TYPES = {
    "stored:agent-report": AgentReport,
    "stored:catalogue": Catalogue,
    "stored:commit": Commit,
    "stored:config": Config,
    "stored:config-file": _ConfigFile,
    "stored:deletion-list": DeletionList,
    "stored:keyring": Keyring,
    "stored:listing-entry": Entry,
    "stored:listing-index": ListingIndex,
    "stored:listing-omission": Omission,
    "stored:manifest": Manifest,
    "stored:policy": Policy,
    "stored:processed-recipe": ProcessedRecipe,
    "stored:receipt": Receipt,
    "stored:root": CatalogueRoot,
    "stored:slot-table": _StoredSlotTable,
    "stored:snapshot": Snapshot,
    "stored:state": RepositoryState,
    "stored:unprocessed-recipe": UnprocessedRecipe,
    "stored:upload-plan": UploadPlan,
    "toml:backup": BackupSettings,
    "toml:scenario": CostScenario,
    "json:check": CheckReport,
    "json:cluster-run": ClusterOutcome,
    "json:cluster-status": ClusterOverview,
    "json:costs": CostReport,
    "json:demo": DemoReport,
    "json:doctor": DoctorFinding,
    "json:estimate": Estimate,
    "json:forget": ForgetReport,
    "json:gc-plan": GcSummary,
    "json:outcome": SnapshotResult,
    "json:repair": RepairReport,
    "json:restore": RestoreReport,
    "json:retire": RetireReport,
    "json:run": RunReport,
    "json:simulate": Comparison,
    "json:snapshot": SnapshotRow,
    "json:status": RepositoryStatus,
    "json:tick": TickReport,
    "json:totals": SubmitTotals,
    "json:upload": UploadReport,
}


def list_fields(path, info, is_root=False):
    """Yield the path of each field below `info`. An array's field is its index and type."""
    if isinstance(info, inspect.StructType | inspect.NamedTupleType | inspect.DataclassType):
        if not is_root and info.cls in ROOT_TYPES.values():
            return
        is_array = isinstance(info, inspect.NamedTupleType) or getattr(info, "array_like", False)
        for index, field in enumerate(info.fields):
            type_name = type(field.type).__name__.removesuffix("Type").lower()
            field_path = f"{path}[{index}:{type_name}]" if is_array else f"{path}.{field.encode_name}"
            yield field_path
            yield from list_fields(field_path, field.type)
        return
    children = [getattr(info, name) for name in ("type", "item_type", "value_type") if hasattr(info, name)]
    for child in (*children, *getattr(info, "types", ()), *getattr(info, "item_types", ())):
        yield from list_fields(path, child)


def list_field_names():
    return sorted(
        path
        for label, root_type in ROOT_TYPES.items()
        for path in list_fields(label, inspect.type_info(root_type), is_root=True)
    )


def test_no_pinned_field_is_renamed_or_removed():
    assert set(PINNED_NAMES.read_text().split()) - set(list_field_names()) == set()


def test_every_field_is_pinned():
    assert set(list_field_names()) - set(PINNED_NAMES.read_text().split()) == set()


def test_every_stored_object_type_is_listed():
    assert set(StoredStruct.__subclasses__()) <= set(ROOT_TYPES.values())


if __name__ == "__main__":
    print("\n".join(list_field_names()))

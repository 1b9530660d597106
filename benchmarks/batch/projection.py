"""What the paper's largest experiment would cost, scaled from a measured run. It is a projection."""

import msgspec

from benchmarks.batch.timed_job import Timing
from benchmarks.batch.workload import Workload
from benchmarks.figures import Table
from coldfold_placement.charges import estimate_compute_cost, estimate_read_cost, estimate_write_cost
from coldfold_placement.policy import make_policy

PAPER_FILES = 8 * (3072 + 1024)
PAPER_FILE_BLOCKS = 800_000


class Projection(msgspec.Struct):
    core_hours: float
    requests: int
    compute_cost_usd: float = msgspec.field(name="compute_dollars")
    request_cost_usd: float = msgspec.field(name="request_dollars")

    def build_table(self) -> Table:
        row = [
            f"{self.core_hours:.1f}",
            f"${self.compute_cost_usd:.2f}",
            f"{self.requests:,}",
            f"${self.request_cost_usd:.2f}",
        ]
        header = ["Core hours", "At the spot price", "Requests", "At AWS's prices"]
        return Table("Projection: both batches of the paper's 1.66 PB", header, [row])


def project_cost(workload: Workload, runs: list[Timing], cores: int) -> Projection:
    policy, scale = make_policy("aws"), PAPER_FILES * PAPER_FILE_BLOCKS / workload.block_count
    core_seconds = sum(run.seconds for run in runs) * cores * scale
    writes = sum(run.requests.create.requests + run.requests.list.requests for run in runs) * scale
    reads = sum(run.requests.get.requests + run.requests.head.requests for run in runs) * scale
    return Projection(
        core_seconds / 3600,
        round(writes + reads),
        estimate_compute_cost(policy, core_seconds),
        estimate_write_cost(policy, 0, writes) + estimate_read_cost(policy, 0, reads, 0, egress=False),
    )

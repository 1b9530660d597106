"""Costs of single operations in US dollars. Agents import this module, so it must not import NumPy."""

from coldfold_storage.policy import GB, Policy

# With free requests, latency sets the limit: a round trip takes as long as transferring this many bytes.
FREE_REQUEST_GAP_BYTES = 256 * 1024


def compute_max_gap_bytes(policy: Policy, tier: int, egress: bool) -> int:
    """Return the largest gap between two ranges for which one coalesced GET costs less than two GETs."""
    request_cost = estimate_read_cost(policy, tier, 1, 0, egress)
    byte_cost = estimate_read_cost(policy, tier, 0, 1, egress)
    if byte_cost == 0:
        return policy.container_bytes if request_cost else FREE_REQUEST_GAP_BYTES
    return min(int(request_cost / byte_cost), policy.container_bytes)


def estimate_read_cost(policy: Policy, tier: int, requests: float, size_bytes: float, egress: bool) -> float:
    storage_class = policy.classes[tier]
    cost_per_gb = storage_class.retrieval_per_gb + (policy.prices.egress_per_gb if egress else 0.0)
    return requests * storage_class.get_per_1000 / 1000 + size_bytes * cost_per_gb / GB


def estimate_write_cost(policy: Policy, tier: int, requests: float = 1) -> float:
    return requests * policy.classes[tier].put_per_1000 / 1000


def estimate_compute_cost(policy: Policy, core_seconds: float) -> float:
    return core_seconds * policy.prices.core_hour / 3600

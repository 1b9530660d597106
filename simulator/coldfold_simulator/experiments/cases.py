"""Synthetic scenarios for the experiments. The paper gives no change rates, so they are chosen here."""

from collections.abc import Sequence

from coldfold_simulator.scenario import CostScenario, SourceSpec

PAPER_RATES_PER_YEAR = (12.0, 1.0, 0.01, 0.001)
READ_SCALES = (0.001, 0.01, 0.1, 1.0, 10.0)
GC_PERIODS = ("7d", "30d", "90d")
# Daily change and deletion in percent, and whether changes are skewed.
CHANGE_PROFILES = (
    (1.0, 0.0, False),
    (3.0, 0.0, True),
    (0.2, 0.1, False),
    (1.0, 0.2, True),
    (2.5, 0.5, False),
    (0.3, 0.0, True),
    (0.5, 0.5, False),
)


def make_scenario(
    keep: str, gc_period: str, profile_index: int, rates: Sequence[float], seed: int
) -> CostScenario:
    """Build a scenario with a source for each restore rate. At 100 TiB, fixed job costs are negligible."""
    change_percent, delete_percent, skewed = CHANGE_PROFILES[profile_index % len(CHANGE_PROFILES)]
    sources = tuple(
        SourceSpec(
            "100TiB",
            daily_change_percent=change_percent,
            daily_delete_percent=delete_percent,
            skewed=skewed,
            keep=keep,
            restores_per_year=rate,
            same_rate_for_all=True,
        )
        for rate in rates
    )
    return CostScenario(gc_period=gc_period, seed=seed, sources=sources)


def scale_paper_rates(read_scale: float) -> list[float]:
    return [rate * read_scale for rate in PAPER_RATES_PER_YEAR]

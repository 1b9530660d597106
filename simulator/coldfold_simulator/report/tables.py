"""Formats results as summary tables and as CSV."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import astuple

from coldfold_simulator.billing import ITEMS, Bill
from coldfold_simulator.experiments.grid import GridReport
from coldfold_simulator.experiments.paper import PaperReport
from coldfold_simulator.runner import SimulationResult


class SummaryTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def format_cost_usd(amount: float) -> str:
    return f"${amount:,.0f}" if abs(amount) >= 100 or amount == 0 else f"${amount:,.2f}"


def format_item_label(item: str) -> str:
    return item.upper() if item in ("put", "get") else item.replace("_", " ")


def build_summary_tables(result: SimulationResult) -> list[SummaryTable]:
    if isinstance(result, PaperReport):
        rows = [
            [name, *(f"{value:,g}" for value in values)] for name, *values in map(astuple, result.results)
        ]
        return [SummaryTable(["number", "paper", "measured", "without egress"], rows)]
    if isinstance(result, GridReport):
        rows = [
            [measure.name, f"{measure.mean_percent:+.1f}%", f"{measure.worst_percent:+.1f}%"]
            for measure in result.measures
        ]
        return [SummaryTable([f"{len(result.cases)} cases, without egress", "mean", "worst"], rows)]
    policies = _tabulate_bills(result.provider, result.policies.items())
    if bound := result.policies["lower-bound"].cost_without_egress_usd:
        excess = (f"{bill.cost_without_egress_usd / bound - 1:+.1%}" for bill in result.policies.values())
        policies.rows.insert(-2, ["above the bound", *excess])
    clouds = _tabulate_bills("coldfold's policy on", result.clouds.items())
    return [policies, clouds._replace(rows=clouds.rows[-3:])]


def _tabulate_bills(title: str, named_bills: Iterable[tuple[str, Bill]]) -> SummaryTable:
    names, bills = zip(*named_bills, strict=True)
    amounts = {
        format_item_label(item): [bill.items[item] for bill in bills] for item in ITEMS if item != "egress"
    }
    amounts["total without egress"] = [bill.cost_without_egress_usd for bill in bills]
    amounts["egress"] = [bill.items["egress"] for bill in bills]
    amounts["total"] = [bill.cost_usd for bill in bills]
    rows = [[label, *map(format_cost_usd, row)] for label, row in amounts.items()]
    return SummaryTable([title, *names], rows)


def format_csv(result: SimulationResult) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_escape_formula(cell) for cell in row] for row in _generate_csv_rows(result))
    return text.getvalue()


def _escape_formula(cell: object) -> object:
    """Escape a string that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell


def _generate_csv_rows(result: SimulationResult) -> Iterator[Sequence[object]]:
    if isinstance(result, PaperReport):
        yield "name", "paper", "measured", "measured_without_egress"
        yield from map(astuple, result.results)
    elif isinstance(result, GridReport):
        yield *result.cases[0].__struct_encode_fields__[:-1], *result.cases[0].costs_usd
        yield from ((*astuple(case)[:-1], *case.costs_usd.values()) for case in result.cases)
    else:
        yield "provider", "policy", "month", *ITEMS, "total"
        bills = {(result.provider, policy): bill for policy, bill in result.policies.items()}
        bills |= {(provider, "coldfold"): bill for provider, bill in result.clouds.items()}
        for names, bill in bills.items():
            for month_number, month in enumerate(bill.months, 1):
                amounts = (*month.values(), sum(month.values()))
                yield *names, month_number, *(round(amount, 6) for amount in amounts)

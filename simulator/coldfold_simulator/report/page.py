"""Renders the HTML report as one file, without scripts or external resources."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from itertools import accumulate

from coldfold_simulator.billing import ITEMS, Bill
from coldfold_simulator.comparison import Comparison
from coldfold_simulator.experiments.paper import PaperReport
from coldfold_simulator.report.charts import render_bar_chart, render_line_chart
from coldfold_simulator.report.tables import build_summary_tables, format_cost_usd, format_item_label
from coldfold_simulator.runner import SimulationResult
from coldfold_storage.policy import DAYS_PER_YEAR, GB

_STYLE = """
:root { color-scheme: light dark; --muted-color: #8884 }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0; overflow-wrap: anywhere } h2 { margin-top: 2.5rem }
figure { margin: 1.5rem 0 } figcaption { font-weight: 600; margin-bottom: .4rem }
svg text { font-size: 13px; fill: currentColor } svg .grid { stroke: var(--muted-color) }
polyline { fill: none; stroke-width: 2.2; stroke-linejoin: round }
.legend { display: flex; flex-wrap: wrap; gap: .2rem 1.1rem; justify-content: center; font-size: 14px }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .35em }
.table { overflow-x: auto; margin: 1.2rem 0 }
table { border-collapse: collapse; width: 100%; font-size: 14px }
th, td { padding: .25rem .6rem; text-align: right; border-bottom: 1px solid var(--muted-color) }
th:first-child, td:first-child { text-align: left } td { font-variant-numeric: tabular-nums }
pre { background: var(--muted-color); padding: .8rem; overflow-x: auto }
"""


def render_html_report(result: SimulationResult) -> str:
    if isinstance(result, Comparison):
        title, body = result.name, _render_comparison(result)
    elif isinstance(result, PaperReport):
        title, body = "The InftyDedup paper's experiments, run again", _render_paper_report(result)
    else:
        title, body = "The default policy over a grid of workloads", _render_tables(result)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>\n"
        + "\n".join(body)
        + "</html>\n"
    )


def _render_tables(result: SimulationResult) -> Iterator[str]:
    def render_row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    for table in build_summary_tables(result):
        rows = render_row("th", table.header) + "".join(render_row("td", cells) for cells in table.rows)
        yield f'<div class="table"><table>{rows}</table></div>'


def _render_breakdown(title: str, bills: Iterable[tuple[str, Bill]], include_egress: bool) -> str:
    rows = {
        name: {format_item_label(i): bill.items[i] * (include_egress or i != "egress") for i in ITEMS}
        for name, bill in bills
    }
    return render_bar_chart(title, rows, format_cost_usd)


def _render_comparison(result: Comparison) -> Iterator[str]:
    default_bill = result.policies["coldfold"]
    policies_table, clouds_table = _render_tables(result)
    total_text, egress_text = map(format_cost_usd, (default_bill.cost_usd, default_bill.items["egress"]))
    yield (
        f"<p>Over {result.day_count / DAYS_PER_YEAR:.2g} years on {escape(result.provider)}, with "
        f"{escape(', '.join(result.classes))}, these backups cost <b>{total_text}</b>. "
        f"Of that, {egress_text} is egress for restores, the same under every policy.</p>"
    )
    if recommendation := result.recommendation:
        saving = format_cost_usd(recommendation.saving_usd)
        yield f"<h2>Recommended settings</h2><p>They save a further {saving}.</p>"
        yield f"<pre>coldfold init {escape(recommendation.init_flags)}</pre>"
        yield f"<p>Helm values:</p><pre>{escape(recommendation.helm_values)}</pre>"
    yield "<h2>Policies</h2>"
    yield _render_breakdown("Total cost without egress", result.policies.items(), include_egress=False)
    monthly: Mapping[str, list[float]] = {
        name: [sum(month.values()) - month["egress"] for month in bill.months]
        for name, bill in result.policies.items()
    }
    yield render_line_chart("Monthly cost without egress", monthly, format_cost_usd)
    cumulative = {name: list(accumulate(values)) for name, values in monthly.items()}
    yield render_line_chart("Cumulative cost without egress", cumulative, format_cost_usd)
    yield policies_table
    yield "<h2>Clouds</h2>"
    yield _render_breakdown("Coldfold's policy, with egress", result.clouds.items(), include_egress=True)
    yield clouds_table
    yield "<h2>Stored data by class</h2>"
    max_bytes = max(map(max, default_bill.stored_bytes.values()))
    unit, unit_bytes = ("TiB", GB << 10) if max_bytes > GB << 12 else ("GiB", GB)
    stored_bytes = default_bill.stored_bytes
    series = {name: [size / unit_bytes for size in sizes] for name, sizes in stored_bytes.items()}
    title = "Stored bytes under Coldfold's policy, including retained garbage"
    yield render_line_chart(title, series, lambda size: f"{size:,g} {unit}")
    yield (
        f"<p>List prices of {result.prices_dated}, in US dollars. Each simulated block represents "
        f"{result.scale:,.1f} real ones. The lower bound uses perfect foresight and keeps no garbage.</p>"
    )


def _render_paper_report(report: PaperReport) -> Iterator[str]:
    yield from _render_tables(report)
    yield "<p>Each cost is normalized to the lowest for its workload, then averaged over workloads.</p>"
    for figure in report.figures:
        rows = figure.rows
        if not figure.stacked:
            rows = {
                f"{label} ({row['least']:.2f}–{row['greatest']:.2f})": {"mean": row["mean"]}
                for label, row in rows.items()
            }
        yield render_bar_chart(f"Figure {figure.number}: {figure.title}", rows, "{:.2f}".format)

"""Line and bar charts as inline SVG. Every label is escaped."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

# Okabe and Ito's colours, which colour-blind readers can distinguish, and two greys.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#999999", "#555555")
WIDTH, ROW_HEIGHT, LINES_HEIGHT = 860, 26, 300

ValueFormatter = Callable[[float], str]


def _get_colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _choose_ticks(max_value: float) -> list[float]:
    max_value = max_value or 1.0
    power = 10 ** math.floor(math.log10(max_value / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= max_value)
    return [step * index for index in range(math.ceil(max_value / step) + 1)]


def _render_text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _render_figure(title: str, height: int, shapes: Sequence[str], legend: Mapping[str, str]) -> str:
    legend_html = "".join(
        f'<span><i style="background:{colour}"></i>{escape(name)}</span>' for name, colour in legend.items()
    )
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{escape(title)}">{"".join(shapes)}</svg>'
        f'<div class="legend">{legend_html}</div></figure>'
    )


def render_line_chart(title: str, series: Mapping[str, Sequence[float]], format_value: ValueFormatter) -> str:
    left, right, top, bottom = 90, WIDTH - 40, 12, LINES_HEIGHT - 28
    month_count = max(map(len, series.values()))
    ticks = _choose_ticks(max(map(max, series.values())))

    def scale_x(month: int) -> float:
        return left + (right - left) * month / month_count

    def scale_y(value: float) -> float:
        return bottom - (bottom - top) * value / ticks[-1]

    shapes = [
        f'<path class="grid" d="M{left} {scale_y(tick):.1f}H{right}"/>'
        + _render_text(left - 8, scale_y(tick) + 4, format_value(tick), "end")
        for tick in ticks
    ]
    step = 1 if month_count <= 12 else 3 if month_count <= 30 else 12 * math.ceil(month_count / 120)
    shapes += [
        _render_text(scale_x(month), bottom + 20, f"month {month}", "middle")
        for month in range(step, month_count + 1, step)
    ]
    legend = {name: _get_colour(index) for index, name in enumerate(series)}
    for index, (name, values) in enumerate(series.items()):
        points = " ".join(f"{scale_x(x):.1f},{scale_y(y):.1f}" for x, y in enumerate(values, 1))
        # Policies often cost the same, so alternate lines are dashed to keep overlapping ones visible.
        dashes = ' stroke-dasharray="7 5"' * (index % 2)
        tooltip = f"<title>{escape(name)}</title>"
        shapes.append(f'<polyline points="{points}" stroke="{legend[name]}"{dashes}>{tooltip}</polyline>')
    return _render_figure(title, LINES_HEIGHT, shapes, legend)


def render_bar_chart(
    title: str, rows: Mapping[str, Mapping[str, float]], format_value: ValueFormatter
) -> str:
    names = list(dict.fromkeys(name for parts in rows.values() for name in parts))
    left, right = 24 + 7 * min(max(map(len, rows)), 50), WIDTH - 100
    per_unit = (right - left) / (max(sum(parts.values()) for parts in rows.values()) or 1)
    shapes = []
    for index, (label, parts) in enumerate(rows.items()):
        top, start = index * ROW_HEIGHT + 4, float(left)
        shapes.append(_render_text(left - 8, top + 14, label, "end"))
        for name, value in parts.items():
            tooltip = f"<title>{escape(name)}: {format_value(value)}</title>"
            geometry = f'x="{start:.1f}" y="{top}" width="{value * per_unit:.1f}" height="19"'
            shapes.append(f'<rect {geometry} fill="{_get_colour(names.index(name))}">{tooltip}</rect>')
            start += value * per_unit
        shapes.append(_render_text(start + 6, top + 14, format_value(sum(parts.values())), "start"))
    nonzero_names = {name for parts in rows.values() for name, value in parts.items() if value}
    legend = {name: _get_colour(index) for index, name in enumerate(names) if name in nonzero_names}
    return _render_figure(title, len(rows) * ROW_HEIGHT + 6, shapes, legend if len(names) > 1 else {})

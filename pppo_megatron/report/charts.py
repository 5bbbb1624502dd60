"""Line and bar charts as SVG, which stands alone or inside a page."""

import math
from dataclasses import dataclass
from html import escape

Points = list[tuple[float, float]]

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#555555")  # Okabe and Ito's
WIDTH, LEFT, RIGHT, TOP, BOTTOM, LINE = 520, 50, 496, 40, 250, 18


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    body: str
    height: int

    def svg(self) -> str:
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {self.height}" width="{WIDTH}" role="img" '
            f'font-family="sans-serif" font-size="12"><title>{escape(self.title)}</title>'
            f'<rect width="100%" height="100%" fill="white"/>'
            f'<g font-size="14" font-weight="bold">{_text(10, 20, self.title, "start")}</g>{self.body}</svg>\n'
        )


def line_chart(name: str, title: str, x_label: str, series: dict[str, Points]) -> Chart:
    """A series keeps its colour from chart to chart, if those without points are passed too."""
    xs, ys = (_ticks([point[axis] for points in series.values() for point in points]) for axis in (0, 1))

    def place(x: float, y: float) -> tuple[float, float]:
        across, up = (x - xs[0]) / (xs[-1] - xs[0]), (y - ys[0]) / (ys[-1] - ys[0])
        return round(LEFT + across * (RIGHT - LEFT), 1), round(BOTTOM - up * (BOTTOM - TOP), 1)

    parts = [_text(place(x, 0)[0], BOTTOM + 16, f"{x:g}") for x in xs]
    parts.append(_text((LEFT + RIGHT) / 2, BOTTOM + 34, x_label))
    for y in ys:
        level = place(0, y)[1]
        parts += [
            f'<path d="M{LEFT} {level}H{RIGHT}" stroke="#ddd"/>',
            _text(LEFT - 6, level + 4, f"{y:g}", "end"),
        ]
    legend = BOTTOM + 52
    for number, (label, points) in enumerate(series.items()):
        if points:
            dashes = 4 * (number // len(COLOURS))
            path = " ".join("{},{}".format(*place(*point)) for point in [points[0], *points])
            parts.append(
                f'<path d="M{path}M{LEFT} {legend - 4}h24" fill="none" stroke="{COLOURS[number % len(COLOURS)]}" '
                f'stroke-width="2" stroke-linecap="round" stroke-dasharray="{dashes}"/>'
            )
            parts.append(_text(LEFT + 30, legend, label, "start"))
            legend += LINE
    return Chart(name, title, "".join(parts), legend)


def bar_chart(name: str, title: str, values: dict[str, float]) -> Chart:
    parts, top = [], TOP
    for number, (label, value) in enumerate(values.items()):
        length, colour = (RIGHT - LEFT) * value / max(values.values()), COLOURS[number % len(COLOURS)]
        parts.append(f'<rect x="10" y="{top + 14}" width="{length:.1f}" height="14" fill="{colour}"/>')
        parts += [_text(10, top + 10, label, "start"), _text(16 + length, top + 25, f"{value:,.1f}", "start")]
        top += 2 * LINE
    return Chart(name, title, "".join(parts), top + 4)


def _ticks(values: list[float]) -> list[float]:
    """Round numbers that span the values."""
    low, high = min(values, default=0), max(values, default=0)
    span = high - low if high - low > 1e-9 else 1
    unit = 10 ** math.floor(math.log10(span / 6))
    step = next(unit * size for size in (1, 2, 5, 10) if span / (unit * size) <= 6)
    first = math.floor(low / step + 1e-9)
    return [step * i for i in range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)]


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'

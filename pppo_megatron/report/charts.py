"""Line and bar charts, drawn by matplotlib as SVG that stands alone or inside a page."""

import io
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pppo_megatron.data.cells import printable

Points = list[tuple[float, float]]

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#555555")  # Okabe and Ito's
DASHES = ("-", "--", ":", "-.")
WIDTH, HEIGHT = 5.2, 2.7
"""In inches. A legend adds to the height."""
LABEL_CHARACTERS = 64
STYLE = {
    "svg.fonttype": "none",  # text stays text
    "text.parse_math": False,  # and a folder's name is no formula
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 10,
    "grid.color": "#e4e4e4",
}


@dataclass(frozen=True)
class Chart:
    name: str
    """Its file's, less `.svg`."""
    svg: str


def line_chart(name: str, title: str, x_label: str, series: dict[str, list[Points]]) -> Chart:
    """For each label, the mean of its curves, in a band from their lowest value to their highest.

    A series keeps its colour from chart to chart, if those without points are passed too.
    """
    with _figure(name, HEIGHT) as axes:
        lines, labels = [], []
        for number, (label, curves) in enumerate(series.items()):
            if not (curves := [curve for curve in curves if curve]):
                continue
            x, values = _on_common_points(curves)
            colour = COLOURS[number % len(COLOURS)]
            dashes = DASHES[number // len(COLOURS) % len(DASHES)]
            marker = "o" if len(x) == 1 else None
            lines += axes.plot(x, values.mean(axis=0), color=colour, linestyle=dashes, marker=marker)
            labels.append(_wrapped(label))
            if len(curves) > 1:
                axes.fill_between(x, values.min(axis=0), values.max(axis=0), color=colour, alpha=0.18, lw=0)
        if axes.dataLim.ymin >= 0 > axes.get_ylim()[0]:
            axes.set_ylim(bottom=0)
        if x_label == "step":
            axes.locator_params(axis="x", integer=True)
        axes.set(title=_wrapped(title), xlabel=x_label)
        axes.grid(axis="y")
        axes.legend(
            lines, labels, loc="upper left", bbox_to_anchor=(0, -0.24), frameon=False, borderaxespad=0
        )
        return _finished(name, axes)


def bar_chart(name: str, title: str, labels: Sequence[str], parts: dict[str, list[float]]) -> Chart:
    """One bar for each label, made of `parts` laid end to end. Each label stands above its bar."""
    with _figure(name, 0.4 + 0.48 * len(labels)) as axes:
        places, ends = np.arange(len(labels)), np.zeros(len(labels))
        for colour, (part, values) in zip(COLOURS, parts.items(), strict=False):
            bars = axes.barh(places, values, height=0.35, left=ends, color=colour, label=part)
            ends += values
        axes.bar_label(bars, [f"{end:,.1f}" for end in ends], padding=3)
        for place, label in zip(places, labels, strict=True):
            axes.text(0, place - 0.25, textwrap.shorten(printable(label), LABEL_CHARACTERS + 16))
        axes.set(title=title, ylim=(len(labels) - 0.5, -0.7))
        axes.margins(x=0.12)
        axes.set_axis_off()
        if len(parts) > 1:
            axes.legend(loc="upper left", bbox_to_anchor=(0, 0), ncols=3, frameon=False, borderaxespad=0)
        return _finished(name, axes)


def _on_common_points(curves: list[Points]) -> tuple[np.ndarray, np.ndarray]:
    """The first curve's x as far as all reach, and each curve's y there."""
    end = min(curve[-1][0] for curve in curves)
    x = np.unique([min(x, end) for x, _ in curves[0]])
    return x, np.array([np.interp(x, *np.array(curve).T) for curve in curves])


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), LABEL_CHARACTERS)


@contextmanager
def _figure(name: str, height: float) -> Iterator[Axes]:
    # The salt keeps the ids of one page's charts apart, and the same from one report to the next.
    with matplotlib.rc_context(STYLE | {"svg.hashsalt": name}):  # type: ignore[arg-type]
        yield Figure(figsize=(WIDTH, height)).add_subplot()


def _finished(name: str, axes: Axes) -> Chart:
    """The picture grows to hold its legend and labels, so that none is clipped."""
    file, figure = io.StringIO(), axes.get_figure(root=True)
    assert figure
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(file, format="svg", bbox_inches="tight", pad_inches=0.15, metadata=no_metadata)
    document = file.getvalue()
    return Chart(name, document[document.index("<svg") :])

"""Draws a chart as PDF, at the size of a paper's column. This needs the extra `figures`."""

import io
import warnings
from importlib.util import find_spec
from typing import Any

from fedmeadow.analysis.charts import HEIGHT, WIDTH, LineChart
from fedmeadow.common.text import escape_controls

_INCHES = (3.4, 2.1)
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "text.parse_math": False,  # names stay text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def can_draw_pdf() -> bool:
    """Say whether matplotlib is installed."""
    return find_spec("matplotlib") is not None


def render_pdf(chart: LineChart) -> bytes:
    """Return a chart of joined lines as a PDF file. Equal charts give equal bytes."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a letter that the font lacks shows as a box
        figure = Figure(figsize=_INCHES)
        axes = figure.add_subplot(xlim=(0, WIDTH), ylim=(HEIGHT, 0), xlabel=chart.x_label)
        axes.set_title(escape_controls(chart.title), size="medium")
        axes.set_xticks(*zip(*chart.x_ticks, strict=True))
        axes.set_yticks(*zip(*chart.y_ticks, strict=True))
        axes.grid(axis="y", color="0.9", linewidth=0.6)
        for line in chart.lines:
            if line.band:
                axes.fill(*zip(*line.band, strict=True), color=line.colour, alpha=0.15, lw=0)
            axes.plot(
                *zip(*line.points, strict=True),
                "--o" if line.dashed else "-o",
                color=line.colour,
                linewidth=1.2,
                markersize=3,
                markevery=[0],  # a line is listed from its end
                clip_on=False,
                label=escape_controls(line.label),
            )
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.24), ncols=2, frameon=False)
        file = io.BytesIO()
        figure.savefig(file, format="pdf", bbox_inches="tight", metadata={"CreationDate": None})
    return file.getvalue()

"""A chart as an SVG file, with its title and its legend inside."""

from functools import cache

from jinja2 import Template

from fedmeadow.analysis.charts import LineChart
from fedmeadow.analysis.page import environment
from fedmeadow.common.text import escape_controls

_FILE = """{% import "parts" as parts %}
{% set tall = HEIGHT + 78 + 16 * chart.lines|length %}
<svg xmlns="http://www.w3.org/2000/svg" width="{{ WIDTH + 70 }}" height="{{ tall }}"
  viewBox="-50 -34 {{ WIDTH + 70 }} {{ tall }}" font-family="sans-serif" font-size="11">
<rect x="-50" y="-34" width="{{ WIDTH + 70 }}" height="{{ tall }}" fill="#fff"/>
<text y="-16" font-size="13" font-weight="bold">{{ chart.title }}</text>
{{ parts.plot(chart) }}
{% for line in chart.lines %}
{% set y = HEIGHT + 30 + 16 * loop.index %}
<path d="M0 {{ y - 4 }}h20" stroke="{{ line.colour }}" stroke-width="2"
  stroke-dasharray="{{ '5 3' if line.dashed else 'none' }}"/>
<text x="26" y="{{ y }}">{{ plain(line.label) }}</text>
{% endfor %}
</svg>
"""


def figure_file(chart: LineChart) -> str:
    return _template().render(chart=chart, plain=escape_controls)  # XML has no control characters


@cache
def _template() -> Template:
    return environment().from_string(_FILE)

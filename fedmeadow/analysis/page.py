"""Draws a report as one HTML page, and a chart as an SVG file.

The templates stand in Python, since a Flower bundle drops HTML files.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from jinja2 import DictLoader, Environment, StrictUndefined

from fedmeadow.analysis.charts import HEIGHT, MOST_CELLS, WIDTH, LineChart, shaded_cells
from fedmeadow.common.tasks.figures import Counts, Table
from fedmeadow.common.text import escape_controls

REPORT_FILE = "report.html"

_PAGE = """<!doctype html>
{% import "parts" as parts %}
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{{ title }} · FedMeadow</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2429; background: #fff;
  max-width: 1040px; margin: 2em auto; padding: 0 1.5em; overflow-wrap: anywhere }
h1 { margin: 0 } h2 { margin: 1.6em 0 .3em; font-size: 1.2em }
.aside, figcaption { color: #56626a; font-size: .9em; margin: .2em 0 .6em }
.conclusion { background: #eef6f1; border-left: 4px solid #009e73; padding: .4em 1.1em }
.conclusion p { margin: .4em 0 } .conclusion p:first-child { font-size: 1.2em; font-weight: 600 }
.stopped { background: #fdf0e8; border-color: #d55e00 }
.charts { display: flex; flex-wrap: wrap; gap: 1em 2em } figure { margin: 0; width: 490px }
svg { overflow: visible; max-width: 100% } svg text { font-size: 11px; fill: #56626a }
.key { margin-right: 1em; display: inline-block }
.scroll { overflow: auto } .long { max-height: 32em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
.scores th, .scores td { padding: .2em .7em; text-align: right; border-bottom: 1px solid #e3e8eb }
.scores thead th { position: sticky; top: 0; background: #fff; vertical-align: bottom }
.scores .name { text-align: left; overflow-wrap: anywhere; min-width: 11em }
.wide { font-size: 14px } .wide th, .wide td { padding: .2em .45em } .wide .name { min-width: 8em }
td small { color: #56626a; white-space: nowrap; display: block; line-height: 1.1 }
.bar { min-width: 5em; white-space: nowrap; background: linear-gradient(#cfe6f3, #cfe6f3)
  left center / calc(var(--v) * 100%) 70% no-repeat }
.heat th { font-weight: 400; font-size: 12px; text-align: right; padding: 0 .5em 0 0 }
.heat th div { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; max-width: 12em }
.heat thead th { vertical-align: bottom; padding: 0 0 .3em }
.heat thead div { writing-mode: vertical-rl; rotate: 180deg; max-height: 9em; margin: auto;
  text-align: left }
.heat td { min-width: 3.2em; text-align: center; font-size: 12px; padding: .25em 0;
  background: rgb(0 114 178 / var(--v, 0)); border: 1px solid #f0f3f5 }
.heat .dark { color: #fff }
.dense td { min-width: 8px; height: 8px; padding: 0 } .dense th { font-size: 8px; line-height: 8px }
pre { background: #f5f7f8; padding: 1em; overflow: auto; max-height: 30em }
</style>
<h1>{{ title }}</h1>
<p class="aside">{{ subtitle }}</p>
<div class="conclusion{{ ' stopped' if stopped }}">
{% for sentence in conclusion %}<p>{{ sentence }}</p>{% endfor %}
</div>
{% for section in sections %}
{% if section.title %}<h2>{{ section.title }}</h2>{% endif %}
{% if section.aside %}<p class="aside">{{ section.aside }}</p>{% endif %}
{{ parts[section.__class__.__name__|lower](section) }}
{% endfor %}
</html>
"""

_PARTS = """
{% macro table(table) %}
<div class="scroll long"><table class="scores{{ ' wide' if table.columns|length > 7 }}">
<thead><tr><th class="name">{{ table.columns[0] }}
{% for name in table.columns[1:] %}<th>{{ name }}{% endfor %}</thead>
{% for row in table.rows %}
<tr><td class="name">{{ row[0] }}
{% for cell in row[1:] %}
{% if cell.number is not defined %}<td>{{ cell }}
{% elif table.has_bars %}<td class="bar" style="--v:{{ cell.bar }}">{{ cell }}
{% else %}<td>{{ cell.number }} <small>{{ cell.range }}</small>{% endif %}
{% endfor %}
{% endfor %}
</table></div>
{% if table.reasons %}<p class="aside">Undefined. {{ table.reasons|join(" ") }}</p>{% endif %}
{% endmacro %}

{% macro plot(chart) %}
{% if chart.bands %}<path fill="#e9edef"
  d="{% for x, width in chart.bands %}M{{ x }} 0h{{ width }}V{{ HEIGHT }}H{{ x }}z{% endfor %}"/>
{% endif %}
{% for y, label in chart.y_ticks %}
<path d="M0 {{ y }}H{{ WIDTH }}" stroke="#e3e8eb"/>
<text x="-6" y="{{ y + 4 }}" text-anchor="end">{{ label }}</text>
{% endfor %}
{% for x, label in chart.x_ticks %}
<text x="{{ x }}" y="{{ HEIGHT + 16 }}" text-anchor="middle">{{ label }}</text>
{% endfor %}
<text x="{{ WIDTH / 2 }}" y="{{ HEIGHT + 30 }}" text-anchor="middle">{{ chart.x_label }}</text>
{% for line in chart.lines %}
{% if line.band %}<polygon fill="{{ line.colour }}" fill-opacity=".15"
  points="{% for x, y in line.band %}{{ x }},{{ y }} {% endfor %}"/>
{% endif %}
{% if chart.joined %}
<polyline fill="none" stroke="{{ line.colour }}" stroke-width="2"
  stroke-dasharray="{{ '5 3' if line.dashed else 'none' }}"
  points="{% for x, y in line.points %}{{ x }},{{ y }} {% endfor %}"/>
{% endif %}
{% for x, y in (line.points[:1] if chart.joined else line.points) %}
<circle cx="{{ x }}" cy="{{ y }}" r="3" fill="{{ line.colour }}"/>
{% endfor %}
{% endfor %}
{% endmacro %}

{% macro gallery(gallery) %}
<div class="charts">
{% for chart in gallery.charts if chart %}
<figure><b>{{ chart.title }}</b><br>
<svg role="img" aria-label="{{ chart.title }}" width="470"
  viewBox="-50 -12 {{ WIDTH + 70 }} {{ HEIGHT + 44 }}">
{{ plot(chart) }}
</svg>
<figcaption>{% for line in chart.lines %}<span class="key"><b style="color:{{ line.colour }}">
{{- '┅' if line.dashed else '━' }}</b> {{ line.label }}</span>{% endfor %}</figcaption>
</figure>
{% endfor %}
</div>
{% endmacro %}

{% macro counts(map) %}
{% set dense = map.columns|length > 20 or map.rows|length > 40 %}
{% if map.columns|length > MOST_CELLS or map.rows|length > MOST_CELLS %}
<p class="aside">Only the first {{ MOST_CELLS }} of a side are shown.</p>
{% endif %}
<div class="scroll"><table class="heat{{ ' dense' if dense }}">
<thead><tr><th></th>
{% for name in map.columns[:MOST_CELLS] %}<th><div>{{ name }}</div></th>{% endfor %}</thead>
{% for cells in shaded_cells(map) %}
{% set row = map.rows[loop.index0] %}
<tr><th><div>{{ row }}</div></th>
{%- for count, shade in cells %}
{% if count %}<td style="--v:{{ shade }}"{% if shade > 0.65 %} class="dark"{% endif %}
 title="{{ row }}, {{ map.columns[loop.index0] }}: {{ count }}">{{ count if not dense }}
{%- else %}<td>{% endif %}
{% endfor %}
{% endfor %}
</table></div>
{% endmacro %}

{% macro prose(prose) %}
{% for text in prose.paragraphs %}<p>{{ text }}</p>{% endfor %}
{% if prose.bullets %}
<ul class="scroll long">{% for text in prose.bullets %}<li>{{ text }}</li>{% endfor %}</ul>
{% endif %}
{% endmacro %}

{% macro sources(sources) %}
{% for label, text in sources.texts.items() %}
<details{{ ' open' if sources.texts|length == 1 }}><summary>{{ label }}</summary>
<pre>{{ text }}</pre></details>
{% endfor %}
{% endmacro %}
"""

_FIGURE = """{% import "parts" as parts %}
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


@dataclass(frozen=True)
class Gallery:
    """A section of charts side by side. Those that are None are left out."""

    title: str
    charts: Sequence[LineChart | None]
    aside: str = ""


@dataclass(frozen=True)
class Prose:
    """A section of paragraphs, and then of points in a list."""

    title: str
    paragraphs: Sequence[str] = ()
    bullets: Sequence[str] = ()
    aside: str = ""


@dataclass(frozen=True)
class Sources:
    """A section of files that are shown as they are, by a label for each."""

    title: str
    texts: Mapping[str, str]
    aside: str = ""


Section = Table | Counts | Gallery | Prose | Sources  # each is drawn by the macro of its name


def listing(title: str, lines: Sequence[str], otherwise: str = "None.") -> Prose:
    """Return a section that lists these lines, or says `otherwise` if there are none."""
    return Prose(title, bullets=lines) if lines else Prose(title, [otherwise])


def render_page(
    title: str, subtitle: str, conclusion: Sequence[str], sections: Iterable[Section], alarm: bool
) -> str:
    """Return a report that opens with its `conclusion`, in red if there is cause for `alarm`."""
    shown = [
        section for section in sections if not isinstance(section, Gallery) or any(section.charts)
    ]
    page = _templates().get_template("page")
    return page.render(
        title=title, subtitle=subtitle, conclusion=conclusion, sections=shown, stopped=alarm
    )


def render_figure(chart: LineChart) -> str:
    """Return a chart as an SVG file, with its title and its legend inside."""
    figure = _templates().get_template("figure")
    return figure.render(chart=chart, plain=escape_controls)  # XML has no control characters


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=DictLoader({"page": _PAGE, "parts": _PARTS, "figure": _FIGURE}),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        # A file name that is not valid Unicode must not stop the page from being written.
        finalize=lambda v: v.encode(errors="replace").decode() if type(v) is str else v,
    )
    templates.globals.update(
        WIDTH=WIDTH, HEIGHT=HEIGHT, MOST_CELLS=MOST_CELLS, shaded_cells=shaded_cells
    )
    return templates

"""The report as one offline page, with no scripts."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from llmconv.release import charts, wording
from llmconv.report import Report

_TEMPLATES = Environment(
    loader=PackageLoader("llmconv.release", ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["figure"] = wording.figure


def render(report: Report) -> str:
    page = _TEMPLATES.get_template("report.html.jinja").render(report=report, wording=wording, charts=charts)
    return wording.printable(page)

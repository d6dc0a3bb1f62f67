"""The report as one offline page."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from llmconv.release import wording
from llmconv.report import Report


def render(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("llmconv.release", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return wording.printable(environment.get_template("report.html.jinja").render(report=report, wording=wording))

"""Pages of charts, each one file that needs neither a network nor scripts."""

from collections.abc import Mapping, Sequence

from imatrix.report.tables import Table
from imatrix.report.text import printable


def page(
    title: str, facts: Mapping[str, str], charts: Sequence[object], table: Table, heading: str
) -> str:
    """A chart is a `HeatMap`, `Bars` or a `Scatter`. `heading` is the table's.

    Whatever is empty is left out.
    """
    return render(
        "page.html", title=title, facts=facts, charts=charts, table=table, heading=heading
    )


def render(template: str, **values: object) -> str:
    import jinja2  # It is slow to import, and most runs draw nothing.

    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_shown
    )
    return environment.get_template(template).render(values) + "\n"


def _shown(value: object) -> object:
    """Every value passes here on its way into a template. Markup, a kind of str, is ours."""
    if isinstance(value, float):
        return f"{value:.1f}"
    return printable(value) if type(value) is str else value

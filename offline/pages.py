"""The templates of the reports, each of which is one HTML file that needs nothing else."""

from datetime import UTC, datetime
from typing import Any

import jinja2

_pages = jinja2.Environment(
    loader=jinja2.PackageLoader("rankstream.offline", ""), autoescape=True, undefined=jinja2.StrictUndefined
)
_pages.filters["count"] = "{:,}".format
_pages.filters["percent"] = lambda share: "n/a" if share is None else f"{share:.1%}"
_pages.filters["moment"] = lambda time_ms: datetime.fromtimestamp(time_ms / 1000, UTC).strftime("%Y-%m-%d %H:%M UTC")


def render_page(template: str, is_fragment: bool = False, **values: Any) -> str:
    """The HTML of a template, whose path starts in this package. A fragment is for a notebook's page."""
    return _pages.get_template(template).render(values, is_fragment=is_fragment)

"""The `counter` commands."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from rankstream.cli.options import with_settings

if TYPE_CHECKING:
    from rankstream.stream.settings import Settings

app = typer.Typer(help="Deal with a counter that lacks events.", no_args_is_help=True, rich_markup_mode=None)


@app.command(short_help="Take a counter that lacks events as it is.")
@with_settings("redis", "prefix")
def accept(settings: "Settings", name: Annotated[str, Argument(metavar="NAME", help="The counter.")]) -> None:
    """Take a counter that lacks events as it is, so that its readers no longer get stale_data for that.

    Example: rankstream counter accept clicks
    """
    from rankstream.features.errors import RankstreamError, suggest
    from rankstream.stream.live.counter_upkeep import accept_gaps
    from rankstream.stream.live.views import declared_views
    from rankstream.stream.stores.stores import Stores

    redis = Stores(settings).cache
    counters = [view for view in declared_views(redis) if view.declaration.kind == "counter"] if redis else []
    named = [view for view in counters if view.declaration.name == name]
    if not named:
        known = [view.declaration.name for view in counters]
        raise RankstreamError(f"no worker has a counter {name!r}; {suggest(name, known)}")
    for view in named:
        accept_gaps(view)
    print(f"Workers now take {name} as it is. The events that it lacks stay uncounted.")

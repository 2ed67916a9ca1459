"""The `ui` command."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from rankstream.cli.options import with_settings

if TYPE_CHECKING:
    from rankstream.stream.settings import Settings


@with_settings()
def ui(
    settings: "Settings",
    context: Context,
    algos: Annotated[
        list[str] | None, Argument(metavar="[ALGO]...", help="The code that requests are explained with.")
    ] = None,
    parameters: Annotated[
        list[Path] | None, Option(metavar="PKG", help="A package to rank with; repeat to compare.")
    ] = None,
    data: Annotated[str | None, Option(metavar="DIR|URL", help="A data directory, or a file of requests.")] = None,
    port: Annotated[int, Option(min=0, max=65_535, help="The port on 127.0.0.1. With 0 it is any free port.")] = 8400,
    titles: Annotated[
        list[str] | None,
        Option(
            metavar="TABLE.COLUMN",
            help="The column that gives each action a readable name. By default it is one called title or name.",
        ),
    ] = None,
    live: Annotated[bool, Option("--live", help="Use Kafka and Redis, although files are given.")] = False,
) -> None:
    """Serve a local page that shows the workers, why a request was ranked as it was, and the features.

    With --parameters or --data it works on those files alone, unless --live or --brokers is given too.

    Example: rankstream ui algorithm.py --parameters shop.zip --data data/shop
    """
    from rankstream.offline.data.remote import local_copy
    from rankstream.ui.server import serve
    from rankstream.ui.site import open_site

    live = bool(live or context.params["brokers"] or not (parameters or data))
    with (
        local_copy(data) if data else nullcontext() as path,
        open_site(algos or (), parameters or (), path, titles or (), settings, live) as site,
    ):
        serve(site, port, lambda address: print(f"The page is at {address}, until Ctrl-C.", flush=True))

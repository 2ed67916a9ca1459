"""The import of heavy or rare libraries, which are extras, when they are first needed."""

import importlib
from typing import Any

from rankstream.features.errors import RankstreamError


def require(module: str, extra: str) -> Any:
    """A module of an extra. If it is not installed, the error says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RankstreamError(f"this needs {module}: pip install 'rankstream[{extra}]' ({error})") from None

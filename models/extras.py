"""Heavy or rare libraries are extras, and are imported when they are first needed."""

import importlib
from typing import Any

from rankstream.features.errors import RankstreamError


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RankstreamError(f"this needs {module}: pip install 'rankstream[{extra}]' ({error})") from None

"""The type of each message that an algorithm's workers read or write, from which its schema is made."""

from typing import Any

import msgspec

from rankstream.features.errors import RankstreamError, suggest
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.formats.rows import cell_type
from rankstream.ranking.formats.schemas.catalog import schema_class
from rankstream.ranking.messages.arrivals import TABLES
from rankstream.ranking.messages.feedback import Feedback
from rankstream.ranking.messages.requests import NoShared, OpenRequest, Request, Slot
from rankstream.ranking.messages.responses import Audit, Response

_FIXED = {"responses": (Response, "Response"), "audits": (Audit, "Audit"), "feedback": (Feedback, "Feedback")}


def schema_text(format_name: str, role: str, algorithm: Algorithm | None = None) -> str:
    """The schema of the topic that has this role. Those of requests and of a live table depend on the algorithm."""
    types: dict[str, tuple[Any, str]] = dict(_FIXED)
    if algorithm:
        graph = algorithm.graph
        parts = (graph.shared_type or NoShared, graph.action_type, graph.slot_type or Slot)
        request: Any = OpenRequest if graph.declared_candidates else Request
        types["requests"] = request[parts], "Request"
        for table in algorithm.live_tables:
            fields = [
                (f"column{at}", cell_type(kind, text=str) | None, msgspec.field(default=None, name=name))
                for at, (name, kind) in enumerate(table.columns.items())
            ]
            types[TABLES + table.name] = msgspec.defstruct("Row", fields), "Row"
    if role not in types:
        raise RankstreamError(f"there is no schema for {role!r}; {suggest(role, types)}")
    return schema_class(format_name).describe(*types[role])

"""The check that a collected request, ranked again with its package and counter values, comes out as it did."""

from pathlib import Path
from typing import Any

import msgspec

from rankstream.features.columns.actions import id_text
from rankstream.features.errors import brief
from rankstream.offline.data.files import read_lines
from rankstream.offline.data.log import Entry, Log
from rankstream.ranking.formats.decoder import read_envelope
from rankstream.ranking.goldens.records import close
from rankstream.ranking.messages.requests import Example
from rankstream.ranking.messages.responses import Audit, Response


class Changed(msgspec.Struct):
    """One feature's value that differs from the logged one."""

    feature: str
    action: Any
    logged: Any
    now: Any


class Replay(msgspec.Struct):
    """The comparison of a request's ranking now with the logged one."""

    same_ranking: bool
    first_difference: Changed | None
    audited: bool
    """Whether the log has the request's feature values."""

    def __str__(self) -> str:
        text = "The logged ranking is reproduced" if self.same_ranking else "The ranking differs from the logged one"
        change = self.first_difference
        if change:
            action = "" if change.action is None else f", for action {brief(change.action)}"
            values = f"{brief(change.logged)} then, {brief(change.now)} now{action}"
            return f"{text}. The first feature that differs is {change.feature}: {values}."
        return f"{text}, and every feature is as it was." if self.audited else f"{text}. Its features were not audited."


def logged_audit(log: Log, entry: Entry) -> Audit | None:
    """The audit that was collected with an example, if there is one."""
    parts = Path(entry.place.rpartition(":")[0]).parts
    file = log.folder.joinpath("audits", *parts[-2:])
    lines = (line for _, line in read_lines(file)) if file.is_file() else ()
    found = next((line for line in lines if read_envelope(line).id == entry.id), None)
    return None if found is None else msgspec.json.decode(found, type=Audit)


def compare(example: Example[Any, Any, Any], then: Audit | None, response: Response, now: Audit) -> Replay:
    """The comparison of an example and its audit with the response and the audit of now."""
    logged = [[str(entry.id), entry.slot, entry.probability] for entry in example.ranking or ()]
    same = close(logged, [[id_text(entry.id), entry.slot, entry.probability] for entry in response.ranking])
    if not (then and (then.shared or then.features)):
        return Replay(same, None, False)
    pairs = [
        *((name, None, then.shared.get(name), value) for name, value in now.shared.items()),
        *(
            (name, *triple)
            for name, values in now.features.items()
            for triple in zip(now.actions, then.features.get(name, [None] * len(values)), values, strict=True)
        ),
    ]
    return Replay(same, next((Changed(*pair) for pair in pairs if not close(*pair[2:])), None), True)

"""The shared and action types of a generated algorithm."""

import re
from dataclasses import dataclass
from typing import Any

from rankstream.offline.data.column_types import is_id_name
from rankstream.offline.scaffold.names import Names, literal
from rankstream.offline.scaffold.survey import Field


@dataclass(frozen=True)
class Input:
    """A value that generated code can read."""

    name: str
    """The field's name as the data has it."""
    title: str
    """The name that its features are named after."""
    code: str
    field: Field
    per_action: bool


class Structs:
    """The source of the generated types, with the inputs that they give."""

    def __init__(self, names: Names, notes: list[str]) -> None:
        self.classes: list[str] = []
        self.inputs: list[Input] = []
        self._names, self._notes = names, notes

    def add(self, name: str, base: str, found: Field, code: str, title: str = "") -> None:
        """Add a struct for a surveyed field, with those of the structs inside it."""
        lines, attributes, per_action = [], Names(), code.startswith("graph.action")
        if base == "Action":
            self.inputs.append(Input("id", attributes.new("id"), f"{code}.id", found.children["id"], True))
        for key, child in found.children.items():
            if base == "Action" and key == "id":
                continue
            if not _is_readable(key):
                self._notes.append(
                    f"{literal(key)} is left out: a name cannot hold a quote, a backslash or a line break"
                )
                continue
            if child.shape == "unusable":
                self._notes.append(f"{literal(key)} is left out: it is empty, has mixed types, or lists objects")
                continue
            attribute = attributes.new(key)
            joined = f"{title}_{attribute}".lstrip("_")
            if child.shape == "struct":
                annotation = self._names.new(name + attribute.title().replace("_", ""))
                self.add(annotation, "Struct", child, f"{code}.{attribute}", joined)
            else:
                annotation = _annotation(key, child)
                self.inputs.append(Input(key, joined, f"{code}.{attribute}", child, per_action))
            annotation, default = (annotation, "()") if child.shape == "labels" else (f"{annotation} | None", "None")
            if child.default is not None:
                annotation, default = "float", repr(child.default)
            renamed = default if attribute == key else f"field(default={default}, name={literal(key)})"
            lines.append(f"    {attribute}: {annotation} = {renamed}")
        self.classes.append("\n".join([f"class {name}({base}, frozen=True):", *(lines or ["    pass"])]))


def _is_readable(name: str) -> bool:
    """As msgspec has it, for a field's name in a message."""
    return not re.search(r'["\\\x00-\x1f]', name)


def _annotation(name: str, found: Field) -> str:
    def union(types: set[type]) -> str:
        if float in types:
            types = types - {int}
        return " | ".join(sorted(("None" if kind is type(None) else kind.__name__ for kind in types), reverse=True))

    if found.types == {str} and is_id_name(name) and all(map(str.isdigit, found.values)):
        return "str | int"  # The import has made text of them, and a request may have either.
    if found.shape == "number":
        return union({int} if found.types == {int} and is_id_name(name) else {float} | found.types & {bool})
    return f"tuple[{union(found.item_types)}, ...]" if found.types == {list} else union(found.types)


def made_up(found: Field) -> Any:
    """A value of the field's type. None of the log's own goes into a test, which will be committed."""
    if found.types <= {dict}:
        return {name: made_up(child) for name, child in found.children.items() if child.shape != "unusable"}
    if found.shape == "vector":
        return None
    types = found.item_types or found.types
    value = next(
        sample for kind, sample in ((str, "a"), (float, 0.5), (bool, True), (object, 1)) if kind in types | {object}
    )
    return [value] if found.item_types else value

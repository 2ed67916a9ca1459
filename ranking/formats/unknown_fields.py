"""The search for fields that a message has and its type lacks. They are ignored, and are often misspelt ones."""

from contextlib import suppress
from functools import cache
from typing import Any

import msgspec

from rankstream.features.columns.types import data_type
from rankstream.ranking.formats.codec import Document
from rankstream.ranking.formats.key_paths import key_paths_hash
from rankstream.ranking.formats.mirrors import fields_of

_MOST_NAMES, _NAME_LENGTH, _MOST_BYTES = 16, 100, 2**20
_MOST_REMEMBERED = 1_000
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


class UnknownFields:
    """A finder of the unknown fields of one record type, or of a list of such records."""

    def __init__(self, record: Any, path: str = "", *, is_list: bool = False, outer: tuple[Any, ...] = ()) -> None:
        fields = fields_of(record)
        tag = getattr(getattr(record, "__struct_config__", None), "tag_field", None)
        self._known = {field.encode_name for field in fields} | ({tag} if tag else set())
        self._path, self._is_list = path, is_list
        self._inner = {}
        for field in fields:
            declared = data_type(field.type)
            inner = (declared.item or declared).owner
            if inner and inner not in outer:
                self._inner[field.encode_name] = UnknownFields(
                    inner, f"{path}{field.encode_name}.", is_list=bool(declared.item), outer=(*outer, record)
                )
        self._types = cache(self._types_for)
        self._found: dict[int, list[str]] = {}
        """The results for messages with the same keys as an earlier one."""

    def find(self, document: Document) -> list[str]:
        """The paths of the first few in a valid message, such as `shared.regoin`. A huge one is not searched."""
        if document.size > _MOST_BYTES:
            return []
        keys = key_paths_hash(document.packed) if document.packed else 0
        if not keys or keys not in self._found:
            if len(self._found) >= _MOST_REMEMBERED:
                self._found.clear()
            paths = sorted(self._find(document, document.content))
            self._found[keys] = [path[:_NAME_LENGTH] for path in paths[:_MOST_NAMES]]
        return self._found[keys]

    def _find(self, document: Document, content: Any) -> set[str]:
        exact, maps = self._types(document.part_type)
        with suppress(*_UNREADABLE):  # This is cheaper than a dict for each record.
            document.convert(content, exact)
            return set()
        try:
            records = document.convert(content, maps) if self._is_list else [document.convert(content, maps)]
        except _UNREADABLE:  # It is null, or an array, or has a name that is not text.
            return set()
        paths = {self._path + name for name in set().union(*records) - self._known}
        for name, inner in self._inner.items():
            for record in records:
                if name in record:
                    paths |= inner._find(document, record[name])
        return paths

    def _types_for(self, part: Any) -> tuple[Any, Any]:
        """A type that fits only records with no unknown field at any depth, and one that gives the names."""
        types = dict.fromkeys(self._known, part)
        types |= {name: inner._types(part)[0] | None for name, inner in self._inner.items()}
        fields = [(f"field{n}", types[name], msgspec.field(default=None, name=name)) for n, name in enumerate(types)]
        exact = msgspec.defstruct("Exact", fields, forbid_unknown_fields=True, gc=False)
        if self._is_list:
            return list[exact], list[dict[str, part]]  # type: ignore[valid-type]
        return exact, dict[str, part]

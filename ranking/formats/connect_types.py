"""The logical types of Kafka Connect and Debezium, which say what a number or some bytes mean.

A schema here has the form that Connect's JSON converter embeds in a message. A timestamp becomes Unix milliseconds, a
decimal a float, and a date or a time of day its ISO text, as Avro's own logical types do.
"""

import base64
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

from rankstream.features.errors import brief
from rankstream.ranking.messages.errors import InvalidMessage

ConnectSchema = Mapping[str, Any]

UNAVAILABLE = "__debezium_unavailable_value"
"""What Debezium writes for a large value that an update did not change, since PostgreSQL's log leaves that out."""
_UNAVAILABLE_BYTES = UNAVAILABLE.encode()
_UNAVAILABLE_SPELLINGS = (
    UNAVAILABLE,
    base64.b64encode(_UNAVAILABLE_BYTES).decode(),
    _UNAVAILABLE_BYTES,
    [UNAVAILABLE],
    list(_UNAVAILABLE_BYTES),
)
_LONGEST_DECIMAL_BYTES = 128
_EPOCH = datetime(1970, 1, 1)


def is_unavailable(value: Any) -> bool:
    """Whether a value is Debezium's placeholder, in the spelling that it has for any type of column."""
    return value in _UNAVAILABLE_SPELLINGS


def read_decimal(unscaled: Any, scale: Any) -> Any:
    """A decimal as a float. JSON has its digits in base64, or with `decimal.format=NUMERIC` as a number."""
    if not isinstance(unscaled, str | bytes) or is_unavailable(unscaled):
        return unscaled
    content = base64.b64decode(unscaled, validate=True) if isinstance(unscaled, str) else unscaled
    if len(content) > _LONGEST_DECIMAL_BYTES:
        raise ValueError("it has too many digits")
    digits = int.from_bytes(content, signed=True)
    return float(Decimal(digits).scaleb(-int(scale)))


def _date(days: int, schema: ConnectSchema) -> str:
    """PostgreSQL's infinity is beyond Python's dates, so it becomes the first or the last of those."""
    ordinal = _EPOCH.toordinal() + days
    return date.fromordinal(min(max(ordinal, 1), date.max.toordinal())).isoformat()


def _timestamp(units_a_millisecond: int) -> Callable[[int, ConnectSchema], int]:
    return lambda units, schema: units // units_a_millisecond


def _time_of_day(units_a_second: int) -> Callable[[int, ConnectSchema], str]:
    return lambda units, schema: (_EPOCH + timedelta(seconds=units / units_a_second)).time().isoformat()


_CONVERSIONS: dict[str, Callable[[Any, ConnectSchema], Any]] = {
    "org.apache.kafka.connect.data.Decimal": lambda value, schema: read_decimal(value, schema["parameters"]["scale"]),
    "org.apache.kafka.connect.data.Date": _date,
    "org.apache.kafka.connect.data.Time": _time_of_day(10**3),
    "org.apache.kafka.connect.data.Timestamp": _timestamp(1),
    "io.debezium.data.VariableScaleDecimal": lambda value, schema: read_decimal(value["value"], value["scale"]),
    "io.debezium.time.Date": _date,
    "io.debezium.time.Time": _time_of_day(10**3),
    "io.debezium.time.MicroTime": _time_of_day(10**6),
    "io.debezium.time.NanoTime": _time_of_day(10**9),
    "io.debezium.time.Timestamp": _timestamp(1),
    "io.debezium.time.MicroTimestamp": _timestamp(10**3),
    "io.debezium.time.NanoTimestamp": _timestamp(10**6),
    "io.debezium.time.MicroDuration": _timestamp(10**3),
    "io.debezium.time.NanoDuration": _timestamp(10**6),
    "io.debezium.data.EnumSet": lambda value, schema: value.split(",") if value else [],
}


def with_logical_types(value: Any, schema: ConnectSchema) -> Any:
    """A value as its schema means it. It raises `InvalidMessage` if it does not fit that."""
    try:
        return _converted(value, schema)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise InvalidMessage(f"the message does not fit its own schema: {brief(str(error))}") from None


def _converted(value: Any, schema: ConnectSchema) -> Any:
    if value is None:
        return None
    conversion = _CONVERSIONS.get(schema.get("name", ""))
    if conversion:
        return conversion(value, schema)
    if isinstance(value, list) and "items" in schema:
        return [_converted(item, schema["items"]) for item in value]
    if isinstance(value, dict) and "fields" in schema:
        fields = (field for field in schema["fields"] if field["field"] in value)
        return value | {field["field"]: _converted(value[field["field"]], field) for field in fields}
    return value


def is_plain(schema: ConnectSchema) -> bool:
    """Whether the schema's records are rows whose values mean what they say."""
    name = schema.get("name") or ""
    if name in _CONVERSIONS or name.endswith(".Envelope"):
        return False
    parts = [schema["items"]] if "items" in schema else schema.get("fields", ())
    return all(map(is_plain, parts))

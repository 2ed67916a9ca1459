"""A response whose ranking is written by columns has the bytes that fastavro gives it."""

import io
import json

import fastavro
from hypothesis import given
from hypothesis import strategies as st

from rankstream.ranking.formats.schemas.avro_writer import AvroWriter
from rankstream.ranking.formats.schemas.message_types import schema_text

SCHEMA = json.loads(schema_text("AVRO", "responses"))
IDS, NUMBERS = st.sampled_from([st.text(max_size=80), st.integers(0, 2**40) | st.text(max_size=3)]), st.floats()


@given(st.data())
def test_its_bytes_are_fastavro_s(data):
    scores = data.draw(st.sampled_from([NUMBERS, st.none(), NUMBERS | st.none()]))
    extras = data.draw(st.sampled_from([{}, {"probability": NUMBERS}, {"slot": st.text(max_size=3)}]))
    ranking = data.draw(st.lists(st.fixed_dictionaries({"id": data.draw(IDS), "score": scores, **extras}), max_size=70))
    response = {"id": 7, "attempt": "a", "status": "ok", "ranking": ranking, "variant": "b"}
    ours, theirs = io.BytesIO(), io.BytesIO()
    AvroWriter(SCHEMA, {}, "responses").write(response, ours)
    fastavro.schemaless_writer(theirs, SCHEMA, response)
    assert ours.getvalue() == theirs.getvalue()

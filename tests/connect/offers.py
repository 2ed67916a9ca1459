"""A table of PostgreSQL's, what is done to it, and what a live table must then hold."""

from rankstream import Action, Algorithm, FeatureGraph

NOTE = "".join(f"{number * 2654435761 % 2**32:08x}" for number in range(500))
"""A text that PostgreSQL stores apart from its row, so that an update's log entry leaves it out."""
CREATE = f"""
CREATE TABLE offers (
    id integer PRIMARY KEY, price numeric(10, 2), weight numeric, units integer, listed date, changed timestamp,
    seen timestamptz, active boolean, tags text[], note text
);
ALTER TABLE offers ALTER note SET STORAGE EXTERNAL;
INSERT INTO offers VALUES
    (1, 9.5, 0.125, 3, '2026-12-01', '2026-12-01 10:00', '2026-12-01 10:00+00', true, '{{a,b}}', '{NOTE}'),
    (2, 20, NULL, 1, NULL, NULL, NULL, false, NULL, 'short');
"""
CHANGE = """
UPDATE offers SET units = 2 WHERE id = 1;
DELETE FROM offers WHERE id = 2;
INSERT INTO offers (id, price, units) VALUES (3, -1.25, 0);
"""
COLUMNS = {"price": float, "weight": float, "units": int, "listed": str, "changed": int, "seen": int}
COLUMNS |= {"active": bool, "tags": tuple[str, ...], "note": str}
TEN_O_CLOCK_MS = 1_796_119_200_000
ROWS = {
    "1": {"price": 9.5, "weight": 0.125, "units": 2, "listed": "2026-12-01", "changed": TEN_O_CLOCK_MS}
    | {"seen": TEN_O_CLOCK_MS, "active": True, "tags": ["a", "b"], "note": NOTE},
    "2": None,
    "3": dict.fromkeys(COLUMNS) | {"price": -1.25, "units": 0},
}
FORMATS = ("stock", "bare", "unwrapped", "avro")
"""Stock settings; an envelope with no schema; no envelope, with a key as a struct's text; and Avro."""


def rows_in(form):
    """With no schema, a date is the text that the connector has written."""
    return ROWS | {"1": ROWS["1"] | {"listed": "2026-12-01Z"}} if form == "bare" else ROWS


graph = FeatureGraph(action=Action)
for name in FORMATS:
    graph.numerical(name, graph.table(name, COLUMNS, live=True)[graph.action.id].price)
algorithm = Algorithm("offers", version="1", features=graph)

"""A simulated shop's purchases. Each customer keeps to one of ten aisles, and mostly buys its items in order."""

import csv
import json
import random
import time
from datetime import UTC, datetime

from tests.support.docs import blocks

AISLES, ITEMS_AN_AISLE = 10, 30
ITEMS = [f"sku-{number}" for number in range(AISLES * ITEMS_AN_AISLE)]


def aisle_of(item):
    return int(item.removeprefix("sku-")) // ITEMS_AN_AISLE


def rows(customers=400, seed=0):
    """Each purchase's customer, item and time in milliseconds, over the two days until an hour or two ago."""
    generator, start_ms = random.Random(seed), int(time.time() // 3_600 - 50) * 3_600_000
    for customer in range(customers):
        first, place = generator.randrange(AISLES) * ITEMS_AN_AISLE, generator.randrange(ITEMS_AN_AISLE)
        time_ms = start_ms + generator.randrange(48 * 3_600) * 1_000
        for step in range(generator.randint(2, 7)):
            place += generator.choice((1, 1, 1, 2, 3))
            yield f"c{customer}", ITEMS[first + place % ITEMS_AN_AISLE], time_ms + step * 60_000


def write_csv(file, customers=400):
    with file.open("w", newline="") as opened:
        writer = csv.writer(opened)
        writer.writerow(["customer_id", "sku", "ordered_at", "category"])
        for customer, item, time_ms in sorted(rows(customers), key=lambda row: row[2]):
            moment = datetime.fromtimestamp(time_ms / 1000, UTC).strftime("%Y-%m-%d %H:%M:%S")
            writer.writerow([customer, item, moment, f"aisle {aisle_of(item)}"])
    return file


def vector_of(item):
    generator = random.Random(item)
    aisle = random.Random(aisle_of(item))
    return [round(aisle.gauss(0, 1) + generator.gauss(0, 0.2), 3) for _ in range(8)]


def write_vectors(file):
    file.write_text("".join(json.dumps({"sku": item, "vector": vector_of(item)}) + "\n" for item in ITEMS))
    return file


def write_manual_algorithm(file, *changes):
    """The algorithm of docs/candidates.md, with few trees."""
    source = "\n".join(blocks("docs/candidates.md", "python"))
    for old, new in (("policies=policies", 'policies=policies, hyperparameters={"model.iterations": 40}'), *changes):
        assert old in source
        source = source.replace(old, new)
    file.write_text(source)
    return file

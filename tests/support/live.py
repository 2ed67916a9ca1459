"""A log, and feedback, for the algorithm with live counters. Its users go back to what they clicked last."""

import random
from pathlib import Path

from tests.support import toy

SOURCE = Path(__file__).with_name("live_algorithm.py")


def request(number, user, timestamp=None):
    return {
        "id": number,
        "timestamp": timestamp,
        "shared": {"user": user},
        "actions": [{"id": f"i{n}"} for n in range(12)],
    }


def click(asked, action, **fields):
    keys = {"user": asked["shared"]["user"], "brand": f"b{int(action[1:]) % 5}"}
    return {"request": asked["id"], "action": action, "event": "click", "keys": keys} | fields


def examples(count=300):
    generator, last = random.Random(0), {}
    for number in range(count):
        user = f"u{generator.randrange(20)}"
        last[user] = last.get(user) if user in last and generator.random() < 0.8 else f"i{generator.randrange(12)}"
        yield request(number, user, toy.START_MS + 1000 * number) | {
            "outcomes": [{"action": last[user], "event": "click"}]
        }

"""Times several sides in turns, so that a slow moment of the machine falls on all of them."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import redis

from rankstream.ranking.formats.decoder import decode_map
from rankstream.ranking.pipeline import runner
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.pipeline.routes import ActiveExperiment, Routes

Answering = Callable[[Sequence[bytes]], Sequence[bytes]]


class Side(NamedTuple):
    answer: Answering
    requests: Callable[[], Sequence[bytes]]
    """New ones for each round."""


def one_by_one(answer: Callable[[bytes], bytes]) -> Answering:
    return lambda requests: list(map(answer, requests))


def in_batches(
    bound: BoundProgram, size: int, audit_rate: float = 0, experiments: Mapping[str, ActiveExperiment] | None = None
) -> Answering:
    """As a pool process runs it."""
    routes = Routes({bound.algorithm.name: bound}, experiments or {}, audit_rate)

    def answer(requests: Sequence[bytes]) -> list[bytes]:
        return [
            answer.response or b""
            for start in range(0, len(requests), size)
            for answer in runner.answer([(value, None) for value in requests[start : start + size]], routes)
        ]

    return answer


def cpu_us(sides: Mapping[str, Side], rounds: int, server_clock: Callable[[], float] = float) -> dict[str, float]:
    """Each side's median CPU time a request, with what a server's clock adds."""
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            requests = side.requests()
            server_start = server_clock()
            start = time.process_time()
            side.answer(requests)
            seconds = time.process_time() - start + server_clock() - server_start
            samples[name].append(seconds / len(requests) * 1e6)
    return {name: round(statistics.median(times), 1) for name, times in samples.items()}


def redis_clock(url: str) -> Callable[[], float]:
    """A function that gives the CPU seconds that Redis has used."""
    client = redis.Redis.from_url(url)

    def seconds() -> float:
        used = client.info("cpu")
        return used["used_cpu_sys"] + used["used_cpu_user"]

    return seconds


def check_equal(sides: Mapping[str, Side], requests: Sequence[bytes]) -> None:
    """A side that ranks differently from `plain` is not doing the same work."""
    expected = sides["plain"].answer(requests)
    for name, side in sides.items():
        for got, wanted in zip(side.answer(requests), expected, strict=True):
            if not same_ranking(got, wanted):
                raise SystemExit(f"{name} ranks request {decode_map(wanted)['id']} differently")


def same_ranking(*responses: bytes) -> bool:
    got, wanted = map(decode_map, responses)
    return got["status"] == wanted["status"] == "ok" and all(
        ours["id"] == theirs["id"] and math.isclose(ours["score"], theirs["score"], rel_tol=1e-9)
        for ours, theirs in zip(got["ranking"], wanted["ranking"], strict=True)
    )

"""CPU per request in each wire format, and what sampling for the drift metrics adds."""

from collections.abc import Sequence
from functools import partial

from benchmarks.measuring import Answering, Side, cpu_us, same_ranking
from benchmarks.workload import Workload
from rankstream.demo.shop import algorithm as shop
from rankstream.features.runtime.stats import BatchStats
from rankstream.ranking.formats.decoder import decode_map
from rankstream.ranking.formats.json_codec import JSON
from rankstream.ranking.formats.msgpack_codec import MSGPACK
from rankstream.ranking.formats.schemas.catalog import FORMATS, Catalog
from rankstream.ranking.pipeline import runner
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.pipeline.drift import DriftSampler
from rankstream.ranking.pipeline.routes import Routes
from rankstream.stream.telemetry.drift import DriftWindow
from tests.support.schemas import catalog_for


def measure(workload: Workload, rounds: int) -> dict[str, dict[str, float]]:
    bound = workload.program(shop.algorithm)

    def requests(encode) -> list[bytes]:
        """With no `user`, which the algorithm does not declare, and so no schema has."""
        records = [workload.shop.request() for _ in range(64)]
        for record in records:
            del record["shared"]["user"]
        return list(map(encode, records))

    results, plain = {}, requests(MSGPACK.encode)
    for size in (1, 32):
        sides = {"msgpack": Side(_answering(bound, size), partial(requests, MSGPACK.encode))}
        sides["json"] = Side(_answering(bound, size), partial(requests, JSON.encode))
        for kind in FORMATS:
            catalog = catalog_for(kind, shop.algorithm, ["responses"])
            sides[f"registry_{kind.lower()}"] = side = Side(
                _answering(bound, size, catalog), partial(requests, catalog.get(1).write)
            )
            for got, wanted in zip(
                side.answer(list(map(catalog.get(1).framed, plain))), sides["msgpack"].answer(plain), strict=True
            ):
                if not same_ranking(MSGPACK.encode(decode_map(catalog.plain(got, "responses"))), wanted):
                    raise SystemExit(f"{kind} ranks differently")
        results[f"batch_{size}"] = cpu_us(sides, rounds)
    return results


def drift(workload: Workload, rounds: int) -> dict[str, dict[str, float]]:
    """A sampler that has spent what it may at its start, with the worker's own share of the work."""
    bound, results = workload.program(shop.algorithm), {}
    for size in (1, 32):
        sampled = _answering(bound, size, sampler=DriftSampler())
        for _ in range(10):
            sampled(workload.requests(640))
        sides = {"without": _answering(bound, size), "with": sampled}
        times = cpu_us({name: Side(side, partial(workload.requests, 1_280)) for name, side in sides.items()}, rounds)
        results[f"batch_{size}"] = times | {"ratio": round(times["with"] / times["without"], 3)}
    return results


def _answering(
    bound: BoundProgram, size: int, schemas: Catalog | None = None, sampler: DriftSampler | None = None
) -> Answering:
    routes, window = Routes({"shop": bound}, audit_rate=0, schemas=schemas or Catalog()), DriftWindow()

    def answer(requests: Sequence[bytes]) -> list[bytes]:
        answers = []
        for start in range(0, len(requests), size):
            started = (stats := BatchStats()).since
            answers += runner.answer(
                [(value, None) for value in requests[start : start + size]], routes, stats, None, sampler
            )
            if sampler:
                for histograms in sampler.take():
                    window.add(histograms)
                sampler.observe(stats.since - started)
        return [answer.response or b"" for answer in answers]

    return answer

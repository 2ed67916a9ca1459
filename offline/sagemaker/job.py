"""The job's entry point, `python -m rankstream.offline.sagemaker.job`, on SageMaker's folder layout."""

import sys
from pathlib import Path

import msgspec

from rankstream.features.errors import RankstreamError
from rankstream.offline.backtest.backtester import Backtest, backtest
from rankstream.offline.materialize.runners import open_runner
from rankstream.offline.training.trainer import Training, train

ORDER, RESULT = "order.json", "result"


class Order(msgspec.Struct, frozen=True):
    """What a job is to do: a training or a backtest."""

    training: Training | None = None
    backtest: Backtest | None = None


def main(root: Path = Path("/opt/ml")) -> None:
    """Run the order in the channel `job` on the channel `data`. The result is a package or a report."""
    data, result = root / "input/data/data", root / "model" / RESULT
    try:
        order = msgspec.json.decode((root / "input/data/job" / ORDER).read_bytes(), type=Order)
        if order.training:
            train(order.training, data, result)
        elif order.backtest:
            with open_runner() as runner:
                result.write_bytes(msgspec.json.encode(backtest(order.backtest, data, runner)))
    except Exception as error:
        (root / "output/failure").write_text(str(error))  # SageMaker reports it as the FailureReason.
        if not isinstance(error, RankstreamError):
            raise
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

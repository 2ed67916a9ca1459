"""Other processes, a Dask cluster, a bucket and SageMaker give what one process gives."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import boto3
import fsspec
import pytest
from moto import mock_aws

from rankstream import Ranker, RankstreamError, train
from rankstream.offline.backtest.backtester import Backtest, backtest, open_window_runner
from rankstream.offline.backtest.contenders import Contender
from rankstream.offline.backtest.measurement import MetricSettings
from rankstream.offline.backtest.tuner import Tuner
from rankstream.offline.backtest.windows import Schedule
from rankstream.offline.data import log
from rankstream.offline.debugging.audits import audits_as_trained
from rankstream.offline.materialize import runners
from rankstream.offline.materialize.materializer import Materializer
from rankstream.offline.progress import no_progress
from rankstream.offline.sagemaker import submission
from rankstream.offline.training.trainer import Training
from rankstream.ranking.algorithms.loader import Code
from tests.offline.test_backtest import asking, timeless
from tests.support import toy
from tests.support.servers import free_port, wait_until

pytestmark = pytest.mark.slow

WITH_A_HELPER_AND_A_LOG_TABLE = (
    ("price / 2", "halved(price)"),
    ("import time\n", "import time\nfrom far_helper import halved\nfrom rankstream import Count\n"),
    (
        "algorithm = ",
        'seen = graph.log_table("seen", key=item["brand"], clicks=Count("click"))[item["brand"]]\n'
        'graph.numerical("brand_total", seen["clicks"])\nalgorithm = ',
    ),
)


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    """Its folder is gone, as it would be on another machine."""
    folder = tmp_path_factory.mktemp("code") / "here"
    folder.mkdir()
    (folder / "far_helper.py").write_text("def halved(price):\n    return price / 2\n")
    code = Code.of(toy.variant(folder, *WITH_A_HELPER_AND_A_LOG_TABLE))
    folder.rename(folder.with_name("gone"))
    return code


@contextmanager
def dask_cluster(folder, threads):
    """The scheduler's address, and the processes of its two workers."""
    port = free_port()
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    common += ["--scheduler-file", folder / "s"]
    commands = [["scheduler", "--port", str(port)], *[["worker", "--no-nanny", "--nthreads", str(threads)]] * 2]
    started = [subprocess.Popen([sys.executable, "-m", "dask", *command, *common], cwd=folder) for command in commands]
    try:
        wait_until((folder / "s").exists)
        yield f"tcp://127.0.0.1:{port}", started[1:]
    finally:
        for process in started:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with dask_cluster(tmp_path_factory.mktemp("dask"), threads=1) as (address, _):
        yield address


def everything(code, data, runner, folder):
    folder.mkdir()
    audits = b"".join(audits_as_trained(Materializer(code, log.Log(data), folder, runner=runner)))
    asked = Backtest([Contender("far", code)], MetricSettings(code))
    with open_window_runner(data, asked.metric_settings, runner, None, no_progress) as window_runner:
        tuning = Tuner(window_runner, asked.contenders[0], Schedule(windows=2), None).search((), 5, 0)
    return audits, timeless(backtest(asked, data, runner)), tuning


@pytest.mark.parametrize("where", ["processes", "dask"])
def test_features_windows_and_trials_come_out_the_same(request, code, toy_data, tmp_path, monkeypatch, where):
    expected = everything(code, toy_data, runners.Runner(), tmp_path / "here")
    monkeypatch.setattr(log, "_ROWS_PER_CHUNK", 100)
    monkeypatch.setattr(runners._Processes, "HEAD_START_S", 0)
    with runners.open_runner(2, request.getfixturevalue("dask") if where == "dask" else None) as runner:
        assert everything(code, toy_data, runner, tmp_path / "there") == expected
        pids = runner.map(lambda _: lambda _: os.getpid(), range(4), tmp_path / "here")
        assert os.getpid() not in set(pids)


def test_a_process_that_keeps_large_tables_is_not_replaced(tmp_path):
    def job(folder):
        done, tables = [], []

        def work(number):
            if len(done) == 1:  # The pool takes a process's size after its first item as the usual one.
                tables.append(b"x" * 400_000_000)
            done.append(number)
            time.sleep(0.4)
            return os.getpid()

        return work

    with runners.open_runner(2) as runner:
        assert len(set(runner.map(job, range(16), tmp_path))) <= 2


def test_work_goes_on_when_a_worker_leaves_and_on_workers_with_several_threads(code, toy_data, tmp_path):
    (files := tmp_path / "files").mkdir()
    for number in range(8):
        (files / str(number)).write_text("x")
    with dask_cluster(tmp_path, threads=2) as (address, workers), runners.open_runner(cluster=address) as runner:
        runner._client.wait_for_workers(2, 60)
        counts = runner.map(lambda folder: lambda _: len(list(folder.iterdir())), range(20), files)
        workers[0].kill()
        assert list(counts) == [8] * 20
        asked = Backtest([Contender("far", code, {"model.iterations": 300, "validation": 0})], MetricSettings(code))
        assert timeless(backtest(asked, toy_data, runner)) == timeless(backtest(asked, toy_data))


def test_each_version_runs_its_own_helper_here_and_on_workers_that_outlive_an_edit(dask, toy_data, tmp_path):
    def halves(name, divisor, runner):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / "far_helper.py").write_text(f"def halved(price):\n    return price / {divisor}\n")
        code = Code.of(toy.variant(folder, *WITH_A_HELPER_AND_A_LOG_TABLE))
        audits = b"".join(
            audits_as_trained(
                Materializer(code, log.Log(toy_data), Path(tempfile.mkdtemp(dir=tmp_path)), runner=runner)
            )
        )
        features = json.loads(audits.splitlines()[0])["features"]
        return round(features["price"][0] / features["half_price"][0])

    with runners.open_runner(cluster=dask) as cluster:
        for runner in (cluster, None):
            assert [halves("old", 2, runner), halves("new", 30, runner), halves("old", 400, runner)] == [2, 30, 400]


def test_a_feature_that_fails_on_the_cluster_is_named_with_its_line(dask, tmp_path):
    examples = [toy.example(number) for number in range(50)]
    examples[41]["shared"]["trouble"] = "divide"
    with pytest.raises(RankstreamError, match=r"examples.jsonl:42: feature 'fragile' failed on request 41"):
        train(toy.SOURCE, toy.write_data(tmp_path, examples), tmp_path / "p.zip", cluster=dask)


def ranking(package, source=toy.SOURCE):
    return Ranker(source, package).rank(toy.request(1)).ranking


def test_data_in_a_bucket(s3, toy_package, tmp_path):
    fsspec.filesystem("s3").put(str(toy.write_data(tmp_path / "data")), f"{s3}/data", recursive=True)
    assert ranking(train(toy.SOURCE, f"{s3}/data", tmp_path / "p.zip")) == ranking(toy_package)
    with pytest.raises(RankstreamError, match="s3://bucket/packages/none: nothing is there"):
        train(toy.SOURCE, f"{s3}/none", tmp_path / "p.zip")


@pytest.fixture
def sagemaker(tmp_path, monkeypatch):
    """moto takes the job. This plays its instance: folders, the entry point, and the result's upload."""
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    for name, value in {"ROLE": "arn:aws:iam::123456789012:role/r", "IMAGE": "image", "URL": "s3://jobs/x"}.items():
        monkeypatch.setenv(f"RANKSTREAM_SAGEMAKER_{name}", value)
    root, finished = tmp_path / "opt/ml", submission._finished

    def on_an_instance(client, name, progress):
        job = client.describe_training_job(TrainingJobName=name)
        for channel in job["InputDataConfig"]:
            prefix = channel["DataSource"]["S3DataSource"]["S3Uri"].removeprefix("s3://jobs/")
            for item in bucket.objects.filter(Prefix=prefix):
                path = root / "input/data" / channel["ChannelName"] / item.key.removeprefix(prefix)
                path.parent.mkdir(parents=True, exist_ok=True)
                bucket.download_file(item.key, str(path))
        for folder in ("model", "output"):
            (root / folder).mkdir()
        if subprocess.run(
            [sys.executable, *job["AlgorithmSpecification"]["ContainerEntrypoint"][1:], root], cwd="/"
        ).returncode:
            failed = job | {"TrainingJobStatus": "Failed", "FailureReason": (root / "output/failure").read_text()}
            client.describe_training_job = lambda **_: failed
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
            tar.add(root / "model", ".")
        bucket.put_object(
            Key=job["ModelArtifacts"]["S3ModelArtifacts"].removeprefix("s3://jobs/"), Body=archive.getvalue()
        )
        return finished(client, name, progress)

    monkeypatch.setattr(submission, "_finished", on_an_instance)
    with mock_aws():
        bucket = boto3.resource("s3").create_bucket(
            Bucket="jobs", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"}
        )
        yield submission.Account.from_environment()


SETTINGS = {"hyperparameters": {"model.depth": 3}, "since": None, "until": toy.START_MS + 150_000, "label": "far"}


def test_train_on_sagemaker(sagemaker, code, toy_data, tmp_path):
    far = submission.train_remotely(Training(code, **SETTINGS), toy_data, tmp_path / "far.zip", sagemaker, no_progress)
    near = train(code.load(), toy_data, tmp_path / "near.zip", **SETTINGS)
    assert (far.manifest.label, ranking(far, code.load())) == ("far", ranking(near, code.load()))


def test_backtest_on_sagemaker(sagemaker, toy_data):
    report = submission.backtest_remotely(asking(), toy_data, sagemaker, no_progress)
    assert timeless(report) == timeless(backtest(asking(), toy_data))


def test_a_job_that_fails_says_why(sagemaker, tmp_path):
    data = toy.write_data(tmp_path / "data", [toy.example(1) | {"outcomes": []}])
    with pytest.raises(RankstreamError, match="ended as Failed: every action's reward is 0"):
        submission.train_remotely(
            Training(Code.of(toy.SOURCE), **SETTINGS), data, tmp_path / "p.zip", sagemaker, no_progress
        )
    assert not Path(tmp_path / "p.zip").exists()

"""The submission of a SageMaker job, the wait for it, and the fetching of its result."""

import os
import shutil
import tarfile
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rankstream.features.errors import RankstreamError
from rankstream.models.extras import require
from rankstream.models.packages.package import Package
from rankstream.offline.backtest.backtester import Backtest, Report
from rankstream.offline.data.log import Log
from rankstream.offline.data.remote import Location, local_copy
from rankstream.offline.progress import Progress
from rankstream.offline.sagemaker.job import ORDER, RESULT, Order
from rankstream.offline.training.trainer import Training

ENTRY_POINT = ["python", "-m", "rankstream.offline.sagemaker.job"]
_POLL_S = 15
_VARIABLES = "RANKSTREAM_SAGEMAKER_"


@dataclass(frozen=True)
class Account:
    """The settings of SageMaker jobs. Credentials and the region come from boto3's usual variables and files."""

    role: str
    image: str
    """An image that has this release of rankstream, and whatever the algorithm imports."""
    url: str
    """The place where jobs keep their inputs and results, as `s3://bucket/path`."""
    instance: str = "ml.m5.2xlarge"
    volume_gb: str = "100"
    hours: str = "24"

    @staticmethod
    def from_environment() -> "Account":
        """The settings in the `RANKSTREAM_SAGEMAKER_*` variables."""
        given = {
            name.removeprefix(_VARIABLES).lower(): v for name, v in os.environ.items() if name.startswith(_VARIABLES)
        }
        for name in given.keys() - Account.__dataclass_fields__.keys():
            raise RankstreamError(f"{_VARIABLES}{name.upper()} is no setting")
        lacking = [_VARIABLES + name.upper() for name in ("role", "image", "url") if not given.get(name)]
        if lacking:
            raise RankstreamError(f"`sagemaker=True` needs {', '.join(lacking)} in the environment")
        account = Account(**given)
        if not (account.url.startswith("s3://") and account.volume_gb.isdecimal() and account.hours.isdecimal()):
            raise RankstreamError(f"{_VARIABLES}URL is s3://BUCKET/PATH, and VOLUME_GB and HOURS are whole numbers")
        return account


def train_remotely(training: Training, data: Location, output: Path, account: Account, progress: Progress) -> Package:
    """Train in a job, and write its package to `output`."""
    training.code.load().hyperparameters(training.hyperparameters)
    with tempfile.NamedTemporaryFile() as file:
        _run_job(Order(training=training), data, account, Path(file.name), progress)
        package = Package(file.name)
        package.check_members()
        package.save(output)
    return Package(output)


def backtest_remotely(asked: Backtest, data: Location, account: Account, progress: Progress) -> Report:
    """Run a backtest in a job, and return its report."""
    with tempfile.NamedTemporaryFile() as file:
        _run_job(Order(backtest=asked), data, account, Path(file.name), progress)
        return msgspec.json.decode(file.read(), type=Report)


def _run_job(order: Order, data: Location, account: Account, result: Path, progress: Progress) -> None:
    """An interrupt stops the job."""
    boto3, errors = require("boto3", "sagemaker"), require("botocore.exceptions", "sagemaker")
    name = f"rankstream-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:6]}"
    try:
        s3, sagemaker = boto3.client("s3"), boto3.client("sagemaker")
        home = f"{account.url.rstrip('/')}/{name}"
        s3.put_object(**_place(f"{home}/job/{ORDER}"), Body=msgspec.json.encode(order))
        channels = {"job": f"{home}/job/", "data": _data_in_s3(s3, data, f"{home}/data", progress)}
        sagemaker.create_training_job(**_request(name, account, channels))
        try:
            job = _finished(sagemaker, name, progress)
        except KeyboardInterrupt:
            sagemaker.stop_training_job(TrainingJobName=name)
            raise
        _fetch(s3, job["ModelArtifacts"]["S3ModelArtifacts"], result)
    except (errors.BotoCoreError, errors.ClientError, boto3.exceptions.Boto3Error, tarfile.TarError) as error:
        raise RankstreamError(f"SageMaker job {name}: {error}") from None


def _place(url: str) -> dict[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _data_in_s3(s3: Any, data: Location, target: str, progress: Progress) -> str:
    if os.fspath(data).startswith("s3://"):
        return os.fspath(data).rstrip("/") + "/"
    with local_copy(data) as path:
        log = Log(path)
        files = log.all_files
        for done, file in enumerate(files):
            progress("uploading data", done, len(files))
            name = file.relative_to(log.folder).as_posix() if file != path else f"examples-{file.name}"
            s3.upload_file(str(file), **_place(f"{target}/{name}"))
    return f"{target}/"


def _request(name: str, account: Account, channels: dict[str, str]) -> dict[str, Any]:
    source = {"S3DataType": "S3Prefix", "S3DataDistributionType": "FullyReplicated"}
    return {
        "TrainingJobName": name,
        "RoleArn": account.role,
        "AlgorithmSpecification": {
            "TrainingImage": account.image,
            "TrainingInputMode": "File",
            "ContainerEntrypoint": ENTRY_POINT,
        },
        "InputDataConfig": [
            {"ChannelName": channel, "DataSource": {"S3DataSource": source | {"S3Uri": url}}}
            for channel, url in channels.items()
        ],
        "OutputDataConfig": {"S3OutputPath": account.url.rstrip("/")},
        "ResourceConfig": {
            "InstanceType": account.instance,
            "InstanceCount": 1,
            "VolumeSizeInGB": int(account.volume_gb),
        },
        "StoppingCondition": {"MaxRuntimeInSeconds": int(account.hours) * 3600},
    }


def _finished(sagemaker: Any, name: str, progress: Progress) -> Any:
    while (job := sagemaker.describe_training_job(TrainingJobName=name))["TrainingJobStatus"] in (
        "InProgress",
        "Stopping",
    ):
        progress(f"{name}: {job['SecondaryStatus']}", 0, None)
        time.sleep(_POLL_S)
    if job["TrainingJobStatus"] != "Completed":
        raise RankstreamError(
            f"SageMaker job {name} ended as {job['TrainingJobStatus']}: {job.get('FailureReason', '')}"
        )
    return job


def _fetch(s3: Any, url: str, result: Path) -> None:
    with tempfile.TemporaryFile() as file:
        s3.download_fileobj(**_place(url), Fileobj=file)
        file.seek(0)
        with tarfile.open(fileobj=file) as archive:
            member = next(
                (entry for entry in archive if entry.name.removeprefix("./") == RESULT and entry.isfile()), None
            )
            source = member and archive.extractfile(member)
            if not source:
                raise RankstreamError(f"{url} holds no result")
            with result.open("wb") as target:
                shutil.copyfileobj(source, target)

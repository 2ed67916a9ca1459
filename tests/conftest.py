import os
import resource
import shutil
from pathlib import Path

import fsspec
import pytest
from hypothesis import HealthCheck, settings
from playwright.sync_api import sync_playwright

from rankstream import train
from rankstream.models.packages.package import Package
from rankstream.stream.kafka.cluster import EmbeddedBroker
from rankstream.stream.stores.redis import RedisStore
from tests.support import stock, toy
from tests.support.cluster import Cluster
from tests.support.servers import QUICK_CLEANER, KafkaServer, RedisServer, RegistryServer, S3Server

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# Some tests crash a process on purpose.
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

DATA = os.environ.get("RANKSTREAM_DATA")
for name in [name for name in os.environ if name.startswith("RANKSTREAM_") and name != "RANKSTREAM_DATA"]:
    del os.environ[name]

# A kernel that reads out of bounds then raises, here and in every process that the tests start.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")

SERVERS = {"apache_kafka", "brokers", "redis_server", "s3", "browser"}
LONGEST_FILES = {
    f"test_{name}.py"
    for name in (
        "docs",
        "commands",
        "delivery",
        "outages",
        "states",
        "table_faults",
        "exact_counts",
        "pool",
        "live",
        "versions",
    )
}


def pytest_collection_modifyitems(items):
    """`scripts/test` leaves out what is marked `server`, `slow` or `long`, and with `--all` only the last."""
    # The files that take longest start first, so that no process is left alone with one at the end.
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)
    for item in items:
        if SERVERS & set(item.fixturenames):
            item.add_marker(pytest.mark.server)
        if {"public_data", "promtool"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if "nodes" in item.fixturenames or item.path.name in ("test_public_data.py", "test_ranklens.py"):
            item.add_marker(pytest.mark.long)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI may skip nothing: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def public_data():
    if not DATA:
        pytest.skip("needs the public data, in the folder that RANKSTREAM_DATA names")
    return Path(DATA)


@pytest.fixture(scope="session")
def apache_kafka(tmp_path_factory):
    if not KafkaServer.available:
        pytest.skip("needs Apache Kafka, and so Java and Maven")
    with KafkaServer(tmp_path_factory.mktemp("kafka"), *QUICK_CLEANER) as server:
        yield server


@pytest.fixture(scope="session")
def brokers(request):
    """Apache Kafka where it can run, and otherwise the embedded broker."""
    if KafkaServer.available:
        yield request.getfixturevalue("apache_kafka").address
    else:
        broker = EmbeddedBroker()
        yield broker.address


@pytest.fixture(scope="module")
def registry(apache_kafka, tmp_path_factory):
    with RegistryServer(tmp_path_factory.mktemp("registry")) as server:
        yield server


@pytest.fixture
def redis_server(tmp_path):
    if not RedisServer.available:
        pytest.skip("needs redis-server")
    with RedisServer(tmp_path / "redis") as server:
        yield server


@pytest.fixture
def cluster(request, brokers, tmp_path):
    """On Redis where it can run, and otherwise on the package folder."""
    redis_url = request.getfixturevalue("redis_server").url if RedisServer.available else None
    with Cluster(brokers, redis_url, tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    return toy.write_data(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def toy_package(toy_data):
    train(toy.SOURCE, toy_data, toy_data / "toy.zip")
    return toy_data / "toy.zip"


@pytest.fixture(scope="session")
def stock_package(tmp_path_factory):
    data = stock.write_data(tmp_path_factory.mktemp("stock"))
    train(stock.SOURCE, data, data / "stock.zip", allow_leaks=True)
    return data / "stock.zip"


@pytest.fixture
def bare(apache_kafka, redis_server, tmp_path):
    """A cluster on the real servers, with nothing published. Its workers have no pool, and so start sooner."""
    with Cluster(apache_kafka.address, redis_server.url, tmp_path, processes=0) as cluster:
        yield cluster


@pytest.fixture
def live(apache_kafka, redis_server, tmp_path, toy_package):
    """A cluster on the real servers, as faults need, with the toy published."""
    with Cluster(apache_kafka.address, redis_server.url, tmp_path) as cluster:
        cluster.package = cluster.publish(toy_package).state.parameters
        yield cluster


@pytest.fixture
def gate(tmp_path):
    return toy.Gate(tmp_path / "gate")


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """The URL of an empty folder in a bucket."""
    if not S3Server.available:
        pytest.skip("needs rclone, as an S3 server")
    with S3Server(tmp_path / "s3") as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        yield "s3://bucket/packages"


@pytest.fixture
def promtool():
    return shutil.which("promtool") or pytest.skip("needs promtool")


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    os.environ["RANKSTREAM_CACHE"] = str(tmp_path_factory.mktemp("backtests"))


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or pytest.skip("needs chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=quiet) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Any script error fails the test."""
    errors = []
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        yield page
    assert not errors


@pytest.fixture
def package(toy_package):
    return Package(toy_package)


@pytest.fixture
def redis_store(redis_server):
    return RedisStore(redis_server.url, "rank")

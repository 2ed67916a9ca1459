"""Real servers on loopback, which a test can stop, pause and start again."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import redis
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=60, what=None):
    """The condition's first true value. The time limit is only there to end a test that has failed."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still waiting for {what() if callable(what) else what or condition}")
        time.sleep(0.03)
    return value


class Server:
    def __init__(self, folder, command, environment=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.log = folder / "server.log"
        self.process = None
        self._command, self._environment = command, os.environ | (environment or {})

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self._command, env=self._environment, stdout=log, stderr=log)
        try:
            wait_until(lambda: self.process.poll() is not None or self.answers(), 300, self.log.read_text)
            assert self.process.poll() is None, self.log.read_text()
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def paused(self):
        """It accepts connections, and answers nothing."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()


class RedisServer(Server):
    """It saves nothing, so a restart loses everything."""

    available = shutil.which("redis-server") is not None

    def __init__(self, folder, *options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, protocol=2)
        fixed = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--dir", str(folder)]
        super().__init__(folder, ["redis-server", *fixed, *options])

    def answers(self):
        try:
            return self.client.ping()
        except redis.RedisError:
            return False


class KafkaServer(Server):
    available = all(map(shutil.which, ("java", "mvn")))

    def __init__(self, folder, *properties, listener=None):
        port, controller = free_port(), free_port()
        self.address = f"127.0.0.1:{port}"
        environment = {"KAFKA_PORT": str(port), "KAFKA_CONTROLLER_PORT": str(controller), "KAFKA_DATA": str(folder)}
        if listener:
            properties += (f"listeners=PLAINTEXT://{self.address},CONTROLLER://127.0.0.1:{controller},{listener}",)
        super().__init__(folder, [ROOT / "scripts/kafka", *properties], environment)

    def admin(self):
        return AdminClient({"bootstrap.servers": self.address, "log_level": 0})

    def answers(self):
        try:
            return bool(self.admin().list_topics(timeout=0.5).brokers)
        except KafkaException:
            return False


class S3Server(Server):
    available = shutil.which("rclone") is not None

    def __init__(self, folder):
        (folder / "root/bucket").mkdir(parents=True)
        self.port = free_port()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "s3-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        options = ["--addr", f"127.0.0.1:{self.port}", "--auth-key", "tester,s3-secret"]
        super().__init__(folder, ["rclone", "serve", "s3", folder / "root", *options])

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

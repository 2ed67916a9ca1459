"""Real servers on loopback, which a test can stop, pause and start again."""

import itertools
import json
import os
import selectors
import shutil
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import redis
import requests
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

ROOT = Path(__file__).parents[2]
QUICK_CLEANER = ("log.cleaner.backoff.ms=200", "log.cleaner.dedupe.buffer.size=2000000")
"""A broker with these properties compacts a topic as soon as that may be."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=60, what=None, interval_s=0.03):
    """The condition's first true value. The time limit is only there to end a test that has failed."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still waiting for {what() if callable(what) else what or condition}")
        time.sleep(interval_s)
    return value


@contextmanager
def paused(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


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

    def paused(self):
        """It accepts connections, and answers nothing."""
        return paused(self.process)

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()


class RedisServer(Server):
    """It saves nothing, so a restart loses everything."""

    available = shutil.which("redis-server") is not None

    def __init__(self, folder, *options, dump=None, program="redis-server"):
        self._dump = dump
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, protocol=2)
        fixed = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--dir", str(folder)]
        self._snapshot = folder / "dump.rdb"
        super().__init__(folder, [program, *fixed, *options])

    def start(self):
        self._snapshot.unlink(missing_ok=True)  # A replica writes one all the same.
        if self._dump:
            self._snapshot.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._dump, self._snapshot)
        return super().start()

    def snapshot(self):
        """From now on, a restart goes back to this moment."""
        self.client.save()
        self._dump = shutil.copyfile(self._snapshot, self._snapshot.with_name("kept.rdb"))

    def answers(self):
        try:
            return self.client.ping()
        except redis.RedisError:
            return False


class KafkaServer(Server):
    available = all(map(shutil.which, ("java", "mvn")))

    def __init__(self, folder, *properties, listener=None, controller=None):
        port, controller = free_port(), controller or free_port()
        self.address, self.folder = f"127.0.0.1:{port}", folder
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


class KafkaCluster:
    """Three nodes, with Kafka's own defaults for replication."""

    def __init__(self, folder, *properties):
        controllers = {node: free_port() for node in (1, 2, 3)}
        voters = ",".join(f"{node}@127.0.0.1:{port}" for node, port in controllers.items())
        common = [f"controller.quorum.voters={voters}", "offsets.topic.replication.factor=3", *properties]
        common += ["transaction.state.log.replication.factor=3", "transaction.state.log.min.isr=2"]
        self.nodes = {
            node: KafkaServer(folder / f"node-{node}", f"node.id={node}", *common, controller=port)
            for node, port in controllers.items()
        }
        self.address = ",".join(server.address for server in self.nodes.values())

    def partitions(self, topic=None):
        topics = AdminClient({"bootstrap.servers": self.address, "log_level": 0}).list_topics(timeout=60).topics
        return [one for name, own in topics.items() if topic in (None, name) for one in own.partitions.values()]

    def await_replicas(self):
        wait_until(lambda: all(len(one.isrs) == len(one.replicas) for one in self.partitions()), 120)

    def __enter__(self):
        try:
            with ThreadPoolExecutor(3) as threads:  # None answers until a second one runs.
                list(threads.map(KafkaServer.start, self.nodes.values()))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for server in self.nodes.values():
            if server.process:
                server.stop()


class ReplicatedRedis:
    """A primary and a replica behind one address, as a hosted Redis has them. A failover keeps old connections."""

    def __init__(self, folder):
        self.primary, self.replica = (RedisServer(folder / name, "--repl-diskless-sync-delay", "0") for name in "ab")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"

    def fail_over(self):
        self._follow()
        self.primary.client.execute_command("FAILOVER")
        wait_until(lambda: self.replica.client.role()[0] == b"master")
        self.primary, self.replica = self.replica, self.primary

    def _follow(self):
        self.replica.client.replicaof("127.0.0.1", self.primary.port)
        wait_until(lambda: self.primary.client.info("replication").get("slave0", {}).get("state") == "online")

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._forward, args=(client,), daemon=True).start()

    def _forward(self, client):
        address, selector = ("127.0.0.1", self.primary.port), selectors.DefaultSelector()
        with suppress(OSError), client, selector, socket.create_connection(address) as server:
            for source, target in ((client, server), (server, client)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(source, selectors.EVENT_READ, target)
            while content := (ready := selector.select()[0][0]).fileobj.recv(2**16):
                ready.data.sendall(content)

    def __enter__(self):
        self.primary.start()
        self.replica.start()
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._listener.close()
        self.primary.stop()
        self.replica.stop()


class RedisCluster:
    """Three primaries. `primary` is the first, for faults, and has a replica that can take its place."""

    def __init__(self, folder):
        options = ["--cluster-enabled", "yes", "--cluster-node-timeout", "60000", "--repl-diskless-sync-delay", "0"]
        self.nodes = [RedisServer(folder / name, *options, "--cluster-port", str(free_port())) for name in "abcd"]
        self.primary, self.replica = self.nodes[0], self.nodes[3]
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in self.nodes)

    def fail_over(self):
        wait_until(lambda: self.replica.client.info("replication").get("master_link_status") == "up")
        wait_until(
            lambda: (
                _cluster(self.replica, "FAILOVER", "FORCE")
                and time.sleep(0.3) is None
                and self.replica.client.role()[0] == b"master"
            )
        )
        self.primary, self.replica = self.replica, self.primary

    def __enter__(self):
        for number, node in enumerate(self.nodes):
            node.start()
            _cluster(node, "SET-CONFIG-EPOCH", number + 1)
            if number < 3:
                _cluster(node, "ADDSLOTSRANGE", 16384 * number // 3, 16384 * (number + 1) // 3 - 1)
        for node, other in itertools.combinations(self.nodes, 2):
            _cluster(node, "MEET", "127.0.0.1", other.port, other.client.config_get("cluster-port")["cluster-port"])
        for node in self.nodes:
            wait_until(lambda node=node: node.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok")
        _cluster(self.replica, "REPLICATE", _cluster(self.primary, "MYID"))
        return self

    def __exit__(self, *exception):
        for node in self.nodes:
            node.stop()


def _cluster(node, *words):
    return node.client.execute_command("CLUSTER", *words)


class RedisSentinel:
    """A primary and a replica, with one Sentinel that has a password of its own."""

    def __init__(self, folder):
        self.primary, self.replica = (RedisServer(folder / name, "--repl-diskless-sync-delay", "0") for name in "ab")
        port, configuration = free_port(), folder / "sentinel.conf"
        lines = [
            f"port {port}",
            "bind 127.0.0.1",
            "requirepass watch",
            f"sentinel monitor main 127.0.0.1 {self.primary.port} 1",
        ]
        configuration.write_text("\n".join(lines) + "\n")
        self._sentinel = Server(folder / "sentinel", ["redis-server", configuration, "--sentinel"])
        self._client = redis.Redis("127.0.0.1", port, password="watch", protocol=2)
        self._sentinel.answers = lambda: self._succeeds("PING")
        self.url = f"redis+sentinel://127.0.0.1:{port}/main?sentinel_password=watch"

    def _succeeds(self, *command):
        with suppress(redis.RedisError):
            return self._client.execute_command(*command)
        return False

    def fail_over(self):
        """The old primary then dies."""
        wait_until(lambda: self._succeeds("SENTINEL", "FAILOVER", "main"))
        wait_until(self._is_promoted)
        self.primary.stop()
        self.primary, self.replica = self.replica, self.primary

    def _is_promoted(self):
        with suppress(redis.ConnectionError):  # Sentinel closes the replica's connections as it promotes it.
            return self.replica.client.role()[0] == b"master"
        return False

    def __enter__(self):
        self.primary.start()
        self.replica.start().client.replicaof("127.0.0.1", self.primary.port)
        wait_until(lambda: self.replica.client.info("replication")["master_link_status"] == "up")
        self._sentinel.start()
        return self

    def __exit__(self, *exception):
        for server in (self._sentinel, self.primary, self.replica):
            server.stop()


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


class RegistryServer(Server):
    """Apicurio Registry, through its implementation of Confluent's API."""

    def __init__(self, folder):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}/apis/ccompat/v6"
        super().__init__(folder, [ROOT / "scripts/registry"], {"REGISTRY_PORT": str(port)})

    def answers(self):
        return is_up(f"{self.url}/subjects")


class PrometheusServer(Server):
    """It scrapes one address four times a second."""

    def __init__(self, folder, target):
        self._address = f"127.0.0.1:{free_port()}"
        options = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}"]
        super().__init__(folder, ["prometheus", *options, f"--web.listen-address={self._address}"])
        job = {"job_name": "rankstream", "scrape_interval": "250ms", "static_configs": [{"targets": [target]}]}
        (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))

    def answers(self):
        return is_up(f"http://{self._address}/-/ready")

    def query(self, expression):
        reply = requests.get(f"http://{self._address}/api/v1/query", {"query": expression}).json()
        assert reply["status"] == "success", reply
        return reply["data"]["result"]


def is_up(url, **options):
    try:
        return requests.get(url, **options).ok
    except requests.ConnectionError:
        return False

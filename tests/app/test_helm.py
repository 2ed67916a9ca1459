"""The Helm chart, on a real API server, and its pods' commands, run natively with a read-only root."""

import base64
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs
import pytest
import requests
import yaml

from rankstream.stream.lifecycle import DRAIN_TIMEOUT_S
from tests.support import toy
from tests.support.http_client import HttpClient
from tests.support.servers import ROOT, Server, free_port, is_up, wait_until

pytestmark = pytest.mark.server

CHART = ROOT / "deploy/helm/rankstream"
VALUES = {
    "image": "example/ranker:1",
    "algorithm": str(toy.SOURCE),
    "secrets": ["rankstream"],
    "secretFiles": ["certificates"],
    "env": {"OTEL_SERVICE_NAME": "a: b"},
    "collect": {"enabled": True, "window": "1s", "every": "1s"},
    "retrain": {"enabled": True},
    "workers": {"autoscaling": {"enabled": True}},
}


@pytest.fixture
def helm(tmp_path):
    if not all(map(shutil.which, ("helm", "etcd", "kube-apiserver", "unshare"))):
        pytest.skip("needs helm, etcd and kube-apiserver")

    def call(*arguments, values=VALUES, ok=True):
        (tmp_path / "values.json").write_text(json.dumps(values))
        environment = os.environ | {"HOME": str(tmp_path), "KUBECONFIG": str(tmp_path / "kubeconfig")}
        command = ["helm", *arguments, CHART, "--values", tmp_path / "values.json"]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert (done.returncode == 0) == ok, done.stdout + done.stderr
        return done

    return call


@pytest.fixture
def api(helm, tmp_path):
    """A function that calls an API server, which `helm` uses too."""
    store, peer, port = (f"127.0.0.1:{free_port()}" for _ in range(3))
    urls = ["--listen-client-urls", f"http://{store}", "--advertise-client-urls", f"http://{store}"]
    etcd = Server(
        tmp_path / "etcd", ["etcd", "--data-dir", tmp_path / "data", "--listen-peer-urls", f"http://{peer}", *urls]
    )
    etcd.answers = lambda: is_up(f"http://{store}/health")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificates/apiserver.crt"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (tmp_path / "tokens.csv").write_text("secret,admin,1,system:masters\n")
    options = {
        "etcd-servers": f"http://{store}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port.partition(":")[2],
        "cert-dir": certificate.parent,
        "token-auth-file": tmp_path / "tokens.csv",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-account-issuer": "tests",
        "service-cluster-ip-range": "10.0.0.0/24",
        "disable-admission-plugins": "ServiceAccount",  # Its default account comes from a controller.
    }
    server = Server(tmp_path / "api", ["kube-apiserver", *(f"--{name}={value}" for name, value in options.items())])
    access = {"headers": {"Authorization": "Bearer secret"}, "verify": str(certificate)}
    server.answers = lambda: certificate.exists() and is_up(f"https://{port}/readyz", **access)
    kubeconfig = {
        "clusters": [
            {"name": "c", "cluster": {"server": f"https://{port}", "certificate-authority": str(certificate)}}
        ],
        "users": [{"name": "u", "user": {"token": "secret"}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u", "namespace": "shop"}}],
        "current-context": "x",
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))

    def call(path, body=None):
        reply = requests.request("POST" if body else "GET", f"https://{port}/{path}", json=body, **access)
        assert reply.ok, reply.text
        return reply.json()

    with etcd, server:
        yield call


class Pod(Server):
    """A pod's command, with a folder for each volume. All else is read-only, and it has no capability."""

    def __init__(self, api, spec, folder):
        (container,), mounts = spec["containers"], {}
        for mount in container["volumeMounts"]:
            (volume,) = (volume for volume in spec["volumes"] if volume["name"] == mount["name"])
            shared = "persistentVolumeClaim" in volume
            mounts[mount["mountPath"]] = path = folder / ("data" if shared else f"{container['name']}/{mount['name']}")
            path.mkdir(parents=True, exist_ok=True)
            if "configMap" in volume:
                for name, text in api(f"api/v1/namespaces/shop/configmaps/{volume['configMap']['name']}")[
                    "data"
                ].items():
                    (path / name).write_text(text)

        def moved(text):
            mount = next((mount for mount in mounts if text in (mount, f"{mount}/rankstream.toml")), None)
            return text.replace(mount, str(mounts[mount])) if mount else text.replace("0.0.0.0", "127.0.0.1")

        environment = {entry["name"]: moved(entry["value"]) for entry in container["env"]}
        for source in container["envFrom"]:
            secret = api(f"api/v1/namespaces/shop/secrets/{source['secretRef']['name']}")["data"]
            environment |= {name: base64.b64decode(value).decode() for name, value in secret.items()}
        environment |= {"TMPDIR": environment["HOME"], "XDG_CACHE_HOME": f"{environment['HOME']}/.cache"}
        # With this copy the test need not wait for the kernels to compile.
        kernels = platformdirs.user_cache_path("rankstream") / "checked-kernels"
        shutil.copytree(kernels, mounts["/tmp"] / ".cache/rankstream" / kernels.name)
        program, *arguments = map(moved, container["command"])
        writable = [mounts["/tmp"], *([mounts["/data"]] if "/data" in mounts else []), folder / "packages"]
        binds = [shlex.join(["mount", "--bind", str(path), str(path)]) for path in writable]
        command = shlex.join(
            ["setpriv", "--bounding-set=-all", str(Path(sys.executable).with_name(program)), *arguments]
        )
        script = " && ".join([*binds, "mount -o remount,ro,bind /", f"! touch {ROOT}/written", f"exec {command}"])
        super().__init__(
            folder / container["name"], ["unshare", "--map-root-user", "--mount", "sh", "-c", script], environment
        )

    def answers(self):
        return True


def test_the_chart_installs_and_its_pods_serve_collect_and_retrain(helm, api, live, tmp_path):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    api("api/v1/namespaces", {"metadata": {"name": "shop", "labels": labels}})
    secret = {"RANKSTREAM_REDIS": live.settings.redis, "RANKSTREAM_HTTP_TOKEN": "t"}
    api("api/v1/namespaces/shop/secrets", {"metadata": {"name": "rankstream"}, "stringData": secret})
    config = {name: getattr(live.settings, name) for name in ("brokers", "packages", "prefix")}
    config |= {
        "serve": {"processes": 1},
        "retrain": {"set": ["model.iterations=5"], "processes": 1},
        "kafka": {"linger.ms": 1},
    }
    values = VALUES | {"config": config, "workers": VALUES["workers"] | {"port": (port := free_port())}}
    helm("lint", "--strict", values=values)
    assert not helm("install", "shop", values=values).stderr

    def spec_of(path):
        return api(f"apis/{path.replace('NS', 'namespaces/shop')}")["spec"]

    specs = [spec_of(f"apps/v1/NS/deployments/shop-{name}")["template"]["spec"] for name in ("workers", "collect")]
    specs.append(spec_of("batch/v1/NS/cronjobs/shop-retrain")["jobTemplate"]["spec"]["template"]["spec"])
    for spec in specs:  # The namespace refuses a pod that may be root.
        api("api/v1/namespaces/shop/pods?dryRun=All", {"metadata": {"name": "probe"}, "spec": spec})
        assert spec["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    assert (
        spec_of("policy/v1/NS/poddisruptionbudgets/shop-workers")["selector"]
        == spec_of("apps/v1/NS/deployments/shop-workers")["selector"]
    )
    (container,) = specs[0]["containers"]
    delay_s = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert specs[0]["terminationGracePeriodSeconds"] > delay_s + DRAIN_TIMEOUT_S

    (worker, collector, retrainer), http = (Pod(api, spec, tmp_path) for spec in specs), HttpClient(port)
    with worker:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            wait_until(
                lambda probe=probe: is_up(http.url + container[probe]["httpGet"]["path"]), what=worker.log.read_text
            )
        assert http.post("/rank", toy.request(0), headers={"Authorization": "Bearer t"}).json()["status"] == "ok"
        assert live.ask(toy.request(1))[0]["status"] == "ok"
        (metric,) = spec_of("autoscaling/v2/NS/horizontalpodautoscalers/shop-workers")["metrics"]
        assert f"\n{metric['pods']['metric']['name']}{{" in http.get("/metrics").text
        with collector:
            wait_until(lambda: list(tmp_path.glob("data/examples/*/part-*")), what=collector.log.read_text)
            collector.process.terminate()
            assert collector.process.wait(60) == 0
        shutil.rmtree(tmp_path / "data/examples")
        toy.write_data(tmp_path / "data", map(toy.example, range(200, 500)))
        with retrainer:
            retrainer.process.wait(300)
        assert "ndcg" in retrainer.log.read_text(), retrainer.log.read_text()
        assert "Read-only" not in retrainer.log.read_text().partition("\n")[2]
        worker.process.terminate()
        assert worker.process.wait(60) == 0


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": ""}, "set `image`"),
        ({"workers": {"replica": 3}}, "replica"),
        ({"collect": {"enabled": False}}, "collect.enabled"),
        ({"config": {"kafka": {"sasl.password": "x"}}}, "put that in a Secret"),
        ({"config": {"kafka": {"sasl": {"password": "x"}}}}, "put that in a Secret"),
        ({"config": {"redis": "redis://:x@redis"}}, "put that in a Secret"),
    ],
)
def test_a_mistake_in_the_values_is_named(helm, values, cause):
    assert cause in helm("template", values=VALUES | values, ok=False).stderr


def test_the_defaults_are_workers_alone(helm):
    rendered = helm("template", values={"image": "i", "algorithm": "a.py"}).stdout
    kinds = sorted(manifest["kind"] for manifest in yaml.safe_load_all(rendered))
    assert kinds == ["ConfigMap", "Deployment", "PodDisruptionBudget", "Service"]

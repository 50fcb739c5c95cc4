"""The files in deploy/, as far as they can be checked with no Docker engine and no Kubernetes."""

import json
import os
import re
import subprocess

import yaml

import moray
from moray_coordinator.settings import ServerSettings
from tests.coordinator.harness import Harness
from tests.end_to_end.hosts import ROOT, find_compose, network_of, terminate
from tests.end_to_end.watching import Stream, status_of, wait_for_event

ON_CPU = ("-f", "docker-compose.yml", "-f", "deploy/compose.cpu.yml")


def services(*flags, **variables):
    command = [*find_compose(), "--env-file", os.devnull, *flags, "config", "--format", "json"]
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ} | variables
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def published(services):
    return sorted(
        (port["host_ip"], port["published"]) for each in services.values() for port in each.get("ports", [])
    )


def test_every_variant_is_valid_and_publishes_on_loopback():
    two_ports = [("127.0.0.1", "50051"), ("127.0.0.1", "8000")]
    on_gpu, on_cpu = services(TP="2"), services(*ON_CPU)
    assert published(on_gpu) == published(on_cpu) == two_ports
    assert on_gpu["head"]["environment"]["MORAY_TENSOR_PARALLEL_SIZE"] == "2"
    assert on_gpu["worker"]["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    assert "deploy" not in on_cpu["worker"]
    assert published(services(BIND="0.0.0.0", HTTP_PORT="80")) == [("0.0.0.0", "50051"), ("0.0.0.0", "80")]
    for variant in ((), ON_CPU):
        monitored = services(*variant, "--profile", "monitoring")
        assert published(monitored) == [("127.0.0.1", "3000"), *two_ports]
        for volume in monitored["grafana"]["volumes"] + monitored["prometheus"]["volumes"]:
            assert volume["type"] == "volume" or os.path.isfile(volume["source"])


def test_one_service_builds_the_image_and_both_get_the_env_file(tmp_path):
    (tmp_path / ".env").write_text("NCCL_DEBUG=INFO\n")
    for variant in (ON_CPU[:2], ON_CPU):
        config = services(*variant, "--project-directory", tmp_path)
        assert [name for name, service in config.items() if "build" in service] == ["worker"]
        assert config["head"]["image"] == config["worker"]["image"]
        assert [service["environment"]["NCCL_DEBUG"] for service in config.values()] == ["INFO"] * 2
        assert config["head"]["environment"]["MORAY_PUBLISHED_HOST"] == config["head"]["ports"][0]["host_ip"]


def test_the_compose_files_own_commands_serve_and_drain(folder, tmp_path, check_greedy):
    model = f"/srv/moray/checkpoints/{folder.name}"
    config = services(*ON_CPU, MODEL=model, TP="2", CHECKPOINTS=str(folder.parent), MORAY_API_KEY="k3y")
    from_image = dict(
        re.findall(r"^ENV (\w+)=([^$\n]+)$", (ROOT / "deploy/Dockerfile").read_text(), re.MULTILINE)
    )
    volumes = {name: {} for name in config}
    for name, service in config.items():
        for volume in service["volumes"]:
            source = volumes[name][volume["target"]] = tmp_path / volume["source"]  # A bind's is absolute.
            source.mkdir(exist_ok=True)

    with network_of(*config, volumes=volumes) as hosts:
        hosts = {host.name: host for host in hosts}

        def run(name, command):
            return hosts[name].start(command, from_image | config[name]["environment"])

        def is_healthy(name):
            return run(name, config[name]["healthcheck"]["test"][1:]).wait(120) == 0

        assert not is_healthy("worker") and not is_healthy("head")
        worker, head = (run(name, config[name]["command"]) for name in ("worker", "head"))
        wait_for_event(head, head.log, "serving")
        assert is_healthy("worker") and is_healthy("head")

        address = hosts["worker"].publish("head", 50051)
        [replica] = status_of(address, "k3y").replicas
        assert [rank.node for rank in replica.ranks] == [hosts["worker"].address] * 2
        with moray.Client(address, timeout=300, api_key="k3y") as client:
            stream = Stream(client, [7, 8, 9], 40)
            assert terminate(head) == 0
            check_greedy([7, 8, 9], stream.finish(), 40)
        assert terminate(worker) == 0
        assert "draining" in head.log.read_text()


def test_the_dashboard_reads_only_series_that_exist(folder):
    with Harness(folder) as server:
        server.client.model_info()
        series = set(re.findall(r"^[\w:]+", server.coordinator.metrics.render().decode(), re.MULTILINE))
    panels = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    assert set() < set(re.findall(r"\w+:\w+", queries)) <= series


def test_the_kuberay_example_names_real_settings():
    cluster, claim, budget, service = yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text())
    [head] = cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"]
    given = {
        each["name"]: each.get("value", "x") for each in head["env"] if each["name"].startswith("MORAY_")
    }
    settings = ServerSettings(**{name.removeprefix("MORAY_").lower(): value for name, value in given.items()})
    [workers] = cluster["spec"]["workerGroupSpecs"]
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert workers["replicas"] * limits["nvidia.com/gpu"] == settings.ranks
    pods = cluster["spec"]["headGroupSpec"]["template"], workers["template"]
    selectors = service["spec"]["selector"], budget["spec"]["selector"]["matchLabels"]
    for pod, selector in zip(pods, selectors, strict=True):
        assert pod["metadata"]["labels"] == selector
        assert pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]

import json
from pathlib import Path

import pytest
import yaml

from tests.deploy.image import dockerfile
from tests.deploy.programs import DEPLOY, output

pytestmark = pytest.mark.slow


def services(*files):
    """As Compose itself checks and merges them, which needs no engine."""
    flags = [f"--file={DEPLOY / name}" for name in files]
    return json.loads(output("docker-compose", *flags, "config", "--format=json"))["services"]


def test_the_service_gets_a_gpu_unless_the_cpu_file_is_added():
    gpu = services("compose.yaml")["fuseline"]
    cpu = services("compose.yaml", "compose.cpu.yaml")["fuseline"]
    assert gpu["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert "deploy" not in cpu
    assert (gpu["build"]["target"], cpu["build"]["target"]) == ("gpu", "cpu")


def test_both_ports_of_the_image_are_published():
    image, ports = dockerfile.config("gpu"), services("compose.yaml")["fuseline"]["ports"]
    assert [port["target"] for port in ports] == [image.port, image.grpc_port]


def test_the_models_come_from_the_shell(monkeypatch):
    monkeypatch.setenv("FUSELINE_MODEL", models := "a=hf://org/repo?pooling=mean&precision=int8")
    assert services("compose.yaml")["fuseline"]["environment"]["FUSELINE_MODEL"] == models


def test_ports_are_on_loopback_and_mounted_folders_exist():
    for service in services("compose.yaml").values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        for volume in service["volumes"]:
            assert volume["type"] == "volume" or Path(volume["source"]).is_dir()


def test_grafana_finds_prometheus_and_prometheus_finds_the_service():
    addresses = {
        name: f"{name}:{service['ports'][0]['target']}"
        for name, service in services("compose.yaml").items()
    }
    (job,) = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    sources = DEPLOY / "grafana/provisioning/datasources/prometheus.yml"
    (source,) = yaml.safe_load(sources.read_text())["datasources"]
    assert source["url"] == f"http://{addresses['prometheus']}"
    assert job["static_configs"][0]["targets"] == [addresses["fuseline"]]
    assert addresses["fuseline"] == f"fuseline:{dockerfile.config('gpu').port}"

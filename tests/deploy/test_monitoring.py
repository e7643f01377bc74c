"""The alerts and the dashboard, in a real Prometheus that scrapes a service having a bad day."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from string import Template

import httpx
import pytest
import yaml

from tests import decoders, text_models
from tests.deploy.programs import DEPLOY, free_ports, output, started
from tests.service.harness import (
    COUNTER,
    FOR_EVER,
    ROOT,
    SHORT_COUNT,
    encoder,
    eventually,
    expect,
    running,
    tokens,
)

pytestmark = pytest.mark.slow

RULES = DEPLOY / "prometheus/alerts.yml"
RULE_CASES = Path(__file__).with_name("alert_cases.yml")
ALERTS = set(re.findall(r"alert: (\w+)", RULES.read_text()))
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/fuseline.json").read_text())
GRAFANA_VARIABLES = {"job": "fuseline", "model": ".*", "__rate_interval": "10m"}


class Prometheus:
    def __init__(self, client):
        self.client = client

    def get(self, path, **query):
        return expect(self.client.get(f"/api/v1/{path}", params=query), 200)["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]


@contextmanager
def scraping(service, folder):
    """With the configuration that we ship, but for the address and the pace."""
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(RULES.with_name(name)) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [service.http.base_url.netloc.decode()]}
    ]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = (
        "prometheus",
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'series'}",
        f"--web.listen-address={address}",
    )
    with (
        httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as client,
        started(command, folder / "prometheus.log", client, "/-/ready"),
    ):
        yield Prometheus(client)


def send_traffic(service):
    """It ends with one run-time fallback, so a scrape that has seen that has seen it all."""

    def overload():
        with ThreadPoolExecutor() as pool:
            crowd = pool.map(lambda _: service.infer("counter", FOR_EVER), range(5))
            return {response.status_code for response in crowd}

    eventually(lambda: overload() >= {429, 504})
    expect(service.http.post("/embed", json={"inputs": "fox den"}), 200)
    expect(service.http.post("/v1/completions", json={"prompt": "a", "ignore_eos": True}), 200)
    batch = tokens([6, 2])
    service.answer("encoder", batch)
    # One mask for all rows breaks an assumption of the plan.
    service.answer("encoder", {**batch, "attention_mask": batch["attention_mask"][:1]})


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    faults = {
        "PYTHONPATH": str(ROOT / "tests/service/sabotage"),
        "KERNEL_FAULT": "wrong",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with (
        running(folder, "--device", "auto", environment=faults) as service,
        scraping(service, folder) as server,
    ):
        service.serve("counter", COUNTER, samples=[SHORT_COUNT])
        for worker in service.children():
            worker.kill()
        limits = {"max_queue": 1, "timeout_ms": 1500}
        expect(service.http.patch("/models/counter", json=limits), 200)
        service.serve("encoder", encoder())
        text_folder = text_models.export(folder / "embedder", text_models.encoder())
        expect(text_models.upload_folder(service, "embedder", text_folder), 201)
        chat_folder = decoders.export(folder / "chat", decoders.load())
        expect(text_models.upload_folder(service, "chat", chat_folder), 201)
        expect(service.upload("encoder", b"not a model", wait=False), 202)
        eventually(lambda: service.infer("counter", {"steps": 1}).is_success)
        # A rate needs a series to grow between two scrapes.
        for rounds in (1, 2):
            send_traffic(service)
            eventually(lambda n=rounds: server.values(f"fuseline_runtime_fallbacks_total == {n}"))
        yield server


def test_each_alert_fires_when_it_should_and_only_then():
    output("promtool", "check", "config", "--lint-fatal", RULES.with_name("prometheus.yml"))
    output("promtool", "test", "rules", RULE_CASES)
    assert set(re.findall(r'alertname="(\w+)"', RULE_CASES.read_text())) == ALERTS


def test_the_real_faults_raise_their_alerts(prometheus):
    def raised():
        return {
            (alert["labels"]["alertname"], alert["labels"].get("model"))
            for alert in prometheus.get("alerts")["alerts"]
        }

    expected = {
        ("FuselineUnexpectedFallback", "encoder"),
        ("FuselineRuntimeFallbacksRising", "encoder"),
        ("FuselineVersionFailed", "encoder"),
        ("FuselineWorkerRestarts", "counter"),
        ("FuselineQueueFull", "counter"),
        ("FuselineSlowRequests", "counter"),
    }
    eventually(lambda: raised() >= expected)
    (gpus,) = prometheus.values("fuseline_host_gpus")
    assert (("FuselineGpuNotUsed", None) in raised()) == (gpus > 0)
    for alert in prometheus.get("alerts")["alerts"]:
        assert not re.search(r"<no value>|error expanding|  ", alert["annotations"]["summary"])


@pytest.mark.parametrize("panel", DASHBOARD["panels"], ids=lambda panel: panel["title"])
def test_every_query_of_the_dashboard_gives_data(prometheus, panel):
    assert panel["targets"]
    for target in panel["targets"]:
        query = Template(target["expr"]).substitute(GRAFANA_VARIABLES)
        eventually(lambda query=query: any(map(math.isfinite, prometheus.values(query))))
        legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        for series in prometheus.get("query", query=query)["result"]:
            assert legend <= series["metric"].keys()


def test_the_dashboards_menus_list_the_job_and_the_models(prometheus):
    menus = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            query = Template(variable["query"]).substitute(GRAFANA_VARIABLES)
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
            menus[variable["name"]] = prometheus.get(f"label/{label}/values", **{"match[]": series})
    assert menus == {"job": ["fuseline"], "model": ["chat", "counter", "embedder", "encoder"]}

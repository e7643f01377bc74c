import json
import subprocess
from functools import cache
from pathlib import Path

import pytest
import yaml

from fuseline_service.settings import Settings
from tests.deploy.image import dockerfile
from tests.deploy.kubernetes import api_server
from tests.deploy.programs import DEPLOY, need, output
from tests.service.harness import eventually, expect

pytestmark = pytest.mark.slow

CHART = DEPLOY / "helm/fuseline"
REQUIRED = {"image": {"repository": "registry.example/fuseline"}, "keys": {"secret": "keys"}}
S3 = {"url": "s3://bucket/prefix"}
ALWAYS = {"Deployment", "Service", "ServiceAccount"}
# Values, and the kinds that they add.
CASES = {
    "alone": ({}, {"PersistentVolumeClaim"}),
    "s3": (
        {
            "replicas": 3,
            "keys": {"secret": "keys", "guardInference": True},
            "gpu": {"count": 2},
            "models": {"a": "hf://org/repo?pooling=mean&precision=int8", "b": "/store/my model"},
            "hub": {"secret": "hub"},
            "modelRepositoryClaim": "triton",
            "store": {**S3, "region": "r", "endpoint": "http://s3:8333", "credentialsSecret": "s3"},
            "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
            "env": {"FUSELINE_MAX_UPLOAD_BYTES": 8_000_000_000},
        },
        {"PodDisruptionBudget", "ServiceMonitor"},
    ),
    "autoscaled": (
        {
            "image": {**REQUIRED["image"], "tag": "1.2", "pullSecrets": ["registry"]},
            "store": S3,
            "autoscaling": {"enabled": True, "queueDepth": 4},
            "disruptionBudget": {"maxUnavailable": "25%"},
            "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1},
            "service": {"type": "LoadBalancer", "port": 80, "annotations": {"a": "b"}},
            "serviceAccount": {"annotations": {"role": "models"}},
            "serviceMonitor": {"enabled": True},
            "podAnnotations": {"a": "b"},
            "runtimeClassName": "nvidia",
            "nodeSelector": {"pool": "gpu"},
            "tolerations": [{"key": "spot", "operator": "Exists"}],
        },
        {"HorizontalPodAutoscaler", "PodDisruptionBudget", "ServiceMonitor"},
    ),
    "cpu-folder": (
        {"gpu": {"count": 0}, "replicas": 2, "store": {"claim": "models"}, "resources": None},
        {"PodDisruptionBudget"},
    ),
}


def helm(*arguments, values):
    return output("helm", *arguments, CHART, "--values=-", input=json.dumps(REQUIRED | values))


@cache
def rendered(case):
    text = helm("template", f"--namespace={case}", "fuseline", values=CASES[case][0])
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(text)}


def pod(case):
    template = rendered(case)["Deployment"]["spec"]["template"]
    metadata = template["metadata"] | {"name": "replica", "namespace": case}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def container(case):
    return pod(case)["spec"]["containers"][0]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("cluster")) as server:
        definition = Path(__file__).with_name("service_monitor.yml").read_text()
        expect(server.create(yaml.safe_load(definition)), 201)
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
        expect(server.create(runtime | {"metadata": {"name": "nvidia"}}), 201)
        level = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        for name in (*CASES, "installed"):
            metadata = {"name": name, "labels": level}
            space = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
            expect(server.create(space), 201)
        monitors = "monitoring.coreos.com/v1", "ServiceMonitor", "installed"
        eventually(lambda: server.listed(*monitors).is_success)
        yield server


@pytest.mark.parametrize("case", CASES)
def test_the_chart_lints_and_a_restricted_namespace_takes_all_that_it_renders(cluster, case):
    values, kinds = CASES[case]
    helm("lint", "--strict", values=values)
    assert rendered(case).keys() == ALWAYS | kinds
    # Pod Security only warns of a Deployment, so its pod is made too.
    for manifest in (*rendered(case).values(), pod(case)):
        response = cluster.create(manifest)
        expect(response, 201)
        assert "warning" not in response.headers


def test_the_service_leads_to_both_ports_of_the_image():
    image = dockerfile.config("gpu")
    named = {port["name"]: port["containerPort"] for port in container("alone")["ports"]}
    ports = rendered("alone")["Service"]["spec"]["ports"]
    assert {port["port"]: named[port["targetPort"]] for port in ports} == {
        8000: image.port,
        8001: image.grpc_port,
    }


def test_a_model_repository_is_mounted_read_only_where_the_service_looks():
    variables = {each["name"]: each.get("value") for each in container("s3")["env"]}
    mount = {
        "name": "models",
        "mountPath": variables["FUSELINE_MODEL_REPOSITORY"],
        "readOnly": True,
    }
    assert mount in container("s3")["volumeMounts"]


def test_the_cluster_does_refuse_a_misspelt_field_and_a_pod_without_a_security_context(cluster):
    good = pod("alone") | {"metadata": {"name": "bad", "namespace": "installed"}}
    account = {"apiVersion": "v1", "kind": "ServiceAccount"}
    expect(cluster.create(account | {"metadata": {"name": "bad", "namespace": "installed"}}), 201)
    for change, status, words in (
        ({"nodeSelektor": {}}, 400, "unknown field"),
        ({"securityContext": {}}, 403, "violates PodSecurity"),
    ):
        spec = good["spec"] | {"serviceAccountName": "bad"} | change
        assert words in expect(cluster.create(good | {"spec": spec}), status)["message"]


def test_a_release_grows_into_replicas_and_its_claim_outlives_it(cluster):
    release = f"--kubeconfig={cluster.kubeconfig}", "--namespace=installed", "models"
    for case in ("alone", "s3"):
        helm("upgrade", "--install", *release, values=CASES[case][0])
    (deployment,) = cluster.listed("apps/v1", "Deployment", "installed").json()["items"]
    assert deployment["spec"]["replicas"] == 3
    output("helm", "uninstall", *release)
    (claim,) = cluster.listed("v1", "PersistentVolumeClaim", "installed").json()["items"]
    assert "deletionTimestamp" not in claim["metadata"]


@pytest.mark.parametrize(
    ("case", "device", "cards", "store"),
    [
        ("alone", "cuda:0", 1, None),
        ("s3", "cuda:0,cuda:1", 2, S3["url"]),
        ("cpu-folder", "cpu", None, "/store"),
    ],
)
def test_the_service_understands_the_pods_variables(monkeypatch, case, device, cards, store):
    for variable in container(case)["env"]:
        name = variable["name"]
        is_a_setting = name[len("FUSELINE_") :].lower() in Settings.model_fields
        assert is_a_setting or name.startswith("AWS_") or name == "HF_TOKEN"
        monkeypatch.setenv(
            name, variable.get("value") or variable["valueFrom"]["secretKeyRef"]["key"]
        )
    settings = Settings.read()
    assert (settings.device, settings.store) == (device, store)
    assert settings.admin_key.get_secret_value() == "admin-key"
    assert container(case)["resources"].get("limits", {}).get("nvidia.com/gpu") == cards


def test_the_pod_fits_the_image():
    image, security = dockerfile.config("gpu"), pod("alone")["spec"]["securityContext"]
    ports = [image.port, image.grpc_port]
    assert f"{security['runAsUser']}:{security['runAsGroup']}" == image.user
    assert [port["containerPort"] for port in container("alone")["ports"]] == ports
    assert [mount["mountPath"] for mount in container("alone")["volumeMounts"]] == [image.volume]


def test_prometheus_is_given_the_key_that_guards_the_metrics():
    variables = {variable["name"]: variable for variable in container("s3")["env"]}
    (endpoint,) = rendered("s3")["ServiceMonitor"]["spec"]["endpoints"]
    key = variables["FUSELINE_INFER_KEY"]["valueFrom"]["secretKeyRef"]
    assert endpoint["authorization"]["credentials"] == key


SCALED = {"store": S3, "autoscaling": {"enabled": True}}


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"image": {}}, "image.repository"),
        ({"keys": {}}, "keys.secret"),
        ({"replicas": 2}, "set store.url or store.claim"),
        ({"autoscaling": {"enabled": True}}, "set store.url or store.claim"),
        ({"store": {**S3, "claim": "models"}}, "not both"),
        ({"store": {"url": "/models"}}, "/store/url"),
        ({"store": {"credentialsSecret": "s3"}}, "need store.url"),
        (SCALED | {"autoscaling": {"enabled": True, "minReplicas": 9}}, "is over"),
        (SCALED | {"autoscaling": {"enabled": True, "cpuPercent": 0}}, "autoscaling.queueDepth"),
        (SCALED | {"resources": None}, "resources.requests.cpu"),
        ({"rollingUpdate": {"maxSurge": 0}}, "both be 0"),
        ({"disruptionBudget": {"maxUnavailable": 0}}, "/disruptionBudget/maxUnavailable"),
        ({"resources": {"limits": {"nvidia.com/gpu": 2}}}, "gpu.count"),
        ({"env": {"FUSELINE_ADMIN_KEY": "in-the-open"}}, "keys.secret"),
        ({"replicaCount": 2}, "replicaCount"),
    ],
)
def test_values_that_cannot_work_are_refused_with_the_reason(values, words):
    command = need("helm"), "template", CHART, "--values=-"
    given = json.dumps(REQUIRED | values)
    result = subprocess.run(command, input=given, capture_output=True, text=True)
    assert result.returncode == 1
    assert words in result.stderr


def test_the_service_reads_each_of_the_charts_models():
    (given,) = (each for each in container("s3")["env"] if each["name"] == "FUSELINE_MODEL")
    models = CASES["s3"][0]["models"]
    assert Settings(model=given["value"]).model == tuple(map("=".join, models.items()))

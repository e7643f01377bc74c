"""A real Kubernetes API server on loopback. It checks and keeps objects, and runs none of them."""

import json
import secrets
import ssl
from contextlib import contextmanager

import httpx

from tests.deploy.programs import free_ports, output, started


class Cluster:
    def __init__(self, client, kubeconfig):
        self.client, self.kubeconfig = client, kubeconfig

    def _collection(self, version, kind, namespace):
        group = "/api/v1" if version == "v1" else f"/apis/{version}"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{group}{scope}/{kind.lower()}{'es' if kind.endswith('s') else 's'}"

    def create(self, manifest):
        """An unknown field is an error, where by default it would be dropped."""
        place = manifest["apiVersion"], manifest["kind"], manifest["metadata"].get("namespace")
        strictly = {"fieldValidation": "Strict"}
        return self.client.post(self._collection(*place), json=manifest, params=strictly)

    def listed(self, version, kind, namespace):
        return self.client.get(self._collection(version, kind, namespace))


@contextmanager
def _etcd(folder):
    clients, peers = (f"http://127.0.0.1:{port}" for port in free_ports(2))
    command = (
        "etcd",
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    )
    with (
        httpx.Client(base_url=clients, trust_env=False) as client,
        started(command, folder / "etcd.log", client, "/health"),
    ):
        yield clients


@contextmanager
def api_server(folder):
    key, certificate, tokens = folder / "key.pem", folder / "certificate.pem", folder / "tokens.csv"
    output(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate),
    )
    token = secrets.token_hex()
    tokens.write_text(f"{token},admin,admin,system:masters\n")
    with _etcd(folder) as etcd:
        (port,) = free_ports(1)
        url = f"https://127.0.0.1:{port}"
        flags = {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",  # it would refuse to publish a loopback address
            "secure-port": port,
            "tls-cert-file": certificate,
            "tls-private-key-file": key,
            "token-auth-file": tokens,
            "authorization-mode": "RBAC",
            "service-account-issuer": url,
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.0.0.0/24",
        }
        command = ["kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())]
        client = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=certificate),
            timeout=60,
            trust_env=False,
        )
        with client, started(command, folder / "apiserver.log", client, "/readyz"):
            yield Cluster(client, _kubeconfig(folder, url, certificate, token))


def _kubeconfig(folder, url, certificate, token):
    server = {"server": url, "certificate-authority": str(certificate)}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    path = folder / "kubeconfig"
    path.touch(0o600)
    path.write_text(json.dumps(config))
    return path

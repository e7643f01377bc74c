"""A real S3 server on loopback: SeaweedFS, with credentials of its own and no telemetry."""

import json
from contextlib import contextmanager
from typing import NamedTuple

import httpx
import psutil
from obstore.exceptions import GenericError
from obstore.store import S3Store

from tests.deploy.programs import free_ports, started
from tests.service.harness import eventually

BUCKET = "models"
_KEY, _SECRET = "fuseline-test", "not-a-secret"


class S3(NamedTuple):
    environment: dict[str, str]
    process: psutil.Process
    bucket: S3Store


def credentials(port):
    """With these, no client asks an instance's metadata service for any."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_REGION": "us-east-1",
    }


@contextmanager
def seaweed(folder):
    identity = {"name": "test", "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}]}
    config = folder / "s3.json"
    config.write_text(json.dumps({"identities": [{**identity, "actions": ["Admin"]}]}))
    parts = ("s3", "filer", "master", "volume")
    names = [f"{part}.{port}" for part in parts for port in ("port", "port.grpc")]
    flags = dict(zip(names, free_ports(len(names)), strict=True)) | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 32,
        "volume.minFreeSpace": "0",
        "s3": "true",
        "s3.config": config,
        "s3.iam": "false",
        "s3.port.iceberg": 0,
    }
    command = ["weed", f"-logdir={folder}", "server", *(f"-{k}={v}" for k, v in flags.items())]
    environment = credentials(flags["s3.port"])
    endpoint = environment["AWS_ENDPOINT_URL"]
    with (
        httpx.Client(base_url=endpoint, trust_env=False) as client,
        started(command, folder / "weed.log", client, "/healthz") as process,
    ):
        bucket = S3Store(
            BUCKET,
            endpoint=endpoint,
            access_key_id=_KEY,
            secret_access_key=_SECRET,
            client_options={"allow_http": True},
        )

        def takes_writes():  # the first also makes the bucket
            try:
                return bucket.put("first", b"write")
            except GenericError:
                return False

        eventually(takes_writes)
        server = psutil.Process(process.pid)
        assert {each.laddr.ip for each in server.net_connections()} == {"127.0.0.1"}
        yield S3(environment, server, bucket)

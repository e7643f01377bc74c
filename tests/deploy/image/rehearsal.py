"""Both images, built and run with no engine. `make test-image` runs this, as root; CI does not."""

import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import httpx
import psutil
import pytest

from tests.deploy.image import dockerfile
from tests.deploy.image.chroot import built, container
from tests.deploy.programs import free_ports, need, started
from tests.service.harness import Service, encoder, error_against_source, eventually, tokens
from tests.service.triton_grpc import connect

USER = 10001
KEY = "rehearsal-key"


@pytest.fixture(autouse=True, scope="module")
def _tools():
    assert os.geteuid() == 0, "mounts and chroot need root"
    need("debootstrap")


@pytest.fixture
def volume(tmp_path):
    """Empty, as a bind mount or a pod's volume is. Docker would copy /data into a named one."""
    folder = tmp_path / "data"
    folder.mkdir()
    shutil.chown(folder, USER, USER)
    return folder


def run(target, volume, *command, **environment):
    command = [*container(target, volume, **environment), *command]
    return subprocess.run(command, capture_output=True, text=True, timeout=900)


@contextmanager
def serving(volume, port):
    config = dockerfile.config("cpu")
    given = {"FUSELINE_HOST": "127.0.0.1", "FUSELINE_PORT": port, "FUSELINE_ADMIN_KEY": KEY}
    given["FUSELINE_GRPC_PORT"] = 0
    command = [*container("cpu", volume, **given), *config.entrypoint, *config.command]
    headers, log = {"Authorization": f"Bearer {KEY}"}, volume.parent / "service.log"
    with (
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=900) as client,
        started(command, log, client, "/readyz") as process,
    ):
        yield Service((client, process, log), volume.parent)
        (first,) = psutil.Process(process.pid).children()
        first.terminate()  # as `docker stop` does
        assert process.wait(30) in (0, 143)


def test_the_cpu_image_serves_as_its_user_and_keeps_its_models_in_the_volume(volume):
    (port,), batch = free_ports(1), tokens([6, 2])
    check = dockerfile.config("cpu").healthcheck
    with serving(volume, port) as service:
        counts = service.serve("m", encoder(), options={})["counts"]
        assert counts["recognized"] > 0
        assert counts["unexpected_fallback"] == 0
        assert error_against_source(service.answer("m", batch), encoder(), batch) < 1e-4
        assert {child.uids().effective for child in service.children()} == {USER}
        assert run("cpu", volume, *check, FUSELINE_PORT=port).returncode == 0
        assert all(service.http.get(page).is_success for page in ("/", "/docs"))
        with connect(service) as client:
            assert client.is_model_ready("m")
    assert run("cpu", volume, *check, FUSELINE_PORT=port).returncode == 1

    with serving(volume, port) as service:
        eventually(lambda: service.get("/models/m")["state"] == "ready")
        assert error_against_source(service.answer("m", batch), encoder(), batch) < 1e-4


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_an_image_has_one_onnx_runtime_no_compiler_and_no_writable_tmp(volume, target):
    packages = built(target).glob("opt/fuseline/lib/*/site-packages/onnxruntime*.dist-info")
    expected = {"cpu": "onnxruntime", "gpu": "onnxruntime_gpu"}[target]
    assert [path.name.partition("-")[0] for path in packages] == [expected]
    assert not run(target, volume, "sh", "-c", "command -v cc || command -v pip").stdout
    assert "Read-only file system" in run(target, volume, "touch", "/tmp/file").stderr
    subprocess.run(["du", "--summarize", "--si", built(target)], check=True)


def test_the_gpu_image_stops_and_says_why_where_there_is_no_driver(volume):
    config = dockerfile.config("gpu")
    result = run("gpu", volume, *config.entrypoint, *config.command, FUSELINE_HOST="127.0.0.1")
    assert result.returncode == 1
    assert "NVIDIA driver could not be loaded" in " ".join(result.stderr.split())


def test_the_gpu_image_compiles_kernels(volume):
    (volume / "model.onnx").write_bytes(encoder())
    plan = ("plan", "model.onnx", "--target", "sm_90", "--json", "--output", "planned")
    result = run("gpu", volume, *dockerfile.config("gpu").entrypoint, *plan)
    assert result.returncode == 0, result.stderr
    counts = json.loads(result.stdout)["counts"]
    assert counts["applied"] == counts["recognized"] > 0
    assert list(volume.glob("planned/kernels/*.cubin"))


def test_the_gpu_image_has_every_library_of_the_cuda_provider_but_the_driver(volume):
    script = """cd /opt/fuseline/lib/*/site-packages
        LD_LIBRARY_PATH=$(printf "$PWD/%s:" nvidia/*/lib onnxruntime/capi) \
            ldd onnxruntime/capi/libonnxruntime_providers_cuda.so nvidia/cudnn/lib/*.so.*"""
    needed = run("gpu", volume, "sh", "-c", script).stdout
    assert "libcublas" in needed
    assert set(re.findall(r"(\S+) => not found", needed)) <= {"libcuda.so.1"}

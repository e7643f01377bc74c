import json
import os
import subprocess
import sys

import pytest

from fuseline_kernels import manifest
from fuseline_kernels.cuda.device import DRIVER_VARIABLE
from tests.kernels.cuda.fixtures import card, standin  # noqa: F401
from tests.kernels.cuda.standin import BUILD, CAPABILITIES
from tests.service.harness import ROOT

NO_DRIVER = {DRIVER_VARIABLE: "libno-such-cuda.so"}


def doctor(*arguments, **variables):
    fixed = {"CUDA_VISIBLE_DEVICES": "", "TRITON_CACHE_DIR": str(BUILD / "triton")}
    command = [sys.executable, "-m", "fuseline_service", "doctor", *arguments]
    environment = os.environ | fixed | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def findings(device, **variables):
    result = doctor("--device", device, "--json", **variables)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return report["ok"], {check["name"]: check for check in report["checks"]}


def having(status, checks):
    return {name for name, check in checks.items() if check["status"] == status}


def kernels(backend, *precisions):
    listed = [name for name, each in manifest.load().kernels.items() if each.backend == backend]
    return {f"{name}.{precision}" for name in listed for precision in precisions}


def kernels_of(names):
    return {name.partition(".")[0] for name in names}


def test_a_missing_driver_has_a_remedy_and_is_a_fault_only_if_cuda_was_asked_for():
    result = doctor(**NO_DRIVER)
    assert result.returncode == 0, result.stderr
    assert "remedy: install NVIDIA's driver" in result.stdout
    assert "Fuseline works here" in result.stdout
    ok, checks = findings("cuda", **NO_DRIVER)
    assert (ok, having("missing", checks)) == (False, {"driver"})
    assert kernels_of(having("ok", checks)) >= kernels_of(kernels("cpu", "fp32"))
    assert not having("failed", checks)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "said"), [("wrong", "is allowed"), ("crash", "SIGABRT")])
def test_a_bad_kernel_fails_its_own_check_and_the_others_still_run(fault, said):
    sabotage = str(ROOT / "tests/service/sabotage")
    ok, checks = findings("cpu", PYTHONPATH=sabotage, KERNEL_FAULT=fault)
    bad = {name for name in checks if "linear." in name} | {"cpu_experts.fp32"}
    assert (ok, having("failed", checks)) == (False, bad)
    assert said in checks["cpu_linear.fp32"]["detail"]
    assert kernels_of(having("ok", checks)) >= kernels_of(kernels("cpu", "fp32")) - kernels_of(bad)


@pytest.mark.slow
@pytest.mark.usefixtures("standin")
@pytest.mark.parametrize(
    ("index", "said"), [(CAPABILITIES.index(75), "no kernels for sm_75"), (9, "no device cuda:9")]
)
def test_an_old_or_absent_card_is_named(index, said):
    ok, checks = findings(f"cuda:{index}")
    assert (ok, checks["card"]["status"]) == (False, "missing")
    assert said in checks["card"]["detail"]


@pytest.mark.exhaustive
@pytest.mark.usefixtures("standin")
def test_without_the_provider_every_cuda_kernel_is_checked_staged():
    ok, checks = findings("cuda")
    assert (ok, checks["provider"]["status"]) == (False, "missing")
    assert "sm_90" in checks["card"]["detail"]
    staged = {name for name in having("ok", checks) if "staged" in checks[name]["detail"]}
    integers = {f"cuda_linear.{kind}" for kind in ("int8", "dynamic", "static", "q4", "q8")}
    assert staged == kernels("cuda", "auto", "fp32", "fp16", "bf16") | integers


@pytest.mark.slow
@pytest.mark.usefixtures("card")
def test_a_provider_that_starts_is_not_taken_for_one_whose_operators_run():
    old_card = CAPABILITIES.index(75)  # where there are no kernels of ours to compile and check
    ok, checks = findings(f"cuda:{old_card}")
    assert (ok, checks["provider"]["status"]) == (False, "ok")
    assert having("missing", checks) >= {"ort_kernels", "cublas", "cudnn"}
    assert "no kernel image" in checks["ort_kernels"]["detail"]
    assert "built for this card" in checks["ort_kernels"]["remedy"]

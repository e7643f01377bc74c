import subprocess
import sys

import pytest

from fuseline_planner.contract.errors import InvalidOptions
from fuseline_planner.contract.options import Options
from fuseline_planner.engines import ENGINES


@pytest.mark.parametrize("nothing", [None, "", " ", b"", "{}", {}])
def test_no_options_are_the_defaults(nothing):
    assert Options.parse(nothing) == Options()


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ('{"tunning": "off"}', "no option 'tunning'; did you mean 'tuning'"),
        ('{"zzz": 1}', "use tuning, precision"),
        ('{"disabled_engines": ["atention"]}', "did you mean 'attention'"),
        ('{"disabled_engines": ["portable"]}', "no engine 'portable'"),
        ('{"tuning": "fast"}', "tuning: .*'measure' or 'off'"),
        ('{"tolerance": 0}', "tolerance: .*greater than 0"),
        ('{"tolerance": NaN}', "tolerance"),
        ('{"max_workspace_bytes": -1}', "max_workspace_bytes"),
        ('{"allow_recompute": "yes"}', "allow_recompute: .*boolean"),
        ("[1]", "object"),
        ("{", "JSON"),
    ],
)
def test_a_bad_option_is_named(given, said):
    with pytest.raises(InvalidOptions, match=said):
        Options.parse(given)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_needs_cuda(precision):
    Options(precision=precision).check_target("cuda")
    with pytest.raises(InvalidOptions, match="needs a CUDA device"):
        Options(precision=precision).check_target("cpu")


def test_the_order_of_disabled_engines_is_no_part_of_the_policy():
    engines = ["attention", "gated_ffn"]
    assert Options(disabled_engines=engines * 2) == Options(disabled_engines=engines[::-1])


def test_every_engine_can_be_disabled():
    assert set(Options(disabled_engines=list(ENGINES)).disabled_engines) == set(ENGINES)


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        ("fuseline_service.http.server fuseline_planner.caching.keys", "onnxruntime"),
        ("fuseline_service.worker.runner", "onnx_ir"),
    ],
)
def test_the_server_and_its_workers_import_nothing_that_they_do_not_need(modules, heavy):
    imports = "".join(f"import {name}\n" for name in modules.split())
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{imports}import sys; print(*sys.modules)"], text=True
    )
    assert not {heavy, "ml_dtypes", "onnx", "sympy", "triton"} & set(loaded.split())

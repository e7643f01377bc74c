import subprocess
import sys
from typing import Literal

import pytest

from fuseline_planner.contract.errors import InvalidOptions
from fuseline_planner.contract.options import Options
from fuseline_planner.engines import ENGINES


class LaterOptions(Options):
    """The options of a later release, which has one more."""

    novelty: Literal["off", "on"] = "off"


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


def test_only_the_options_that_were_named_count_as_given():
    named = {"tuning": "off", "padding": "keep", "disabled_engines": ["attention"]}
    assert Options.parse(named).given() == LaterOptions.parse(named).given() == named
    assert Options.parse(None).given() == {}


def test_the_text_that_is_hashed_is_the_released_one():
    assert Options(tolerance=1e-5).canonical() == (
        '{"tuning":"measure","precision":"auto","tolerance":0.00001,"max_workspace_bytes":0,'
        '"require_deterministic":true,"allow_recompute":true,"disabled_engines":[],'
        '"batching":"auto","padding":"keep"}'
    )


def test_every_engine_can_be_disabled():
    assert set(Options(disabled_engines=list(ENGINES)).disabled_engines) == set(ENGINES)


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        ("fuseline_service.server fuseline_planner.caching.keys", "onnxruntime"),
        ("fuseline_service.worker.runner", "onnx_ir"),
    ],
)
def test_the_server_and_its_workers_import_nothing_that_they_do_not_need(modules, heavy):
    imports = "".join(f"import {name}\n" for name in modules.split())
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{imports}import sys; print(*sys.modules)"], text=True
    )
    assert not {heavy, "ml_dtypes", "onnx", "sympy", "triton"} & set(loaded.split())

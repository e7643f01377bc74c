"""Advice goes by a message's words, so these tests take their messages from real refusals."""

import numpy as np
import pytest

from fuseline_kernels.targets import select
from fuseline_planner.contract.options import Options
from fuseline_planner.contract.plan import Fallback, NearMissReport
from fuseline_planner.decisions.policy import Policy
from fuseline_planner.loading.load import load_model
from fuseline_planner.pipeline.recognition import recognise
from tests.planner.building import save
from tests.planner.nets import Net


def recognised(folder, net, y):
    return recognise(load_model(save(folder, net.model(y))))[1]


def advice(folder, net, y, **options):
    policy = Policy(select("cpu"), Options(**options), {})
    [part] = recognised(folder, net, y).partitions
    return policy.decide(part).fallback.advice


def test_only_a_model_whose_type_is_the_cause_is_told_to_export_in_fp32(tmp_path):
    net = Net()
    y = net.input("x", 2, 8, dtype=np.float64) @ np.ones((8, 8))
    assert "export in fp32" in advice(tmp_path, net, y)

    net = Net()
    y = net.Resize(net.input("x", 1, 3, 8, 8), None, None, [1, 3, 5, 5], mode="cubic") / 255.0
    assert "fp32" not in advice(tmp_path, net, y)
    assert "sample" not in advice(tmp_path, net, y)


def test_a_policy_fallback_names_the_option_to_change(tmp_path):
    net = Net()
    y = net.linear(net.input("x", 2, 8), 8, 8)
    assert "`disabled_engines`" in advice(tmp_path, net, y, disabled_engines=["linear_epilogue"])


@pytest.mark.parametrize("code", ["execution", "mismatch"])
def test_a_defect_is_to_be_reported_whatever_its_message_says(code):
    assert "report it" in Fallback.because(code, "it takes float32, not float64").advice


def test_a_near_miss_is_told_what_would_remove_its_own_cause(tmp_path):
    net = Net()
    centred = net.input("x", 2, 8) - net.weight(8)
    centred = centred - centred.mean(-1)
    deviation = net.Sqrt((centred**2.0).mean(-1) + 1e-5)
    [miss] = recognised(tmp_path, net, centred / deviation + net.Sin(deviation)).near_misses
    assert "export without it" in NearMissReport(**vars(miss)).advice

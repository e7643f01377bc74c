import pytest

from fuseline_service.building.messages import DeviceInfo
from fuseline_service.errors import ServiceError
from fuseline_service.models.config import choices
from fuseline_service.models.config.parsing import ignored_fields, parse_text, refuse_unsupported

CPU = [DeviceInfo("cpu", "cpu", 0, "", "", "")]
CARDS = [DeviceInfo(f"cuda:{index}", "cuda", index, "", "", "") for index in (0, 2)]


@pytest.mark.parametrize(
    ("policy", "chosen"),
    [
        ("", [10]),
        ("latest { num_versions: 2 }", [3, 10]),
        ("latest { num_versions: 9 }", [1, 3, 10]),
        ("all {}", [1, 3, 10]),
        ("specific { versions: [3, 1] }", [1, 3]),
    ],
)
def test_the_policy_chooses_versions(policy, chosen):
    fields = parse_text(f"version_policy {{ {policy} }}")
    assert choices.chosen_versions(fields, [10, 1, 3]) == chosen


@pytest.mark.parametrize("policy", ["specific { versions: 2 }", "specific {}", "latest {}"])
def test_a_policy_that_cant_be_met_is_refused(policy):
    with pytest.raises(ServiceError, match="version_policy"):
        choices.chosen_versions(parse_text(f"version_policy {{ {policy} }}"), [1])


@pytest.mark.parametrize(
    ("groups", "devices", "cards"),
    [
        ("{ count: 2 kind: KIND_GPU gpus: [0, 1] }", CPU, [0, 0]),
        ("{ count: 2 }", CARDS, [0, 2, 0, 2]),
        ("{ gpus: 2 }, { count: 2 gpus: 0 }, { passive: true }", CARDS, [2, 0, 0]),
        ("{ count: 3 kind: KIND_CPU }", CARDS, [0, 0, 0]),
    ],
)
def test_each_instance_is_a_worker_on_its_card(groups, devices, cards):
    fields = parse_text(f"instance_group [{groups}]")
    assert choices.kept_config(fields, devices, None).cards == cards
    assert choices.model_settings(fields, devices) == {"workers": len(cards)}


def test_parameters_are_plan_options_or_else_only_tune_the_other_server():
    fields = parse_text("""max_batch_size: 0
        parameters { key: "tolerance" value { string_value: "0.01" } }
        parameters { key: "precision" value { string_value: "int8" } }
        parameters { key: "intra_op_thread_count" value { string_value: "4" } }
        input { allow_ragged_batch: true }
        dynamic_batching { preferred_batch_size: [4, 8] }""")
    options = {"batching": "off", "precision": "int8", "tolerance": 0.01}
    assert choices.plan_options(fields) == options
    assert ignored_fields(fields) == [
        "dynamic_batching.preferred_batch_size",
        "input.allow_ragged_batch",
        "parameters.intra_op_thread_count",
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_batchsize: 4", 'at 1:1 .*no field named "max_batchsize"'),
        ('platform: "tensorrt_plan"', "only ONNX"),
        ('model_operations { op_library_filename: "a.so" }', "custom operator"),
        ("model_transaction_policy { decoupled: true }", "one response"),
        ('batch_input { target_name: "a" }', "'batch_input'"),
        ("instance_group { count: 2000000000 }", "more than 64"),
        ('output { label_filename: "../a" }', "outside the model's folder"),
        ('output { label_filename: "a" }', "'a', which is missing"),
    ],
)
def test_what_cant_be_obeyed_is_refused(text, words):
    with pytest.raises(ServiceError, match=words):
        refuse_unsupported(fields := parse_text(text), "m")
        choices.kept_config(fields, CPU, {}.get)


def test_switches_that_are_off_ask_for_nothing():
    fields = parse_text("model_transaction_policy { decoupled: false } model_operations {}")
    assert refuse_unsupported(fields, "m") is None

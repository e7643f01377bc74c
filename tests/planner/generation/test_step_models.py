"""Decoders' step models: their logits, their weights, and the reasons where there is none."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from fuseline_kernels.targets import select
from fuseline_planner.contract.errors import InvalidCompanion, InvalidOptions
from fuseline_planner.contract.generation import STEP_MODEL, StepFormat
from fuseline_planner.contract.options import Options
from fuseline_planner.pipeline.build import build
from fuseline_planner.runtime.sessions import SessionSettings
from fuseline_planner.runtime.steps import Chunk, StepSession, shared_weights
from tests import decoders, text_models
from tests.suites import sampled


def planned(folder, model, files=None, **options):
    source = decoders.export(folder / "source", model, files)
    return build(
        source / "model.onnx",
        folder,
        backend=select("cpu"),
        options=Options(tuning="off", **options),
        threads=1,
        files=text_models.companions(source),
    ).plan


def kernels_in(graph):
    ours = (node for node in graph.node if node.domain)
    listed = (node.doc_string or node.name.rpartition("/")[2] for node in ours)
    return Counter(" ".join(listed).split())


def steps_of(folder):
    form, settings = StepFormat.read(folder), SessionSettings(threads=1)
    return StepSession(folder, form, settings, 3, shared_weights(folder, form, settings).in_step)


def error_in_steps(folder, ids, expected):
    """Two chunks, and then one token at a time."""
    session = steps_of(folder)
    ends = [9, 41, *range(42, len(ids) + 1)]
    steps = zip([0, *ends], ends, strict=False)
    found = np.concatenate([session.run([Chunk(ids[a:b], a, [2, 0, 1])]) for a, b in steps])
    wanted = expected[np.array(ends) - 1]
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(
    "family",
    sampled(["gpt2", "qwen3", "gemma3_text", "phi", "phi3", "glm"], fast=["gpt2", "gemma3_text"]),
)
def test_the_logits_of_each_family_are_those_of_transformers(tmp_path, family):
    plan = planned(tmp_path, decoders.load(f"decoders/{family}"))
    assert plan.text.tasks == ("generate",), plan.text.reason
    assert plan.text.generation.windows == ((11,) if family == "gemma3_text" else ())
    assert plan.text.generation.batching, plan.text.generation.reason
    with np.load(decoders.FIXTURES / f"decoders/{family}.npz") as expected:
        assert error_in_steps(tmp_path, expected["ids"].tolist(), expected["logits"]) < 1e-4


@pytest.mark.parametrize("exporter", sampled(["dynamo", "script"], fast=["dynamo"]))
def test_the_logits_of_a_mixture_of_experts_are_the_sources(tmp_path, exporter):
    model, ids = decoders.load(f"decoders/mixtral_cache.{exporter}"), decoders.prompt(50)
    assert planned(tmp_path, model).text.generation.batching
    assert error_in_steps(tmp_path, ids, decoders.Stock(model).logits(ids)) < 1e-4
    assert kernels_in(onnx.load(tmp_path / STEP_MODEL).graph)["cpu_experts"] == 2


@pytest.mark.parametrize(
    ("file", "precision", "batches"),
    [
        ("smollm_cache.dynamo", "auto", True),
        pytest.param("smollm_cache.script", "auto", True, marks=pytest.mark.slow),
        pytest.param("published/smollm.optimum", "int8", True, marks=pytest.mark.slow),
        ("published/smollm.genai", "auto", True),
        pytest.param("published/smollm.int8", "auto", False, marks=pytest.mark.slow),
        pytest.param("published/smollm.int8", "int8", True, marks=pytest.mark.slow),
    ],
)
def test_each_form_of_a_decoder_steps_on_our_kernels_and_the_same_weights(
    tmp_path, file, precision, batches
):
    found = planned(tmp_path, decoders.load(file), precision=precision).text.generation
    assert found.batching == batches and (batches or "DynamicQuantizeLinear" in found.reason)
    graph = onnx.load(tmp_path / STEP_MODEL, load_external_data=False).graph
    kernels = kernels_in(graph)
    assert (kernels["cpu_paged_attention"], kernels["cpu_norm"]) == (2, 5)
    assert not {"MatMul", "MatMulNBits", "Concat", "Transpose"} & {n.op_type for n in graph.node}
    read = {name for node in graph.node if node.domain for name in node.input}
    packed = {each.name for each in graph.initializer if each.external_data and each.name in read}
    assert len(packed) >= 9 and packed <= {each.name for each in StepFormat.read(tmp_path).shared}


@pytest.mark.slow
def test_joining_the_kernels_into_chains_changes_no_bit(tmp_path, monkeypatch):
    def built(name):
        (folder := tmp_path / name).mkdir()
        planned(folder, decoders.load())
        chunks = [Chunk(decoders.prompt(40), 0, [2, 0]), Chunk(decoders.prompt(3), 0, [1])]
        nodes = onnx.load(folder / STEP_MODEL).graph.node
        return steps_of(folder).run(chunks), sum(bool(node.domain) for node in nodes)

    joined, few = built("joined")
    monkeypatch.setattr("fuseline_planner.pipeline.generation.join_chains", lambda model: None)
    apart, many = built("apart")
    assert np.array_equal(joined, apart)
    assert few == 2 < many  # the layers, and the head


@pytest.mark.slow
def test_inputs_and_outputs_are_found_whatever_their_names(tmp_path):
    model = decoders.load("decoders/gpt2")
    ports = (*model.graph.input, *model.graph.output)
    names = {port.name: f"port{number}" for number, port in enumerate(ports)}
    for port in ports:
        port.name = names[port.name]
    for edges in (edges for node in model.graph.node for edges in (node.input, node.output)):
        edges[:] = [names.get(name, name) for name in edges]
    longer = {"config.json": {"n_positions": 4096}}
    assert planned(tmp_path, model, longer).text.max_length == 160  # where its own table ends


@pytest.mark.slow
def test_a_merged_decoder_generates_with_its_second_branch(tmp_path):
    model = decoders.load()
    graph, flag = (
        model.graph,
        helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]),
    )
    pasts = [port.name for port in graph.input if port.name.startswith("past")]
    empty = [helper.make_node("Slice", [n, "zero", "zero", "two"], [f"no_{n}"]) for n in pasts]

    def body(prefix, first=()):
        outer = {port.name for port in (*graph.input, *graph.initializer)} | {""}
        names = {n: f"no_{n}" for n in pasts} if first else {}
        copy = helper.make_graph([*graph.node], prefix, [], [*graph.output])
        for edges in (edges for node in copy.node for edges in (node.input, node.output)):
            edges[:] = [names.get(n, n) if n in outer else prefix + n for n in edges]
        for item in (*copy.node, *copy.output):
            item.name = prefix + item.name
        return helper.make_graph([*first, *copy.node], prefix, [], [*copy.output])

    branches = {"then_branch": body("later/"), "else_branch": body("first/", empty)}
    merged = helper.make_node("If", [flag.name], [port.name for port in graph.output], **branches)
    graph.ClearField("node"), graph.ClearField("value_info")
    graph.node.append(merged), graph.input.append(flag)
    graph.initializer.extend(
        numpy_helper.from_array(np.array([n]), s) for n, s in ((0, "zero"), (2, "two"))
    )
    text = planned(tmp_path, model).text
    assert text.tasks == ("generate",), text.reason
    ids = decoders.prompt(45)
    assert error_in_steps(tmp_path, ids, decoders.Stock(decoders.load()).logits(ids)) < 1e-4


def test_the_context_ends_where_long_rope_takes_other_tables(tmp_path):
    """As onnxruntime-genai's builder writes Phi-3.5."""
    model, names = decoders.load("published/smollm.genai"), ["cos_cache", "sin_cache"]
    graph = model.graph
    tables = {each.name: each for each in graph.initializer if each.name in names}

    def branch(kind, rows):
        arrays = (numpy_helper.to_array(tables[name])[rows] for name in names)
        nodes = [
            helper.make_node("Constant", [], [f"{kind}_{name}"], value=numpy_helper.from_array(x))
            for name, x in zip(names, arrays, strict=True)
        ]
        outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
        return helper.make_graph(nodes, kind, [], outputs)

    branches = {
        "then_branch": branch("long", np.arange(100) // 2),
        "else_branch": branch("short", np.arange(50)),
    }
    for table in tables.values():
        graph.initializer.remove(table)
    graph.ClearField("value_info")
    graph.initializer.append(numpy_helper.from_array(np.array(50, np.int32), "short"))
    place, first = next((n, x) for n, x in enumerate(graph.node) if names[0] in x.input)
    graph.node.insert(place, helper.make_node("If", ["is_long"], names, **branches))
    graph.node.insert(place, helper.make_node("Greater", [first.input[6], "short"], ["is_long"]))
    text = planned(tmp_path, model).text
    assert (text.tasks, text.max_length) == (("generate",), 50), text.reason


def with_scores_changed(**steps):
    """The last layer's go through these operators, each with its constants."""
    model = decoders.load()
    place, softmax = [(n, x) for n, x in enumerate(model.graph.node) if x.op_type == "Softmax"][-1]
    for number, (op_type, constants) in enumerate(steps.items(), place):
        names = [f"{op_type}{n}" for n in range(len(constants))]
        model.graph.initializer.extend(map(numpy_helper.from_array, constants, names))
        step = helper.make_node(op_type, [softmax.input[0], *names], [op_type])
        softmax.input[0] = op_type
        model.graph.node.insert(number, step)
    return model


@pytest.mark.slow
def test_a_mask_that_is_scaled_with_the_scores_is_read(tmp_path):
    """CodeGen divides its scores after it has added the mask."""
    model = with_scores_changed(Add=[np.zeros((4, 1, 1), "f")], Div=[np.array(4, "f")])
    ids = decoders.prompt(45)
    text = planned(tmp_path, model).text
    assert text.tasks == ("generate",), text.reason
    assert error_in_steps(tmp_path, ids, decoders.Stock(model).logits(ids)) < 1e-4


@pytest.mark.parametrize(
    ("model", "words"),
    [
        pytest.param(
            lambda: decoders.load("published/whisper_decoder.optimum"),
            "encoder-decoder",
            marks=pytest.mark.slow,
        ),
        (lambda: decoders.load("smollm.dynamo"), "--task text-generation-with-past"),
        pytest.param(
            lambda: with_scores_changed(Tanh=[]),
            "not recognised: only a scale and masks",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: with_scores_changed(Add=[np.float32([1, 2, 3, 4]).reshape(4, 1, 1)]),
            "a bias",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["whisper", "no-cache", "soft-capping", "bias"],
)
def test_a_model_that_cant_generate_says_why(tmp_path, model, words):
    text = planned(tmp_path, model()).text
    assert not text.tasks and words in text.reason
    assert not list(tmp_path.glob("step.*"))


def test_a_defect_in_planning_generation_does_not_fail_the_upload(tmp_path, monkeypatch):
    monkeypatch.setattr("fuseline_planner.pipeline.generation.why_rows_mix", lambda _: {}["key"])
    plan = planned(tmp_path, decoders.load())
    assert plan.counts.applied and "KeyError, which is a bug" in plan.text.reason
    assert not list(tmp_path.glob("step.*"))


def test_a_wrong_step_model_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr("fuseline_planner.generation.step_model.windows", lambda *_: [None, 30])
    assert "when it generates, its logits differ" in planned(tmp_path, decoders.load()).text.reason


@pytest.mark.parametrize(
    ("files", "options", "error", "words"),
    [
        (
            {"chat_template.jinja": b"{% for %}"},
            {},
            InvalidCompanion,
            "'chat_template.jinja'.*line 1",
        ),
        (
            {"tokenizer.json": text_models.tokenizer_json([f"w{n}" for n in range(99)])},
            {},
            InvalidCompanion,
            "ids up to 102",
        ),
        ({}, {"max_cache_bytes": 100}, InvalidOptions, "takes 12,288 bytes"),
    ],
    ids=["template", "tokenizer", "cache"],
)
def test_what_cant_work_is_refused_at_upload(tmp_path, files, options, error, words):
    with pytest.raises(error, match=words):
        planned(tmp_path, decoders.load(), files, **options)

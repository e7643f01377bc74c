import json

import numpy as np
import pytest

from fuseline_kernels.targets import select
from fuseline_planner.contract.errors import InvalidCompanion, InvalidOptions
from fuseline_planner.contract.options import Options
from fuseline_planner.contract.text import TextFormat
from fuseline_planner.pipeline.build import build
from fuseline_service.text.batches import model_inputs
from fuseline_service.text.tokenizer import Reading, TextTokenizer
from fuseline_service.worker.runner import Runner
from tests import text_models as tiny
from tests.suites import sampled
from tests.text_models import MEAN, Stock, companions, decoder, encoder, export, sentence

TEXTS = [sentence(length) for length in (9, 1, 30, 4)]
POOLINGS = {
    "cls": lambda x: x[0],
    "max": lambda x: x.max(0),
    "mean": lambda x: x.mean(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / np.sqrt(len(x)),
    "weightedmean": lambda x: np.average(x, 0, np.arange(1, len(x) + 1)),
    "lasttoken": lambda x: x[-1],
}


class Built:
    def __init__(self, tmp_path, model, files=MEAN, target="cpu", **options):
        source, self.folder = export(tmp_path / "export", model, files), tmp_path / "built"
        built = build(
            source / "model.onnx",
            self.folder,
            backend=select(target),
            options=Options(tuning="off", **options).for_upload(has_companions=True),
            threads=1,
            files=companions(source),
        )
        self.plan, self.signature, self.text = built.plan, built.signature, built.plan.text

    def rows(self, texts=TEXTS, **runner):
        """Of one padded batch."""
        tokenizer = TextTokenizer(self.folder, self.text.max_length)
        tokens = [tokenizer.encode(text, 0, Reading()) for text in texts]
        inputs = model_inputs(tokens, tokenizer.format, self.signature)
        source = (self.folder.parent / "export/model.onnx").absolute
        result = Runner(self.folder, source, threads=1, **runner).run(inputs)
        return result.outputs[tokenizer.format.output]


def expected(model, pool, texts=TEXTS):
    stock = Stock(model)
    return np.array([pool(stock(text)) for text in texts])


def close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, atol=2e-5)


@pytest.mark.parametrize("mode", sampled(POOLINGS, fast=["cls", "mean"]))
def test_each_pooling_is_right_in_a_padded_batch_and_skips_the_padding(tmp_path, mode):
    built = Built(tmp_path, encoder(), {"1_Pooling/config.json": {"pooling_mode": mode}})
    close(built.rows(), expected(encoder(), POOLINGS[mode]))
    assert built.plan.batching.enabled and built.plan.padding.extensible
    assert built.plan.padding.skipped and not built.plan.counts.fallback
    assert [port.name for port in built.signature.outputs] == ["last_hidden_state"]


@pytest.mark.parametrize(
    ("option", "mode"),
    [("last", "lasttoken"), pytest.param("mean", "mean", marks=pytest.mark.slow)],
)
def test_a_decoder_is_pooled_with_an_empty_cache_and_still_takes_a_past(tmp_path, option, mode):
    built = Built(tmp_path, decoder(), {}, pooling=option)
    close(built.rows(), expected(decoder(), POOLINGS[mode]))
    assert built.plan.batching.enabled and built.plan.padding.extensible
    assert built.plan.verification.scope == "model" and not built.plan.counts.fallback
    assert any(shapes["past_key_values.0.key"][2] for shapes in built.plan.verification.shapes)


def test_several_poolings_are_concatenated_and_go_through_dense_and_normalize(tmp_path):
    files, dense = tiny.dense_files(2 * tiny.WIDTH, 10, "3_Dense")
    files["modules.json"] = tiny.modules("Pooling", "Normalize", "Dense")
    files["1_Pooling/config.json"] = {"pooling_mode_mean_tokens": 1, "pooling_mode_cls_token": 1}
    built = Built(tmp_path, encoder(), files)
    wanted = expected(encoder(), lambda x: dense(tiny.unit(np.concatenate([x[0], x.mean(0)]))))
    close(built.rows(), wanted)
    close(built.rows(our_kernels=False), wanted)  # the source that a worker falls back on
    assert (built.text.dimensions, built.text.normalize) == (10, False)


def test_the_option_wins_over_the_files(tmp_path):
    close(Built(tmp_path, encoder(), pooling="cls").rows(), expected(encoder(), POOLINGS["cls"]))


def test_a_models_own_sentence_embedding_is_used(tmp_path):
    model = tiny.with_head(7, "sentence_embedding")
    built = Built(tmp_path, model)
    close(built.rows(), [Stock(model)(text, output=1) for text in TEXTS])
    assert (built.text.pooling, built.text.dimensions) == ((), 7)


@pytest.mark.parametrize(
    ("form", "tolerance"),
    [
        ("O2", 1e-4),
        pytest.param("fp16", 1e-2, marks=pytest.mark.slow),
        pytest.param("q4", 1e-4, marks=pytest.mark.slow),
    ],
)
def test_published_forms_are_pooled(tmp_path, form, tolerance):
    built = Built(tmp_path, encoder(form))
    wanted = expected(encoder(form), POOLINGS["mean"])
    assert np.linalg.norm(built.rows() - wanted) < tolerance * np.linalg.norm(wanted)
    assert built.plan.padding.extensible and not built.plan.counts.fallback


def test_a_quantised_file_at_int8_keeps_its_pooling_in_the_float_source(tmp_path):
    built = Built(tmp_path, encoder("int8"), precision="int8")
    ours, source = built.rows(), built.rows(our_kernels=False)
    assert np.linalg.norm(ours - source) < 0.08 * np.linalg.norm(source)
    assert built.plan.padding.skipped


def test_padding_is_kept_on_request(tmp_path):
    assert not Built(tmp_path, encoder(), padding="keep").plan.padding.skipped


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["mean", "cls", "last", "max"])
def test_on_a_card_pooling_is_ours_too(tmp_path, pooling):
    built = Built(tmp_path, encoder(), target="sm_90", pooling=pooling)
    left = {
        op for part in built.plan.partitions if part.state != "applied" for op in part.operators
    }
    assert not left & {"ReduceSum", "ReduceMax", "Mul", "Div", "CumSum", "Where", "Equal", "Max"}


@pytest.mark.parametrize(
    ("files", "length"),
    [
        ({}, tiny.POSITIONS),  # the model's own table ends first
        ({"config.json": {"max_position_embeddings": 100}}, 100),
        ({"tokenizer_config.json": {"model_max_length": 1e30}}, tiny.POSITIONS),
        (
            {
                "tokenizer_config.json": {"model_max_length": 50},
                "sentence_bert_config.json": {"max_seq_length": 64},
            },
            64,
        ),
    ],
)
def test_the_longest_length(tmp_path, files, length):
    built = Built(tmp_path, encoder(), MEAN | files)
    assert built.text.max_length == length
    cut = " ".join(sentence(400).split()[: length - 2])
    close(built.rows([sentence(400)]), expected(encoder(), POOLINGS["mean"], [cut]))


def test_labels_and_their_scoring(tmp_path):
    config = {"id2label": {"1": "b", "0": "a"}, "problem_type": "multi_label_classification"}
    built = Built(tmp_path, tiny.with_head(2), {"config.json": config})
    assert (built.text.tasks, built.text.labels) == (("classify",), ("a", "b"))
    assert TextFormat.read(built.folder).scoring == "sigmoid"
    assert built.plan.padding.skipped


@pytest.mark.parametrize(
    ("problem", "scoring"),
    [pytest.param("regression", "none", marks=pytest.mark.slow), (None, "sigmoid")],
)
def test_one_score_gets_a_sigmoid_unless_it_is_a_regression(tmp_path, problem, scoring):
    built = Built(tmp_path, tiny.with_head(1), {"config.json": {"problem_type": problem}})
    assert TextFormat.read(built.folder).scoring == scoring


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "option `pooling`"),
        pytest.param(
            MEAN | {"tokenizer.json": None}, "without 'tokenizer.json'", marks=pytest.mark.slow
        ),
        pytest.param(
            MEAN | {"modules.json": tiny.modules("Pooling", "LSTM")},
            "models.LSTM",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"1_Pooling/config.json": {"pooling_mode": "median"}},
            "'median'",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            MEAN | {"modules.json": tiny.modules("Pooling", "Dense"), "2_Dense/config.json": {}},
            "2_Dense/model.safetensors",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_model_with_no_task_says_why_and_serves_tensors_as_it_would_alone(tmp_path, files, words):
    built = Built(tmp_path, encoder(), files)
    assert not built.text.tasks and words in built.text.reason
    assert built.plan.options.padding == "keep" and not (built.folder / "source.onnx").exists()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (
            {"tokenizer.json": json.dumps(tiny.tokenizer_json()).encode()[:300]},
            "'tokenizer.json' is",
        ),
        ({"tokenizer.json": b"\xff\xfe{"}, "'tokenizer.json' is damaged"),
        ({"tokenizer.json": {"model": {"type": "Other"}}}, "'tokenizer.json' is damaged"),
        ({"tokenizer.json": tiny.tokenizer_json(map(str, range(99)))}, "tokenizer.json has ids up"),
        ({"config.json": b"version https://git-lfs"}, "'config.json' is damaged"),
        ({"sentence_bert_config.json": {"max_seq_length": "long"}}, "max_seq_length"),
        (
            {"modules.json": tiny.modules("Pooling", "Dense")} | tiny.dense_files(5, 3)[0],
            "takes vectors of 5",
        ),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, files, words):
    with pytest.raises(InvalidCompanion, match=words):
        Built(tmp_path, encoder(), MEAN | files)


def test_a_file_that_windows_saved_is_read(tmp_path):
    text = json.dumps(tiny.tokenizer_json(), indent=1).replace("\n", "\r\n")
    assert Built(
        tmp_path, encoder(), MEAN | {"tokenizer.json": text.encode("utf-8-sig")}
    ).text.tasks


def test_a_pooling_that_can_not_be_applied_is_refused(tmp_path):
    with pytest.raises(InvalidOptions, match="feature-extraction"):
        Built(tmp_path, tiny.with_head(2), {}, pooling="mean")

import gzip
import io
import json
import pickle
import random
import struct
import tarfile
import zipfile

import onnx
import onnxruntime
import pytest

from fuseline_planner.contract.errors import ModelError
from fuseline_planner.loading.load import load_model
from tests.planner.building import Workshop, layers, normal, parse, save

RELU = "(float[n] x) => (float[n] y) { y = Relu(x) }"
MODEL = layers().SerializeToString()


def zipped(name):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(name, MODEL)
    return stream.getvalue()


def tarred():
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"))
    return stream.getvalue()


def safetensors():
    """Its first byte is 8, as an ONNX file's is."""
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).ljust(264)
    return struct.pack("<Q", len(header)) + header.encode() + bytes(4)


MISTAKES = {
    "is empty": b"",
    "an HTML page": b"\xef\xbb\xbf\n<!DOCTYPE html>\n<html>Sign in</html>",
    "a Git LFS pointer; run `git lfs pull`": b"version https://git-lfs.github.com/spec/v1\n",
    "a PyTorch checkpoint": zipped("archive/data.pkl"),
    "an old PyTorch checkpoint": pickle.dumps(0x1950A86A20F9469CFC6C, 2),
    "a safetensors file": safetensors(),
    "a zip archive; unpack it": zipped("onnx/model.onnx"),
    "a gzip archive": gzip.compress(MODEL),
    "a tar archive": tarred(),
    "a GGUF file": b"GGUF\3\0\0\0",
    "but JSON": b'{"error": "Repository not found"}',
    "put @ before the name": b"models/model.onnx",
    "holds no graph": b"\x08\x07",
    "cut short": MODEL[:5000],
    "is not UTF-8": MODEL.replace(b"shift", b"shif\xff"),
}


@pytest.mark.parametrize("said", MISTAKES)
def test_a_file_that_is_no_model_is_told_apart(tmp_path, said):
    (tmp_path / "model.onnx").write_bytes(MISTAKES[said])
    with pytest.raises(ModelError, match=said):
        load_model(tmp_path / "model.onnx")


def test_a_file_too_large_for_the_format_is_refused(tmp_path):
    with (tmp_path / "model.onnx").open("wb") as stream:
        stream.truncate(3 << 30)
    with pytest.raises(ModelError, match="never over 2 GiB"):
        load_model(tmp_path / "model.onnx")


def test_a_file_in_orts_own_format_is_refused(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.InferenceSession(MODEL, options, providers=["CPUExecutionProvider"])
    with pytest.raises(ModelError, match="an ORT-format file"):
        load_model(tmp_path / "model.ort")


@pytest.mark.parametrize("producer", ["ORTModule", "GGUF", "<html>", "x" * 252 + "ustar"])
def test_a_model_is_not_mistaken_for_what_its_text_resembles(tmp_path, producer):
    model = parse(RELU)
    model.producer_name = producer
    assert len(load_model(save(tmp_path, model)).graph) == 1


def test_settings_for_ort_in_a_models_metadata_are_not_obeyed(tmp_path, monkeypatch):
    (folder := tmp_path / "working").mkdir()
    monkeypatch.chdir(folder)
    model, settings = parse(RELU), {"session_options": {"enable_profiling": 1}}
    onnx.helper.set_model_props(model, {"ort_config": json.dumps(settings)})
    shop = Workshop(tmp_path, model)
    shop.build()
    assert shop.error({"x": normal(9)}) == 0
    assert list(folder.iterdir()) == []


def test_a_damaged_model_loads_or_is_refused_and_never_raises_anything_else(tmp_path):
    text = """(float[n] x, bool c) => (float[n] y) <float[2] w = {1, 2}> {
        a = local.Scale<by = 2.0>(x)
        y = If(c)<then_branch = t () => (float[n] r) { r = Add(a, w) },
                  else_branch = e () => (float[n] r) { r = Constant<value_floats = [1.0]>() }>
    }
    <domain: "local", opset_import: ["" : 18]>
    Scale <by> (p) => (q) { k = Constant<value_float: float = @by>() q = Mul(p, k) }"""
    whole, rng, refusals = parse(text).SerializeToString(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.choice([0, 1, 2, 3, 4, 5, 11, rng.randrange(256)])
        (tmp_path / "model.onnx").write_bytes(damaged)
        try:
            load_model(tmp_path / "model.onnx")
        except ModelError:
            refusals += 1
    assert 200 < refusals < 400

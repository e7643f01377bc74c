import pytest

from fuseline_planner.contract.signature import Port, Signature
from fuseline_service.models.compatibility import breaking_changes


def port(name="x", shape=("n", 4), datatype="FP32", **fields):
    return Port(name=name, datatype=datatype, shape=shape, **fields)


def changes(side, old, new):
    empty = {"inputs": (), "outputs": ()}
    return breaking_changes(*(Signature(**empty | {side: tuple(p)}) for p in (old, new)), 7)


@pytest.mark.parametrize(
    ("side", "old", "new", "words"),
    [
        ("inputs", [port()], [port(), port("mask")], "'mask' is required, but it was not an input"),
        ("inputs", [port(optional=True)], [port()], "'x' is required, but it was optional"),
        ("inputs", [port(), port("mask", optional=True)], [port()], "'mask' of version 7 is gone"),
        ("inputs", [port()], [port(datatype="FP16")], "is FP16, but it was FP32"),
        ("inputs", [port()], [port(shape=("n", 4, 1))], "[n, 4, 1], but it had the shape [n, 4]"),
        ("inputs", [port()], [port(shape=("n", 5))], "[n, 5]"),
        ("inputs", [port()], [port(shape=(1, 4))], "[1, 4]"),
        ("inputs", [port(shape=None)], [port()], "it had any shape"),
        ("outputs", [port(), port("pooled")], [port()], "output 'pooled' of version 7 is gone"),
        ("outputs", [port()], [port(datatype="INT64")], "is INT64, but it was FP32"),
        ("outputs", [port()], [port(shape=("n",))], "the shape [n],"),
        ("outputs", [port()], [port(shape=("n", 8))], "[n, 8]"),
    ],
)
def test_a_change_that_breaks_callers_gets_one_sentence(side, old, new, words):
    (sentence,) = changes(side, old, new)
    assert words in sentence and "version 7" in sentence


@pytest.mark.parametrize(
    ("side", "new"),
    [
        ("inputs", [port("mask", optional=True), port()]),
        ("inputs", [port(optional=True)]),
        ("inputs", [port(shape=("batch", -1))]),
        ("inputs", [port(shape=None)]),
        ("outputs", [port("pooled"), port()]),
        ("outputs", [port(shape=(1, "width"))]),
        ("outputs", [port(shape=None)]),
    ],
)
def test_a_change_that_callers_survive_gets_none(side, new):
    assert changes(side, [port()], new) == []

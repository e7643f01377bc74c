import json
from pathlib import Path

import numpy as np
import pytest

import fuseline_kernels
from fuseline_service.building.redaction import Redactor

REDACTOR = Redactor([Path("/srv/data"), Path("/srv/data/scratch/fuseline-1")])


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("can't open '/srv/data/scratch/fuseline-1/w.bin'", "can't open 'w.bin'"),
        ("/srv/data/store/x is full", "store/x is full"),
        (f"in {np.__file__}", "in numpy/__init__.py"),
        (f"in {fuseline_kernels.__file__}", "in __init__.py"),
        ("/onnxruntime_src/core/graph/model.cc:181 failed", "model.cc:181 failed"),
        ("the node 'a\nERROR \x1b[2J\u202e'", r"the node 'a\nERROR \x1b[2J\u202e'"),
        ("é" * 9000, "é" * 2000 + "..."),
    ],
    ids=range(7),
)
def test_a_message_loses_our_paths_and_its_control_characters(text, shown):
    assert REDACTOR.sentence(text) == shown


@pytest.mark.parametrize(
    "name", ["/encoder/layer.0/MatMul", "/srv/database/Add", "/a/srv/data/Add"]
)
def test_a_nodes_name_is_not_taken_for_a_path(name):
    assert REDACTOR.sentence(f"the node '{name}'") == f"the node '{name}'"


def test_a_plans_sentences_are_redacted_and_its_names_are_not():
    def plan(message):
        return {"partitions": [{"nodes": ["/srv/data/Add"], "fallback": {"message": message}}]}

    assert json.loads(REDACTOR.plan(json.dumps(plan("/srv/data/k.ptx")))) == plan("k.ptx")

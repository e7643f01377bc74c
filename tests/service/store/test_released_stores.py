"""Stores as releases wrote them, without their caches. Add one for each format; change none."""

import shutil

import pytest

from tests.service.harness import ROOT, adder, running

pytestmark = pytest.mark.slow


def test_a_store_of_format_1_opens_whole(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/store-format-1", tmp_path / "data/store")
    with running(tmp_path) as service:
        model = service.get("/models/adder")
        assert (model["versions"], model["default_version"], model["max_queue"]) == ([2, 3], 2, 7)
        assert service.answer("adder", {"x": [0]}) == [2]
        assert service.answer("adder", {"x": [0]}, version=3) == [3]
        assert service.upload("adder", adder(2)).status_code == 200
        assert service.serve("adder", adder(1))["version"] == 4

        # It has a data file, a sample and an option.
        assert service.answer("product", {"x": [[1, 10]]}).tolist() == [[31, 42]]
        plan = service.get("/models/product/plan")
        assert {"x": [1, 2]} in plan["verification"]["shapes"]
        assert not plan["batching"]["enabled"]

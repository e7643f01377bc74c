"""The reader of the task pages fails where a page is wrong."""

import pytest

from tests.docs.pages import steps
from tests.docs.reader import Reader
from tests.docs.results import agrees


@pytest.mark.parametrize(
    ("printed", "shown", "expected"),
    [
        ('{"score":0.9987,"other":1.2e-05}', '{"score": 1.00, "other": 0.00}', True),
        ('{"score":0.98}', '{"score": 1.00}', False),
        ("[ 0.9 -0. ]", "[1. 0.]", True),
        ("[0.5]", "[1.]", False),
        ("cached: 33", "cached: 32", False),
        ("tolerance 7e-02", "tolerance 8e-02", False),
        ("a\nb\nc 12", "a ... 12", True),
        ("a 112", "a ... 12", False),
        ("FP16", "FP32", False),
        ("daisy, and more", "daisy", False),
    ],
)
def test_a_result_may_differ_only_by_spacing_gaps_and_rounding(printed, shown, expected):
    assert agrees(printed, shown) is expected


@pytest.mark.parametrize(
    ("blocks", "complaint"),
    [
        ("```sh\nfalse\necho done\n```", "false"),
        ("```python\nprint(1)\n```\n\n```text\n2\n```", "page.md:1 printed"),
        ("```sh\necho no 1\n```\n\n```text real-numbers\nyes 1\n```", "page.md:1 printed"),
        ("```sh\ntrue\n```\n\n```text real-words\nParis\n```", "page.md:1 printed"),
    ],
)
def test_a_failed_command_or_another_result_fails_the_page(tmp_path, blocks, complaint):
    (page := tmp_path / "page.md").write_text(blocks)
    (step,) = steps(page)
    with (
        Reader(tmp_path, real_exports=False) as reader,
        pytest.raises(AssertionError, match=complaint),
    ):
        reader.follow(step)

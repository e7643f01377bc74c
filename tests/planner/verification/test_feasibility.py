import numpy as np
import pytest

from fuseline_planner.contract.errors import InvalidSample, UnsupportedModel
from fuseline_planner.verification import reference
from tests.planner.building import Workshop, parse


def loop(trips, start, again):
    return parse(
        f"""(int64 steps, float x) => (float y) {{
            y = Loop({trips}, {start}, x) <body = step (int64 i, bool more, float sum)
                => (bool again, float next) {{ again = {again}  next = Add(sum, x) }}>
        }}""",
        most=np.int64(2**63 - 1),
        three=np.int64(3),
        yes=True,
        no=False,
    )


@pytest.mark.parametrize(
    "parts",
    [
        ('""', "yes", "Identity(more)"),
        ("most", '""', "Identity(yes)"),
        ("most", "yes", "Constant<value = bool {1}>()"),
    ],
)
def test_a_loop_that_can_never_end_is_refused_without_a_run(tmp_path, parts):
    with pytest.raises(UnsupportedModel, match="never ends"):
        Workshop(tmp_path, loop(*parts)).build()


@pytest.mark.parametrize(
    "parts",
    [
        ("three", "yes", "Identity(more)"),
        ("steps", "yes", "Identity(more)"),
        ("most", "no", "Identity(yes)"),
        ("most", "yes", "Less(i, three)"),
    ],
)
def test_a_loop_that_can_end_is_served(tmp_path, parts):
    shop = Workshop(tmp_path, loop(*parts))
    shop.build(samples=[{"steps": 2, "x": 1}])
    assert shop.error({"steps": np.array(5), "x": np.array(2, np.float32)}) == 0


def test_a_sample_that_keeps_a_loop_going_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "_LOOP_SECONDS", 0.05)
    shop = Workshop(tmp_path, loop("steps", "yes", "Identity(more)"))
    with pytest.raises(InvalidSample, match="still running sample 1"):
        shop.build(samples=[{"steps": 2**62, "x": 1}])

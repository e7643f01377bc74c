import numpy as np

from fuseline_planner.probes.lifelike import lifelike


def test_padding_is_on_the_right_and_positions_follow_the_past():
    ids = np.arange(12).reshape(2, 6)
    feeds = {"input_ids": ids, "position_ids": ids, "token_type_ids": ids % 2}
    made = lifelike(feeds | {"attention_mask": np.zeros((2, 8), np.int32)})
    assert made["attention_mask"].tolist() == [[1] * 8, [1] * 6 + [0] * 2]
    assert made["attention_mask"].dtype == np.int32
    assert made["position_ids"].tolist() == [[2, 3, 4, 5, 6, 7]] * 2
    assert not made["token_type_ids"].any()
    assert made["input_ids"] is ids

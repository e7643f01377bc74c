import json
import tracemalloc

import pytest

from fuseline_service.api.json_limits import check_json
from fuseline_service.errors import ServiceError
from fuseline_service.settings import Settings


def test_many_strings_are_checked_in_little_memory_and_their_brackets_do_not_count():
    text = json.dumps(['"[,'] * 500_000).encode()
    tracemalloc.start()
    try:
        check_json(text, "the body", Settings(max_elements=500_000))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 6 * len(text)
    with pytest.raises(ServiceError, match="FUSELINE_MAX_ELEMENTS"):
        check_json(text, "the body", Settings(max_elements=499_999))

import pytest

from fuseline_service.api.json_limits import check_json
from fuseline_service.errors import ServiceError
from fuseline_service.settings import Settings


@pytest.mark.parametrize(("row", "rows"), [(b"[0],", 8_000_000), (b"[[0]],", 5_000_000)])
def test_a_column_as_nested_lists_is_held_to_the_limit_on_elements_alone(row, rows):
    check_json(b"[" + row * rows + b"0]", "the body", Settings())
    with pytest.raises(ServiceError, match="FUSELINE_MAX_ELEMENTS"):
        check_json(b"[" + row * (rows + 1_000_000) + b"0]", "the body", Settings())

import pytest

from fuseline_planner.runtime import sessions
from tests.planner.building import Workshop, layers


@pytest.mark.parametrize("required", [True, False])
def test_require_deterministic_reaches_the_builds_sessions_and_the_workers(
    tmp_path, monkeypatch, required
):
    settings = []

    class Watched(sessions.ort.InferenceSession):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            settings.append(self.get_session_options().use_deterministic_compute)

    monkeypatch.setattr(sessions.ort, "InferenceSession", Watched)
    shop = Workshop(tmp_path, layers())
    shop.build(require_deterministic=required)
    assert set(settings) == {required}
    for our_kernels in (True, False):
        settings.clear()
        shop.runner(our_kernels=our_kernels)
        assert settings == [required]

"""One service for all of the viewer's tests, and a fresh tab for each."""

import pytest

from examples.small_transformer import small_transformer
from tests.service.browser import MARKUP, chromium, tab, url_of
from tests.service.harness import running


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: Playwright keeps an event loop running in this thread."""
    with chromium() as started:
        yield started


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """Five layers, of which the last has a Softmax over the wrong axis, named like markup."""
    model = small_transformer(layers=5, width=32)
    softmax = [node for node in model.graph.node if node.op_type == "Softmax"][-1]
    softmax.name, softmax.attribute[0].i = MARKUP, 2
    with running(tmp_path_factory.mktemp("viewer")) as service:
        options = {"disabled_engines": ["qkv_projection"]}
        service.serve("layers", model.SerializeToString(), options=options)
        yield service


@pytest.fixture
def page(browser, served):
    with tab(browser, url_of(served)) as (opened, complaints):
        yield opened
    assert complaints == []


@pytest.fixture
def name(served):
    """A name for the test's own model, which is deleted afterwards."""
    yield "mine"
    served.http.delete("/models/mine")

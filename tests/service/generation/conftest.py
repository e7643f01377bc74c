import pytest
from openai import OpenAI

from tests import decoders
from tests.service.harness import expect, running
from tests.text_models import upload_folder


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A service with keys, and a tiny decoder named "chat"."""
    folder = tmp_path_factory.mktemp("chat")
    with running(folder, "--infer-key", "infer-key", "--admin-key", "admin-key") as service:
        service.http.headers["Authorization"] = "Bearer admin-key"
        service.folder = decoders.export(folder / "chat", decoders.load())
        expect(upload_folder(service, "chat", service.folder), 201)
        with OpenAI(
            base_url=str(service.http.base_url.join("/v1")),
            api_key="infer-key",
            max_retries=0,
            http_client=type(service.http)(trust_env=False),
        ) as service.openai:
            yield service

"""The API's page, in a real browser."""

import pytest
from playwright.sync_api import expect

from tests.service.browser import button

pytestmark = pytest.mark.slow


def test_docs_run_an_upload_and_an_inference_with_no_outside_request(page, served):
    def run(operation):
        button(operation, "Execute").click()
        return operation.locator(".live-responses-table tbody")

    page.goto("/docs")
    upload = page.locator("#operations-models-upload_models_post")
    upload.locator(".opblock-summary-control").click()
    content = served.http.get("/viewer/example.onnx").content
    file = {"name": "example.onnx", "mimeType": "application/octet-stream", "buffer": content}
    upload.locator("input[type=file]").first.set_input_files(file)
    expect(run(upload)).to_contain_text('"state": "ready"')
    infer = page.locator("#operations-inference-infer_infer_post")
    infer.locator(".opblock-summary-control").click()
    expect(run(infer)).to_contain_text("4.5")
    served.http.delete("/models/example")

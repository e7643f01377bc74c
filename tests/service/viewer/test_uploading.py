"""The upload dialog, in a real browser."""

import json

import onnx
import pytest
from playwright.sync_api import expect

from examples.small_transformer import small_transformer
from fuseline_planner.loading.data_files import _explain_missing
from fuseline_planner.loading.formats import other_format
from tests.service.browser import button, drop
from tests.service.harness import UNTUNED, adder

pytestmark = pytest.mark.slow

WATCH_STAGES = """() => {
    window.stages = new Set();
    const note = () => stages.add(document.querySelector("[aria-current]")?.firstChild.data);
    new MutationObserver(note).observe(document.body, {childList: true, subtree: true});
}"""


def test_a_dropped_model_is_built_explained_and_deleted(page, served, tmp_path):
    path = tmp_path / "my encoder.onnx"
    model = small_transformer(layers=1, width=32)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    page.goto("/")
    expect(page.get_by_role("link", name="layers")).to_be_visible()
    drop(page, {path.name: path.read_bytes()})
    dialog = page.get_by_role("dialog")
    expect(dialog.get_by_label("Name")).to_have_value("my-encoder")
    dialog.get_by_label("Options").fill(json.dumps(UNTUNED | {"disabled_engines": ["attention"]}))
    button(dialog, "Upload").click()
    expect(dialog.get_by_role("alert")).to_contain_text("'weights.bin' is missing")
    assert [model["name"] for model in served.get("/models")["models"]] == ["layers"]

    drop(page, {"weights.bin": (tmp_path / "weights.bin").read_bytes()})
    page.evaluate(WATCH_STAGES)
    button(dialog, "Upload").click()
    expect(page.get_by_role("heading", name="my-encoder")).to_be_visible()
    stages = page.evaluate("() => [...window.stages].filter(Boolean)")
    assert stages[0] == "Sending the files"
    assert len(stages) > 1
    finding = page.locator(".finding")
    expect(finding).to_contain_text("disabled_engines lists attention")
    expect(finding).to_contain_text("Upload or replan without this engine")
    button(finding, "1 partition").click()
    expect(page.locator(".box:focus")).to_contain_text("Attention")
    expect(page.locator(".details .nodes")).to_contain_text("Softmax")

    button(page, "Delete model").click()
    button(dialog, "Cancel").click()
    page.get_by_role("link", name="Models").click()
    expect(page.get_by_role("row", name="my-encoder")).to_contain_text("1 fallback")
    button(page, "Delete my-encoder").click()
    button(dialog, "Delete").click()
    expect(page.get_by_role("rowheader")).to_have_text(["layers v1"])
    assert served.http.get("/models/my-encoder").status_code == 404


def offer(page, files):
    """The upload dialog, with these files in it."""
    expect(page.get_by_role("heading", level=1)).to_be_visible()
    drop(page, files)
    dialog = page.get_by_role("dialog", name="Upload a model")
    dialog.get_by_label("Options").fill(json.dumps(UNTUNED))
    return dialog


def test_uploading_again_keeps_the_name_and_a_taken_name_is_told(page, served, name):
    served.upload(name, adder(1)[:-3], wait=False)
    page.goto(f"/#/models/{name}")
    expect(page.locator(".notice")).to_contain_text("not an ONNX model")
    assert "curl" not in page.locator(".notice").inner_text()
    button(page, "Upload again").click()
    dialog = offer(page, {"model.onnx": adder(1)})
    field, taken = dialog.get_by_label("Name"), dialog.get_by_role("status")
    expect(field).to_have_value(name)
    field.fill("layers")
    expect(taken).to_contain_text("'layers' already exists, with 1 version. This upload replaces")
    field.fill("free")
    expect(taken).to_be_hidden()
    field.fill(name)
    button(dialog, "Upload a new version").click()
    expect(page.locator(".title .pill")).to_have_text("ready")
    assert served.answer(name, {"x": [1]}) == [2]
    assert served.http.get("/models/model").status_code == 404


def test_a_name_that_was_taken_while_the_dialog_was_open_stops_the_upload(page, served, name):
    page.goto("/")
    dialog = offer(page, {f"{name}.onnx": adder(2)})
    version = served.serve(name, adder(1))["version"]
    button(dialog, "Upload").dblclick(delay=50)
    expect(dialog.get_by_role("status")).to_contain_text(f"replaces version {version}")
    expect(button(dialog, "Upload a new version")).to_be_visible()
    assert served.get(f"/models/{name}")["versions"] == [version]


def test_only_a_deliberate_cancel_drops_an_upload_and_the_dialog_says_so(page, served, name):
    held = []
    page.route("**/models?wait=false", lambda route: held.append(route))
    page.goto("/")
    dialog = offer(page, {f"{name}.onnx": adder(1)})
    for cancel in (button(dialog, "Cancel").click, lambda: page.keyboard.press("Escape")):
        with page.expect_request("**/models?wait=false"):
            button(dialog, "Upload").click()
        cancel()
        expect(dialog.get_by_role("alert")).to_have_text("You cancelled the upload.")

    with page.expect_request("**/models?wait=false"):
        button(dialog, "Upload").click()
    page.keyboard.press("Enter")
    button(dialog, "Cancel").hover()
    page.mouse.down(click_count=2)  # the second half of a double click, wherever Cancel now is
    page.mouse.up(click_count=2)
    expect(dialog.locator("[aria-current]")).to_contain_text("Sending the files")
    held[-1].continue_()
    expect(page.get_by_role("heading", name=name)).to_be_visible()
    assert served.answer(name, {"x": [1]}) == [2]


def test_an_upload_outlasts_a_lost_answer_and_a_cut_during_its_build(page, served, name):
    def lose_answer(route):
        served.upload(name, adder(3), wait=False)
        route.abort()

    page.route("**/models?wait=false", lose_answer, times=1)
    page.route(f"**/models/{name}?version=*", lambda route: route.abort())
    page.goto("/")
    dialog = offer(page, {f"{name}.onnx": adder(3)})
    button(dialog, "Upload").click()
    expect(dialog.get_by_role("status")).to_contain_text("A build that has begun goes on")
    page.unroute(f"**/models/{name}?version=*")
    expect(page.get_by_role("heading", name=name)).to_be_visible()
    assert len(served.get(f"/models/{name}")["versions"]) == 1


def test_errors_name_the_file_at_fault_and_give_no_curl_advice(page, name, tmp_path):
    page.goto("/")
    dialog = offer(page, {"mine.onnx": adder(1)[:-3]})
    problem = dialog.get_by_role("alert")
    button(dialog, "Upload").click()
    expect(problem).to_contain_text("'mine.onnx' is not an ONNX model")
    assert problem.inner_text().endswith("compare its size with the original's.")

    drop(page, {"mine.onnx": adder(1), "good.json": b'{"x": [1]}', "inputs.json": b"[]"})
    button(dialog, "Upload").click()
    expect(problem).to_contain_text("The sample 'inputs.json' must be")

    (path := tmp_path / "mine.onnx").write_bytes(adder(1))
    dialog.locator("input[type=file]").first.set_input_files(path)
    path.unlink()
    button(dialog, "Upload").click()
    expect(problem).to_contain_text("'mine.onnx' has changed since you chose it")


def test_no_message_about_a_file_keeps_its_curl_advice(page, tmp_path):
    (tmp_path / "w.bin").touch()
    (tmp_path / "name.onnx").write_text("model.onnx")
    messages = [_explain_missing(tmp_path, ["sub/w.bin"])]
    messages.append("; ".join(other_format(tmp_path / "name.onnx")))
    page.goto("/")
    shown = page.evaluate(
        "async all => all.map((await import('./viewer/messages.js')).explain)", messages
    )
    assert ["curl" in text for text in messages + shown] == [True, True, False, False]
    assert "drop the whole folder" in shown[0]

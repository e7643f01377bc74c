"""Exporters' folders, and the box that tries a text, in a real browser."""

import json

import onnx
import pytest
from playwright.sync_api import expect

from tests import decoders
from tests import text_models as tiny
from tests.service.browser import button
from tests.service.harness import UNTUNED

pytestmark = pytest.mark.slow


def drop_folder(page, folder):
    """A script can't make a folder's entry, so the browser itself is told to drop one."""
    expect(page.get_by_role("heading", level=1)).to_be_visible()
    data = {"items": [], "files": [str(folder)], "dragOperationsMask": 1}
    browser = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": kind, "x": 200, "y": 200, "data": data})
    return page.get_by_role("dialog", name="Upload a model")


def send(page, dialog):
    dialog.get_by_label("Options").fill(json.dumps(UNTUNED))
    button(dialog, "Upload").click()
    expect(page.get_by_role("heading", name="Try a text")).to_be_visible(timeout=60_000)
    return page.locator(".trying")


def test_a_dropped_folder_embeds_texts(page, name, tmp_path):
    others = {"onnx/a.onnx": b"other", "onnx/a.onnx_data": b"other", "pytorch_model.bin": b"other"}
    folder = tiny.export(tmp_path / name, tiny.encoder(), tiny.MEAN | others, "onnx/model.onnx")
    (folder / "onnx/weights").mkdir()
    path = folder / "onnx/model.onnx"
    onnx.save(tiny.encoder(), path, save_as_external_data=True, location="weights/0.bin")
    page.goto("/")
    dialog = drop_folder(page, folder)
    expect(dialog.get_by_label("Name")).to_have_value(name)
    listed = dialog.locator(".files code")
    dialog.get_by_label("ONNX file").select_option("onnx/a.onnx")
    assert "a.onnx_data" in listed.all_inner_texts()
    dialog.get_by_label("ONNX file").select_option("onnx/model.onnx")
    sent = {"model.onnx", "weights/0.bin", "tokenizer.json", "1_Pooling/config.json"}
    assert set(listed.all_inner_texts()) == sent

    box = send(page, dialog)
    box.get_by_label("Text", exact=True).fill("fox den")
    box.get_by_label("Texts to compare").fill("a b c\n\nfox den")
    button(box, "Run").click()
    stock = tiny.Stock(tiny.encoder())
    own, other = (tiny.unit(stock(text).mean(0)) for text in ("fox den", "a b c"))
    expect(box.get_by_role("status")).to_contain_text(f"{tiny.WIDTH} numbers")
    cells = box.get_by_role("cell").all_inner_texts()
    assert cells[::2] == ["fox den", "a b c"]
    assert list(map(float, cells[1::2])) == pytest.approx([1, own @ other], abs=1e-4)


@pytest.mark.parametrize(
    ("labels", "fields", "rows"),
    [
        (1, {"Query": "fox", "Documents": "den\na b"}, {"den", "a b"}),
        (2, {"Text": "fox"}, {"LABEL_0", "LABEL_1"}),
    ],
    ids=["reranker", "classifier"],
)
def test_a_chosen_folder_gives_scores_best_first(page, name, tmp_path, labels, fields, rows):
    folder = tiny.export(tmp_path / name, tiny.with_head(labels), {})
    page.goto("/")
    page.get_by_role("button", name="Upload").first.click()
    dialog = page.get_by_role("dialog", name="Upload a model")
    with page.expect_file_chooser() as choosing:
        button(dialog, "a folder").click()
    choosing.value.set_files(folder)
    box = send(page, dialog)
    for label, text in fields.items():
        box.get_by_label(label).fill(text)
    button(box, "Run").click()
    expect(box.get_by_role("cell")).to_have_count(4)
    cells = box.get_by_role("cell").all_inner_texts()
    assert set(cells[::2]) == rows
    assert 1 >= float(cells[1]) >= float(cells[3]) >= 0


def test_a_folder_with_no_model_or_no_pooling_is_told_what_to_do(page, name, tmp_path):
    folder = tiny.export(tmp_path / name, tiny.encoder(), {"model.onnx": None})
    page.goto("/")
    dialog = drop_folder(page, folder)
    expect(dialog.get_by_role("alert")).to_contain_text("optimum-cli export onnx")
    button(dialog, "Cancel").click()
    dialog = drop_folder(page, tiny.export(folder, tiny.encoder(), {}))
    expect(send(page, dialog)).to_contain_text("upload it with the option pooling")


@pytest.mark.parametrize("label", ["Message", "Text to continue"])
def test_a_decoders_answer_streams_into_the_box(page, service, name, tmp_path, label):
    files = {} if label == "Message" else {"tokenizer_config.json": {}}
    page.goto("/")
    box = send(page, drop_folder(page, decoders.export(tmp_path / name, decoders.load(), files)))
    box.get_by_label(label).fill("the fox")
    with page.expect_response("**/completions") as exchange:
        button(box, "Run").click()
    assert exchange.value.headers["content-type"] == "text/event-stream"
    asked = exchange.value.request.post_data_json | {"stream": False}
    whole = service.http.post(exchange.value.url, json=asked).json()
    expect(box.get_by_role("status")).to_contain_text(
        f"{whole['usage']['completion_tokens']} token"
    )
    (choice,) = whole["choices"]
    expected = choice["message"]["content"] if "message" in choice else choice["text"]
    assert box.locator(".generated").text_content() == expected != ""

    box.get_by_label(label).fill("a" * 200)
    button(box, "Run").click()
    expect(box.get_by_role("alert")).to_contain_text("context holds 160")

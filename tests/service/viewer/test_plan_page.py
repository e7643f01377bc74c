"""A model's plan, in a real browser."""

import json
import re

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from fuseline_planner.contract.plan import Fallback
from tests.service.browser import MARKUP, button, pasted

pytestmark = pytest.mark.slow

AWKWARD = 'it\'s "$HOME" `id` \\n %s !é'


def test_the_plan_shows_its_figures_and_its_layers_folded(page, served):
    plan = served.get("/models/layers/plan")
    page.goto("/#/models/layers")
    expect(page.locator(".times")).to_have_text(["× 4"])  # noqa: RUF001
    tiles = page.locator(".tile")
    share = float(tiles.nth(0).locator(".headline").inner_text().split("%")[0])
    assert share == pytest.approx(100 * plan["work_share"], abs=0.1)
    expect(tiles.nth(0)).to_contain_text("% fell back")
    expect(tiles.nth(3)).to_contain_text(plan["batching"]["reason"][1:])
    shown = float(tiles.nth(2).locator(".headline").inner_text().split()[0])
    assert shown == pytest.approx(plan["verification"]["relative_error"], rel=0.05)
    assert page.locator(".repeat .box").count() == 7
    assert page.locator(".box").count() == len(plan["partitions"]) - 3 * 7
    assert page.locator(".edges path").count() > page.locator(".box").count()

    page.locator(".repeat .box", has_text="Attention").click()
    first = next(part for part in plan["partitions"] if part["engine"] == "attention")
    expect(page.locator(".details .nodes code")).to_have_text(first["nodes"])
    expect(page.locator(".details")).to_contain_text(first["kernel"])
    expect(page.locator(".details .timings")).to_have_count(len(first["timing"]) // 2)


def test_noise_is_not_shown_as_a_gain_and_a_failed_capture_rule_is_a_defect(page, served):
    plan = served.get("/models/layers/plan")
    timed = {"shapes": {"x": [2, 9]}, "stock_ms": 1.67, "planned_ms": 1, "noise": 0.7}
    defect = Fallback.because("execution", "the rule for Softmax raised KeyError").model_dump()
    portable = next(part for part in plan["partitions"] if part["engine"] == "portable")
    portable |= {"engine": "capture", "state": "fallback", "fallback": defect}
    page.route("**/models/layers/plan*", lambda route: route.fulfill(json=plan))
    for verdict, headline in (("same", "No gain"), ("faster", "1.67")):
        plan["speedup"] = [timed | {"verdict": verdict}]
        page.goto("about:blank")
        page.goto("/#/models/layers")
        speed = page.locator(".tile").nth(1)
        expect(speed.locator(".headline")).to_contain_text(headline)
        expect(speed).to_contain_text(f"{verdict}, noise 70%")
    first = page.locator(".finding").first
    expect(first.get_by_role("heading", name="Capture")).to_be_visible()
    expect(first).to_contain_text("This is a defect in Fuseline")


def test_each_layers_type_and_a_suggestion_are_shown(page, served):
    plan = served.get("/models/layers/plan")
    first, *others = (part for part in plan["partitions"] if part["precision"])
    first["precision"], plan["suggestion"] = "int8", "try the option"
    page.route("**/models/layers/plan*", lambda route: route.fulfill(json=plan))
    page.goto("/#/models/layers")
    expect(page.locator(".tile").nth(2)).to_contain_text(f"{len(others)} in fp32, 1 in int8.")
    expect(page.locator(".suggestion")).to_have_text("Suggestion: try the option.")
    page.locator(".box", has_text="Linear").first.click()
    expect(page.locator(".details .facts")).to_contain_text("Precisionint8")


def test_the_batching_tile_says_why_texts_of_different_lengths_run_apart(page, served):
    plan = served.get("/models/layers/plan")
    page.route("**/models/layers/plan*", lambda route: route.fulfill(json=plan))
    tile = page.locator(".tile").nth(3)
    for enabled, reason, lines in ((True, "no mask", 1), (True, None, 0), (False, "no mask", 0)):
        plan["batching"]["enabled"], plan["padding"]["reason"] = enabled, reason
        page.goto("about:blank")
        page.goto("/#/models/layers")
        expect(tile.locator(".headline")).to_have_text("On" if enabled else "Off")
        expect(tile.get_by_text("can't share a batch: no mask")).to_have_count(lines)


def test_placement_shows_on_a_card_alone_and_names_the_nodes_on_the_host(page, served):
    plan = served.get("/models/layers/plan")
    page.route("**/models/layers/plan*", lambda route: route.fulfill(json=plan))
    page.goto("/#/models/layers")
    expect(page.locator(".tile")).to_have_count(4)
    expect(page.locator(".placement")).to_have_count(0)
    nodes = [MARKUP, *map(str, range(13))]
    plan["placement"] = {
        "host_nodes": nodes,
        "copies": 2,
        "cuda_graphs": False,
        "reason": "it does",
    }
    page.reload()
    section = page.locator(".placement")
    for text in ("and 2 others", "2 copies between host and card", "Off. It does."):
        expect(section).to_contain_text(text)
    expect(section.get_by_role("button")).to_have_text([MARKUP])


def test_a_node_named_like_markup_shows_as_text(page):
    page.goto("/#/models/layers")
    miss = page.locator(".finding", has_text="near miss")
    expect(miss).to_contain_text("Softmax is over axis 2, not the keys")
    button(miss, MARKUP).click()
    expect(page.locator(".details .nodes")).to_contain_text(MARKUP)
    assert page.locator("main img").count() == 0


def test_the_keyboard_alone_opens_a_plan_and_walks_its_partitions_and_layers(page):
    def tab_to(selector):
        expect(page.locator(selector).first).to_be_visible()
        for _ in range(20):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"Tab does not reach {selector}")

    page.goto("/")
    tab_to("#open-layers")
    page.keyboard.press("Enter")
    tab_to(".box")
    before = page.locator(".box:has(~ .repeat)").count()
    for key in ("Home", *["ArrowDown"] * before, "ArrowRight", "ArrowRight", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator(".repeat .box").first).to_be_focused()
    expect(page.locator("#layer option:checked")).to_have_text("Layer 2 of 4")
    page.keyboard.press("End")
    expect(page.locator(".box").last).to_be_focused()
    tab_to(".command")


def test_a_narrow_window_needs_no_sideways_scrolling_and_dark_is_dark(page):
    page.set_viewport_size({"width": 360, "height": 700})
    for address, last in (("/", ".models"), ("/#/models/layers", ".box + .details")):
        page.goto(address)
        expect(page.locator(last)).to_be_visible()
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 360
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 248)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 21)")


def test_the_curl_line_works_when_pasted_whatever_the_inputs_are_called(page, served):
    page.goto("/#/models/layers")
    assert pasted(page.locator(".command").inner_text())["outputs"]["x5"]["shape"][-1] == 32

    kinds = onnx.TensorProto
    ports = {
        AWKWARD: (kinds.FLOAT, ["n", 3, 224, 224]),  # longer than an argument may be
        "__proto__": (kinds.STRING, [40]),
        "flag": (kinds.BOOL, []),
        "nothing": (kinds.INT32, [2, 0]),
    }
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Identity", [name], [f"{name}'"]) for name in ports],
        "awkward",
        [onnx.helper.make_tensor_value_info(name, *form) for name, form in ports.items()],
        [onnx.helper.make_tensor_value_info(f"{name}'", *form) for name, form in ports.items()],
    )
    model = onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 18)]
    )
    served.serve("awkward", model.SerializeToString(), activate=False)
    page.goto("/#/models/awkward")
    outputs = pasted(page.locator(".command", has_text="awkward").inner_text())["outputs"]
    served.http.delete("/models/awkward")
    assert outputs[f"{AWKWARD}'"]["shape"][1:] == [3, 224, 224]
    assert np.all(np.equal(outputs[f"{AWKWARD}'"]["data"], 1))
    assert [outputs[f"{name}'"]["data"] for name in list(ports)[1:]] == [["1"] * 40, [True], []]


def stack(*layers):
    """Partitions in a chain. A `+` also reads the input of its layer, and a `*` a shared mask."""
    parts, mask = [], None

    def add(engine, *reads):
        part = {"engine": engine, "state": "applied", "nodes": [f"n{len(parts)}"]}
        parts.append(part | {"id": len(parts), "reads": sorted({*reads} - {None})})
        return len(parts) - 1

    last = None
    for layer in layers:
        entry = last
        for engine in layer:
            if engine == "*" and mask is None:
                mask = add("m")
            last = add(engine, last, {"+": entry, "*": mask}.get(engine))
    return parts


def test_layers_fold_by_their_structure(page):
    crossing = stack("e", "qal+", "qal+")
    crossing[6]["reads"].append(0)  # as a decoder's second attention reads the encoder
    cases = {
        "me 30(q*l+) h": stack("e", *["q*l+"] * 30, "h"),
        "exbcy 5(abc+) zbc+": stack("e", "xbcy", *["abc+"] * 5, "zbc+"),
        "e 3(ab+) p 4(xyz+)": stack("e", *["ab+"] * 3, "p", *["xyz+"] * 4),
        "eaa+aa+": stack("e", "aa+", "a", "a+"),  # alike, but joined differently
        "eqal+qal+": crossing,
        "ell": stack("e", "ll"),
        "e 2000(abc+)": stack("e", *["abc+"] * 2000),
        "": [],
    }
    page.goto("/")
    folded = page.evaluate(
        """async cases => {
            const {fold} = await import("./viewer/plan/folding.js");
            return JSON.parse(cases).map(parts => fold(parts).map(layers => {
                const word = layers[0].map(part => part.engine).join("");
                return layers.length > 1 ? `${layers.length}(${word})` : word;
            }).join(" "));
        }""",
        json.dumps([*cases.values()]),
    )
    assert folded == [*cases]


def test_each_state_has_one_word_in_boxes_legend_and_details(page, served):
    plan = served.get("/models/layers/plan")
    defect = Fallback.because("execution", "it raised KeyError").model_dump()
    plan["partitions"][-1] |= {"state": "fallback", "fallback": defect}
    plan["partitions"][-2] |= {"state": "inherited", "fallback": None}
    page.route("**/models/layers/plan*", lambda route: route.fulfill(json=plan))
    page.goto("/#/models/layers")
    words = ["applied", "inherited", "fallback", "unexpected fallback", "portable"]
    expect(page.locator(".legend li")).to_have_text(words)
    for entry, word in zip(page.locator(".legend li").all(), words, strict=True):
        boxes = page.locator(f".box[data-tone={entry.get_attribute('data-tone')}]")
        assert set(boxes.locator(".state").all_inner_texts()) == {word}
        boxes.first.click()
        assert page.locator(".details .pill").inner_text().split(":")[0] == word


def test_only_a_kernel_that_is_faster_than_orts_is_drawn_as_a_win(page, served):
    plan = served.get("/models/layers/plan")
    page.route("**/models/layers/plan*", lambda route: route.fulfill(json=plan))
    timed = {"shapes": {}, "stock_ms": 1, "planned_ms": 2, "noise": 0.1, "verdict": "slower"}
    plan["speedup"], green = [timed], "rgb(9, 120, 92)"
    for ms, text in ((0.5, r"2\.00."), (1.1, "similar"), (2, r"2\.00. slower")):
        for part in plan["partitions"]:
            part["timing"] = {"large_ms": ms, "large_stock_ms": 1}
        page.goto("about:blank")
        page.goto("/#/models/layers")
        box = page.locator(".box[data-tone=applied]").first
        box.click()
        for scope, label in ((box, ".verdict"), (page.locator(".details"), "h4 b")):
            expect(scope.locator(label)).to_have_text(re.compile(f"^{text}$"))
            ink = scope.locator(label).evaluate("e => getComputedStyle(e).color")
            bar = scope.locator(".ours").evaluate("e => getComputedStyle(e).backgroundColor")
            assert ink == bar
            assert (ink == green) == (ms < 1)
    expect(page.locator(".headline").nth(1)).to_contain_text("slower than stock ORT")

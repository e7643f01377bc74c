"""Operators, functions and sizes that are refused before anything is expanded or run."""

import onnx
import pytest

from fuseline_kernels.operator import DOMAIN
from fuseline_planner.contract.errors import ModelError, ModelTooLarge, UnsupportedModel
from fuseline_planner.contract.limits import Limits
from fuseline_planner.loading.load import load_model
from tests.planner.building import Workshop, normal, parse, save

PORTS = "(float[n] x, bool c) => (float[n] y)"


def define(name, body, domain="local"):
    return (
        f'<domain: "{domain}", opset_import: ["": 18, "local": 1]> {name} (x, c) => (y) {{{body}}}'
    )


def branch(call, depth=1):
    """An operator call that gives `y`, inside `depth` Ifs."""
    for level in range(depth):
        call = f"""If(c)<then_branch = t () => (float[n] t{level}) {{ t{level} = {call} }},
                         else_branch = e () => (float[n] e{level}) {{ e{level} = Neg(x) }}>"""
    return call


def tower(height, calls, leaf="y = Neg(x)", top=True):
    """Each function calls the one below it `calls` times."""
    functions = [define("F0", leaf)]
    for level in range(1, height):
        names = ["x", *(f"v{number}" for number in range(1, calls)), "y"]
        body = (f"{names[n + 1]} = local.F{level - 1}({names[n]}, c)" for n in range(calls))
        functions.append(define(f"F{level}", " ".join(body)))
    call = f"local.F{height - 1}(x, c)" if top else "Neg(x)"
    return parse(f"{PORTS} {{ y = {call} }} {' '.join(functions)}")


PLACES = {
    "graph": lambda call: f"{{ y = {call} }}",
    "dead node": lambda call: f"{{ y = Neg(x) dead = {call} }}",
    "subgraph": lambda call: f"{{ y = {branch(call, 3)} }}",
    "function": lambda call: "{ y = local.F(x, c) }" + define("F", f"y = {branch(call)}"),
    "unused function": lambda call: "{ y = Neg(x) }" + define("F", f"y = {call}"),
}


@pytest.mark.parametrize("place", PLACES)
def test_operators_that_bring_code_are_refused_at_any_depth(tmp_path, place):
    for operator, said in [
        (f"{DOMAIN}.Kernel", "upload the original model"),
        ("com.microsoft.EPContext", "an EPContext node, which holds compiled code"),
        ("com.microsoft.Snpe", "compiled code"),
        ("com.microsoft.nchwc.Conv", "optimised it for one machine"),
        ("ai.onnx.contrib.PyOp", "'PyOp' is of the unknown domain 'ai.onnx.contrib'"),
        ("local.Undefined", "unknown domain 'local'"),
    ]:
        with pytest.raises(UnsupportedModel, match=said):
            load_model(save(tmp_path, parse(PORTS + PLACES[place](f"{operator}(x)"))))


@pytest.mark.parametrize(("domain", "name"), [(DOMAIN, "Kernel"), ("com.microsoft", "EPContext")])
def test_a_function_of_the_same_name_does_not_excuse_them(tmp_path, domain, name):
    text = f"{PORTS} {{ y = {domain}.{name}(x, c) }} {define(name, 'y = Neg(x)', domain)}"
    with pytest.raises(UnsupportedModel, match=r"upload (the original model|the model that)"):
        load_model(save(tmp_path, parse(text)))


def test_orts_own_operators_and_a_domain_that_is_only_imported_are_served(tmp_path):
    model = parse("(float[n] x) => (float[n] y) { y = com.microsoft.Gelu(x) }")
    for domain in ("com.microsoft", "com.example"):
        model.opset_import.add(domain=domain, version=1)
    shop = Workshop(tmp_path, model)
    shop.build()
    assert shop.error({"x": normal(9)}) < 1e-4


@pytest.mark.parametrize("top", ["local.F(x, c)", "Neg(x)"], ids=["called", "unused"])
@pytest.mark.parametrize(
    "functions",
    [
        define("F", "y = local.F(x, c)"),
        define("F", "y = local.G(x, c)") + define("G", f"y = {branch('local.F(x, c)', 2)}"),
    ],
    ids=["itself", "through another's subgraph"],
)
def test_a_recursive_function_is_refused(tmp_path, top, functions):
    with pytest.raises(UnsupportedModel, match=r"the function '[FG]' is recursive"):
        load_model(save(tmp_path, parse(f"{PORTS} {{ y = {top} }} {functions}")))


def test_a_function_may_not_be_defined_twice_or_take_a_graph(tmp_path):
    model = tower(1, 1)
    model.functions.append(model.functions[0])
    with pytest.raises(ModelError, match="'F0' twice"):
        load_model(save(tmp_path, model))
    model = tower(1, 1)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("body", tower(1, 1).graph))
    with pytest.raises(UnsupportedModel, match="'F0' takes a graph"):
        load_model(save(tmp_path, model))


def test_nodes_are_counted_as_inlining_leaves_them(tmp_path):
    path = save(tmp_path, tower(3, 3, leaf=f"y = {branch('Abs(x)')}"))
    assert len(list(load_model(path, Limits(nodes=27)).graph.all_nodes())) == 27
    with pytest.raises(ModelTooLarge, match=r"more than 26 nodes.*FUSELINE_MAX_NODES"):
        load_model(path, Limits(nodes=26))


@pytest.mark.parametrize("how", [{}, {"leaf": ""}, {"top": False}], ids=["full", "empty", "unused"])
def test_functions_that_expand_exponentially_are_refused_unexpanded(tmp_path, how):
    with pytest.raises(ModelTooLarge, match="more than 200,000 nodes"):
        load_model(save(tmp_path, tower(15, 20, **how)), Limits(nodes=200_000, nesting=16))


def test_nesting_counts_subgraphs_and_calls_together(tmp_path):
    path = save(tmp_path, tower(3, 1, leaf=f"y = {branch('Abs(x)', 2)}"))
    assert len(load_model(path, Limits(nesting=5)).graph) == 1
    with pytest.raises(ModelTooLarge, match=r"more than 4 deep.*FUSELINE_MAX_NESTING"):
        load_model(path, Limits(nesting=4))


def test_nesting_past_what_python_or_protobuf_could_follow_is_named(tmp_path):
    with pytest.raises(ModelTooLarge, match="more than 16 deep"):
        load_model(save(tmp_path, tower(1500, 1)), Limits(nesting=16))
    graph = (model := tower(1, 1)).graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    (tmp_path / "deep.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ModelTooLarge, match="nesting"):
        load_model(tmp_path / "deep.onnx")

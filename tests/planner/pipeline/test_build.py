import numpy as np
import pytest

from fuseline_kernels.targets import select
from fuseline_planner.contract.errors import InvalidOptions
from tests.kernels.cuda.fixtures import standin  # noqa: F401
from tests.planner.building import MemoryCache, Workshop, layers, normal, outcomes, parse, save

NORM = "(float[n, 32] x) => (float[n, 32] y) { y = LayerNormalization(x, scale) }"
PRODUCT = "(float[8, 32] x) => (float[8, 32] y) { p = MatMul(x, w) y = Relu(p) }"


def test_what_is_built_runs_without_the_upload(tmp_path):
    source = save(tmp_path / "upload", layers(), save_as_external_data=True, size_threshold=0)
    shop, feeds = Workshop(tmp_path, source), {"x": normal(2, 5, 32)}
    shop.build(disabled_engines=["residual_norm"])
    expected = shop.expected(feeds)["y"]
    source.parent.rename(tmp_path / "gone")
    np.testing.assert_allclose(shop.runner().run(feeds).outputs["y"], expected, atol=1e-4)
    written = {path.name for path in shop.output.iterdir()}
    assert written == {"model.onnx", "model.onnx.data", "plan.json", "bounds.json"}


def test_the_upload_is_never_overwritten(tmp_path):
    shop = Workshop(tmp_path, layers())
    shop.output = shop.source.parent
    with pytest.raises(InvalidOptions, match="could be overwritten"):
        shop.build()


def test_an_offline_target_compiles_and_says_that_nothing_ran(tmp_path):
    shop, cache = Workshop(tmp_path, parse(NORM, scale=normal(32))), MemoryCache()
    plan = shop.build(backend=select("sm_90"), tuning="measure", cache=cache).plan
    assert (plan.target, outcomes(plan), plan.speedup) == ("sm_90", ["applied"], ())
    assert (plan.verification.scope, plan.runtime.provider) == ("none", "cuda")
    assert {path.read_bytes()[:4] for path in shop.output.glob("kernels/*.cubin")} == {b"\x7fELF"}
    assert shop.build(backend=select("sm_90"), tuning="measure", cache=cache).plan_cached


@pytest.mark.slow
@pytest.mark.usefixtures("standin")
@pytest.mark.parametrize("precision", ["auto", "fp32", "fp16", "bf16"])
def test_cuda_kernels_pass_verification_at_each_precision(tmp_path, precision):
    shop = Workshop(tmp_path, parse(PRODUCT, w=normal(32, 32)))
    plan = shop.build(backend=select("cuda", staged=True), precision=precision).plan
    assert (outcomes(plan), plan.partitions[0].note) == (["applied"], None)
    assert plan.verification.scope == "model"
    assert shop.error({"x": normal(8, 32)}) < plan.verification.tolerance


@pytest.mark.slow
@pytest.mark.usefixtures("standin")
@pytest.mark.parametrize(
    ("options", "size", "said"),
    [({"precision": "fp16"}, 1e5, "own precision"), ({"tolerance": 1e-5}, 1, "full fp32")],
    ids=["overflow", "tf32"],
)
def test_a_cuda_kernel_returns_to_a_precision_that_will_do(tmp_path, options, size, said):
    shop = Workshop(tmp_path, parse(PRODUCT, w=normal(32, 32) * size))
    plan = shop.build(backend=select("cuda", staged=True), **options).plan
    assert (outcomes(plan), plan.verification.scope) == (["applied"], "model")
    assert said in plan.partitions[0].note

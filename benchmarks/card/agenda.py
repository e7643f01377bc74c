"""All that is run, the most telling first: whole models, kernels' times, then every check."""

from collections import defaultdict
from functools import partial
from itertools import chain, product, zip_longest

from benchmarks.card import checks, hosted, served, timing
from benchmarks.card.jobs import Phase
from benchmarks.card.machine import Machine
from benchmarks.card.models import MODELS
from benchmarks.card.rows import AT_INT8, ROWS
from benchmarks.conformance.cuda_cases import INT8_CASES
from benchmarks.conformance.exports import FIXTURES, QUANTISED, VARIED, WHOLLY_OURS


def _cases_in_turn() -> list[str]:
    """Time may run out, so one case of each kernel comes before the second of any."""
    by_kernel = defaultdict(list)
    for name, case in checks.ALL_CASES.items():
        by_kernel[type(case.problem)].append(name)
    return list(filter(None, chain(*zip_longest(*by_kernel.values()))))


def agenda(machine: Machine) -> list[Phase]:
    """A phase that takes times follows one that checks the same kernels, and so compiles them."""
    rows = [
        (name, precision) for precision in ("fp16", "auto") for name in ROWS if name not in AT_INT8
    ]
    rows += [(name, "int8") for name in AT_INT8]
    exports = [(path.stem, "auto") for path in sorted(FIXTURES.glob("*.onnx"))]
    exports += [(f"{name}.dynamo", p) for p in ("fp16", "bf16", "fp32") for name in VARIED]
    if machine.ort_kernel_problem and not machine.provider_problem:  # the rest would be refused
        exports = [(name, p) for name, p in exports if name.partition(".")[0] in WHOLLY_OURS]
    exports[:0] = [(name, "auto") for name in QUANTISED]
    exports += [(f"{name}.dynamo", "int8") for name in ("minilm", "smollm")]
    servable = () if machine.provider_problem else MODELS

    models = {f"model/{model}": partial(hosted.check, machine, model) for model in MODELS}
    as_served = {f"served/{model}": partial(served.race, machine, model) for model in servable}
    under_host = {f"hosted/{model}": partial(hosted.race, machine, model) for model in MODELS}
    tiles = {f"tiles/{n}/{p}": partial(checks.tiles, machine, n, p) for n, p in rows}
    times = {f"time/{n}/{p}": partial(timing.measure, machine, n, p) for n, p in rows}
    cases = [(name, "int8") for name in INT8_CASES]
    cases += product(_cases_in_turn(), ("auto", "fp32", "fp16", "bf16"))
    kernels = {f"kernel/{n}/{p}": partial(checks.kernel, machine, n, p) for n, p in cases}
    fixtures = {f"fixture/{n}/{p}": partial(checks.fixture, machine, n, p) for n, p in exports}
    tuned = {f"tuned/{m}": partial(served.race, machine, m, tuned=True) for m in servable[:1]}
    return [
        Phase("models", 0.2, models, few=True),
        Phase("served_times", 0.3, as_served, alone=True),
        Phase("hosted_times", 0.2, under_host, alone=True),
        Phase("tiles", 0.15, tiles),
        Phase("kernel_times", 0.15, times, alone=True),
        Phase("kernels", 0.15, kernels),
        Phase("fixtures", 0.15, fixtures),
        Phase("tuned_times", 0.15, tuned, alone=True),
    ]

"""All that is run. Where time may run out, one job of each kind comes before the second of any."""

from collections import defaultdict
from functools import partial
from itertools import chain, zip_longest

from benchmarks.card import checks, models, timing
from benchmarks.card.jobs import Phase
from benchmarks.card.machine import Machine
from benchmarks.card.rows import ROWS
from benchmarks.conformance.cuda_cases import CASES
from benchmarks.conformance.exports import FIXTURES, VARIED


def _cases_in_turn() -> list[str]:
    by_kernel = defaultdict(list)
    for name, case in CASES.items():
        by_kernel[type(case.problem)].append(name)
    return list(filter(None, chain(*zip_longest(*by_kernel.values()))))


def agenda(machine: Machine) -> list[Phase]:
    rows = [(name, precision) for precision in ("fp16", "auto") for name in ROWS]
    # The first also compile, on every core, what is later timed alone.
    kernels = {f"tiles/{n}/{p}": partial(checks.tiles, machine, n, p) for n, p in rows} | {
        f"kernel/{name}/{precision}": partial(checks.kernel, machine, name, precision)
        for name in _cases_in_turn()
        for precision in ("auto", "fp32", "fp16", "bf16")
    }
    exports = [(path.stem, "auto") for path in sorted(FIXTURES.glob("*.onnx"))]
    exports += [(f"{name}.dynamo", p) for p in ("fp16", "bf16", "fp32") for name in VARIED]
    fixtures = {f"fixture/{n}/{p}": partial(checks.fixture, machine, n, p) for n, p in exports}
    times = {f"time/{n}/{p}": partial(timing.measure, machine, n, p) for n, p in rows}
    whole = {
        f"model/{name}/{kind}" + "/tuned" * tuned: partial(models.race, machine, name, kind, tuned)
        for name, kind, tuned in models.RACES
        if not (machine.from_gpu and machine.provider_problem)
    }
    return [
        Phase("kernels", 0.3, kernels),
        Phase("fixtures", 0.25, fixtures),
        Phase("kernel_times", 0.15, times, alone=True),
        Phase("model_times", 0.3, whole, alone=True),
    ]

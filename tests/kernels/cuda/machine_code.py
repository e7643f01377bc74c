"""What NVIDIA's cuobjdump says of our cubins."""

import re

from benchmarks.conformance.cuda_accuracy import everywhere
from fuseline_kernels.cuda import cuobjdump


def configured(backend, problem, precision, **wanted):
    """A candidate that has an offered configuration with these values in every bucket."""
    return next(
        everywhere(candidate, bucket)
        for candidate in backend.candidates(problem, precision)
        for bucket in reversed(range(len(candidate.configs)))
        if wanted.items() <= dict(candidate.configs[bucket]).items()
    )


def launches(backend, problem, candidates):
    """Those with distinct cubins."""
    backend.prepare((problem, candidate) for candidate in candidates)
    programs = [backend.build(problem, candidate) for candidate in candidates]
    found = (launch for each in programs for bucket in each.buckets for launch in bucket.launches)
    return list({launch.code.cubin: launch for launch in found}.values())


def resources(launch):
    return cuobjdump.resources(launch.code.cubin)


def listing(launch):
    """By address: each instruction's predicate, name and operands."""
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+)?\s*([A-Z][\w.]*)([^;]*);"
    found = re.findall(pattern, cuobjdump.dump(launch.code.cubin, "-sass"))
    return {
        int(at, 16): (guard, name, re.split(r",\s*", rest.strip()))
        for at, guard, name, rest in found
    }


def instructions(launch):
    return {name for _, name, _ in listing(launch).values()}


def _registers(operand, count):
    found = re.fullmatch(r"R(\d+)", operand)
    return frozenset(range(int(found[1]), int(found[1]) + count) if found else ())


def _written(name, operands):
    parts = name.split(".")
    if "128" in parts or name.startswith("LDSM") and parts[-1] == "4":  # noqa: RUF021
        return _registers(operands[0], 4)
    pair = {"64", "WIDE", "CS2R"} & set(parts) or name.startswith("LDSM") and parts[-1] == "2"  # noqa: RUF021
    return _registers(operands[parts[0] == "SHFL"], 2 if pair else 1)


def wgmma_races(code):
    """Where, on some path, a register is written while a wgmma in flight has it as an operand."""
    races, seen, pending = set(), set(), [(0, (frozenset(),))]
    while pending:
        state = pending.pop()
        if state in seen or state[0] not in code:
            continue
        seen.add(state)
        at, groups = state  # the last group is not yet committed
        guard, name, operands = code[at]
        if name.startswith(("HGMMA", "IGMMA")):
            groups = (*groups[:-1], groups[-1] | _registers(operands[1], 4))
            groups = (*groups[-16:], frozenset()) if operands[-1] == "gsb0" else groups
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[1], 16) :]
        elif _written(name, operands) & frozenset().union(*groups):
            races.add(at)
        if name.startswith("BRA"):
            pending.append((int(operands[-1], 16), groups))
        if guard or len(operands) > 1 or not name.startswith(("BRA", "EXIT")):
            pending.append((at + 16, groups))
    return races

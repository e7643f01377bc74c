"""Turns guards into the range of sizes that each axis may have, by trying the sizes."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from fuseline_kernels.extents import Extent, Guard, atoms_in, substitute, symbols, terms
from fuseline_kernels.tensors import Array
from fuseline_planner.bounds.scanning import holding
from fuseline_planner.contract.bounds import SizeRange, SizeRules

_MOST_SIZES = 1 << 21  # that are tried along one axis
_SAMPLES = 1 << 13  # sizes tried to confirm that a guard on several axes splits into one for each


def size_rules(guards: Iterable[Guard]) -> SizeRules:
    by_axis: defaultdict[str, list[Guard]] = defaultdict(list)
    others: list[Guard] = []
    for guard in sorted(guards, key=lambda guard: len(symbols(guard.left, guard.right))):
        for part in _simplified(guard, by_axis):
            match sorted(symbols(part.left, part.right)):
                case [name]:
                    by_axis[name].append(part)
                case [_, *_]:
                    others.append(part)
    ranges = {}
    for name, own in by_axis.items():
        if found := _range(name, own):
            ranges[name] = found
        else:
            others += own
    return SizeRules(ranges=ranges, others=tuple(others))


def _period(extent: Extent) -> int:
    """Over this many sizes, the extent's divisions all come round again."""
    period = 1
    for atom in {atom for atoms, _ in terms(extent) for atom in atoms if atom.operands}:
        a, b = atom.operands
        step = math.lcm(*(factor for _, factor in terms(b))) if atom.kind == "div" else 1
        period = math.lcm(period, _period(a) * step, _period(b))
    return period


def _reach(guard: Guard) -> int:
    """How many sizes to try, so that in the second half of them the guard only repeats itself."""
    slack = guard.right - guard.left
    inner = [x for atom in atoms_in(slack) if atom.kind != "div" for x in atom.operands]
    numbers = (factor for extent in (slack, *inner) for atoms, factor in terms(extent) if not atoms)
    return 4 * _period(slack) * (sum(map(abs, numbers)) + 4)


def _range(name: str, guards: Sequence[Guard]) -> SizeRange | None:
    """The range that holds just the sizes at which the guards do, if there is one."""
    periods = math.lcm(*(_period(guard.left - guard.right) for guard in guards))
    count = max(4 * periods, *map(_reach, guards))
    if count > _MOST_SIZES:
        return None
    sizes = np.arange(1, count + 1)
    held = holding(guards, {name: sizes})
    if not held.any():
        return None
    least, last = sizes[held][[0, -1]].tolist()
    most = last if last <= count // 2 else None
    span = held[least - 1 : most]
    for period in (n for n in range(1, periods + 1) if periods % n == 0):
        if (span[period:] == span[:-period]).all():
            remainders = sorted(((least + np.flatnonzero(span[:period])) % period).tolist())
            if least == min(n or period for n in remainders) and holding(guards, {name: 0}):
                least = 0  # as for a cache that is still empty
            return SizeRange(least=least, most=most, period=period, remainders=tuple(remainders))
    return None


def _simplified(guard: Guard, known: Mapping[str, Sequence[Guard]]) -> list[Guard]:
    """Guards on fewer axes that hold just where this one does, at sizes that pass the `known`.

    A Reshape into patches gives one equation in batch, height and width. It holds whatever the
    batch is, and only if both of the others divide.
    """
    names = sorted(symbols(guard.left, guard.right))
    plain = all(atom.kind == "symbol" for atom in atoms_in(guard.left, guard.right))
    if len(names) == 1 or plain or (count := _reach(guard)) > _MOST_SIZES:
        return [guard]
    sizes = np.arange(1, count + 1)
    allowed = {name: holding(known.get(name, ()), {name: sizes}) for name in names}
    random = np.random.default_rng(0)
    if not all(map(np.any, allowed.values())):
        return [guard]
    # Equal sizes come first: with many axes, chance alone would seldom make the guard hold.
    tried = {name: np.append(sizes, _drawn(random, sizes[allowed[name]])) for name in names}
    held = holding([guard, *(own for name in names for own in known.get(name, ()))], tried)
    if not held.any():
        return [guard]
    base = {name: int(tried[name][held][0]) for name in names}

    def only(kept: Collection[str]) -> Guard:
        rest = {name: base[name] for name in names if name not in kept}
        return Guard(substitute(guard.left, rest), guard.relation, substitute(guard.right, rest))

    def same(parts: Iterable[Guard]) -> bool:
        return bool((holding(parts, samples) == holding([guard], samples)).all())

    with suppress(ZeroDivisionError):
        separate, samples = [only([name]) for name in names], {}
        for name, part in zip(names, separate, strict=True):
            good = allowed[name] & holding([part], {name: sizes})
            samples[name] = _drawn(random, sizes[good], sizes[allowed[name]])
        if same(separate):
            return separate
        fewer = only([name for name in names if not same([only({*names} - {name})])])
        if same([fewer]):
            return [fewer]
    return [guard]


def _drawn(random: np.random.Generator, *pools: Array) -> Array:
    """Evenly from each pool, and small sizes more often: the exceptions lie among them."""
    picks = [pool[(len(pool) * random.random(_SAMPLES) ** 3).astype(int)] for pool in pools]
    return random.permutation(np.concatenate(picks))

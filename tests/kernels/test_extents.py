import operator
import random

import pytest

from fuseline_kernels.extents import (
    Guard,
    ceil_div,
    evaluate,
    exact_div,
    floor_div,
    maximum,
    minimum,
    never_negative,
    product,
    substitute,
    symbol,
    symbol_name,
    symbols,
)

A, B = symbol("a"), symbol("b")
# Each operation on extents, beside the same one on integers.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (minimum, min),
    (maximum, max),
]


def random_extent(chance, sizes, depth):
    """An extent, and its value in plain integer arithmetic."""
    if depth == 0:
        constant = chance.randint(-4, 6)
        return chance.choice([(A, sizes["a"]), (B, sizes["b"]), (constant, constant)])
    (x, m), (y, n) = (random_extent(chance, sizes, depth - 1) for _ in range(2))
    if n != 0 and chance.random() < 0.25:
        return floor_div(x, y), m // n
    symbolic, plain = chance.choice(OPERATIONS)
    return symbolic(x, y), plain(m, n)


def test_simplifying_never_changes_a_value_or_misjudges_a_sign():
    chance = random.Random(0)
    for _ in range(1500):
        sizes = {"a": chance.randint(0, 9), "b": chance.randint(0, 9)}
        extent, value = random_extent(chance, sizes, 3)
        assert evaluate(extent, sizes) == value, (extent, sizes)
        assert value >= 0 or not never_negative(extent), (extent, sizes)


def test_equal_polynomials_are_equal_however_they_were_built():
    assert (A + B) * (A - B) == A * A - B * B
    assert hash(product([A, 2, B])) == hash(B * A + A * B)
    assert minimum(A, B) == minimum(B, A)


def test_what_cancels_becomes_a_plain_integer():
    assert type(A + 3 - A) is int
    assert A * 0 == 0


def test_exact_division_gives_a_quotient_only_without_a_remainder():
    assert exact_div(6 * A * B + 6 * B, 2 * A + 2) == 3 * B
    for dividend, divisor in [(A + 1, 2), (A, B), (7, 2), (A, 0)]:
        assert exact_div(dividend, divisor) is None


def test_division_takes_out_what_divides():
    assert floor_div(8 * A + 3, 4) == 2 * A
    assert ceil_div(8 * A + 3, 4) == 2 * A + 1


def test_a_bound_that_always_holds_is_dropped():
    assert minimum(A, A + B) == A
    assert maximum(A, 0) == A
    assert minimum(A, 512) != A


def test_symbols_are_found_inside_functions():
    assert symbols(minimum(A, 512), 3, floor_div(B, 2)) == {"a", "b"}
    assert [symbol_name(each) for each in (A, 2 * A, A + 1, 4)] == ["a", None, None, None]


def test_substitution_simplifies_again():
    assert substitute(floor_div(A, 4) + minimum(A, B), {"a": 4 * B}) == 2 * B


def test_evaluating_names_the_missing_size():
    with pytest.raises(KeyError, match="b"):
        evaluate(A + B, {"a": 1})


def test_a_guard_compares_sizes_and_explains_itself():
    limit = Guard(A, "<=", 512)
    assert limit.holds({"a": 512})
    assert not limit.holds({"a": 513})
    assert not Guard(A, "==", B).holds({"a": 1, "b": 2})
    assert (str(limit), str(Guard(A, "<=", 512, "a short text"))) == ("a <= 512", "a short text")

"""Prints output. Text from a model file or a server is escaped, so it can't control a terminal."""

import json
import sys
from collections.abc import Collection, Iterable, Sequence

from fuseline_service.logs import printable


def print_lines(*lines: str) -> None:
    print(*map(printable, lines), sep="\n")


def print_warnings(warnings: Iterable[str]) -> None:
    """Prints to standard error, so that JSON on standard output stays valid."""
    sys.stdout.flush()
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))  # in ASCII, which leaves no control character bare


def print_table(rows: Iterable[Sequence[object]], *, left: Collection[int] = (0,)) -> None:
    """Plain columns that are never cut or wrapped, so that `grep` and `awk` can read them."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.ljust(widths[n]) if n in left else cell.rjust(widths[n])
            for n, cell in enumerate(row)
        )
        print("  ".join(padded).rstrip())

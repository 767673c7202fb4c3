"""Plain tables for a terminal or a pipe, which no width cuts short."""

from collections.abc import Sequence

from moesplit.host.process import printable


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str]], indent: int = 0) -> None:
    lines = [[printable(" ".join(cell.split())) for cell in row] for row in [titles, *rows] if row]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print(" " * indent + "  ".join(map(str.ljust, line, widths)).rstrip())

"""What a table is, and how it is printed."""

from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    peers: list[str]
    rounds: int
    seconds: float
    scale: float
    minutes: float

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def among(self, peers: Iterable[str]) -> list[str]:
        return [name for name in peers if name in self.peers]


@dataclass(frozen=True)
class Row:
    cells: list[str]
    target: str = ""
    met: bool | None = None


Rows = AsyncIterator[Row]
Case = Callable[[Options], Rows]


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    cases: dict[str, Case]
    by_name_only: tuple[str, ...] = ()  # cases too slow to run unasked

    def print_head(self) -> None:
        print(f"\n### {self.title}\n")
        print_cells(["Case", *self.columns, "Target", "Met"])
        print("|---" * (len(self.columns) + 3) + "|")

    def print_row(self, case: str, row: Row) -> None:
        blanks = [""] * (len(self.columns) - len(row.cells))
        print_cells([f"`{case}`", *row.cells, *blanks, row.target, {None: "", True: "yes", False: "**no**"}[row.met]])


def print_cells(cells: list[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def at_most(cells: list[str], figure: float, limit: float, unit: str) -> Row:
    return Row(cells, f"at most {limit:g}{unit}", figure <= limit)

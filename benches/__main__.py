"""Prints the benchmark tables as Markdown. Exits 1 if a target is missed or a case fails.

It needs two idle cores: a timed proxy runs on CPU 0, the load and the upstream on CPU 1.
"""

import argparse
import asyncio
import os
import re
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

from benches.harness.report import Options, Row, Table
from benches.harness.servers import PEERS
from benches.tables import database, fills, hits, latency, memory, operations, scripts, soak, streams, writes, zipf

TABLES = {
    "speed": scripts.SPEED,
    "storms": scripts.STORMS,
    "hits": hits.HITS,
    "scaling": hits.SCALING,
    "fills": fills.TABLE,
    "streams": streams.TABLE,
    "latency": latency.TABLE,
    "operations": operations.TABLE,
    "memory": memory.TABLE,
    "zipf": zipf.TABLE,
    "writes": writes.TABLE,
    "database": database.TABLE,
    "overload": scripts.OVERLOAD,
    "soak": soak.TABLE,
}


def chosen(names: list[str]) -> dict[str, list[str]]:
    cases: dict[str, list[str]] = {}
    for name in names or [name for name in TABLES if name != "soak"]:
        key, _, case = name.partition(".")
        table = TABLES.get(key)
        if not table or (case and case not in table.cases):
            sys.exit(f"no table or case `{name}`; --help lists them")
        cases.setdefault(key, []).extend([case] if case else [c for c in table.cases if c not in table.by_name_only])
    return cases


async def run(table: Table, case: str, options: Options) -> bool:
    """A case that fails gets a row that says so, and the others still run."""
    met = True
    try:
        async for row in table.cases[case](options):
            table.print_row(case, row)
            met &= row.met is not False
    except (AssertionError, RuntimeError, OSError, EOFError):
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        traceback.print_exc(limit=-2)
        table.print_row(case, Row(["failed to run"], met=False))
        return False
    return met


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{os.cpu_count()} cores of {model[1] if model else os.uname().machine}, Linux {os.uname().release}."


async def main() -> int:
    listing = "\n".join(f"{name}: {' '.join(table.cases)}" for name, table in TABLES.items())
    parser = argparse.ArgumentParser(
        "benches/run", description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="TABLE[.CASE]", help="default: every table but the soak")
    parser.add_argument("--peers", default=",".join(PEERS), help="default: %(default)s; '' for none")
    parser.add_argument("--rounds", type=int, default=3, help="interleaved rounds of each timing; default: %(default)s")
    parser.add_argument("--seconds", type=float, default=0.5, help="the length of a round; default: %(default)s")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the counts of keys, ids and writes, for a trial")
    parser.add_argument("--minutes", type=float, default=20, help="the length of the soak; default: %(default)s")
    given = parser.parse_args()
    options = Options([name for name in given.peers.split(",") if name], given.rounds, given.seconds, given.scale, given.minutes)
    if unknown := set(options.peers) - set(PEERS):
        parser.error(f"no peer {', '.join(unknown)}")
    cases = chosen(given.names)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    print(machine() + (f" A trial at scale {options.scale:g}: not to be quoted." if options.scale != 1 else ""))
    missed = []
    for name, names in cases.items():
        began = time.monotonic()
        TABLES[name].print_head()
        missed += [f"{name}.{case}" for case in names if not await run(TABLES[name], case, options)]
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    if missed:
        print("\nMissed: " + " ".join(missed))
    return bool(missed)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # so that the servers are stopped
    sys.exit(asyncio.run(main()))

"""What an operator's actions take, and what they do to the hits that are served meanwhile on the same core."""

import asyncio
import contextlib
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from benches.harness.configs import ROOMY, GatedIds, purge, reload, routes
from benches.harness.cost import Subject, subject
from benches.harness.origin import origin
from benches.harness.paced import Answers
from benches.harness.report import Options, Row, Rows, Table, at_most
from benches.harness.servers import Server, seawall
from benches.harness.traffic import FIRST_KEY, fill, gets
from benches.harness.wire import fetch
from benches.tables.hits import PLAIN
from benches.tables.latency import paced_hits, quantile

RATE = 10_000
Operation = Callable[[Server], Awaitable[float]]  # returns the seconds that it took


async def effect(what: str, on: Subject, operation: Operation, seconds: float, options: Options) -> Row:
    """Rounds without the operation alternate with rounds in which it happens once."""
    without, during = [], []
    for _ in range(options.rounds):
        without.append(await paced_hits(on, RATE, seconds))
        during.append(await hits_during(on, operation, seconds))
    return row(what, during, without)


async def hits_during(on: Subject, operation: Operation, seconds: float) -> tuple[float, Answers]:
    hits = asyncio.create_task(paced_hits(on, RATE, seconds))
    try:
        await asyncio.sleep(seconds / 4)
        took = await operation(on.server)
    finally:
        answers = await hits
    return took, answers


def row(what: str, during: list[tuple[float, Answers]], without: list[Answers]) -> Row:
    tails = (f"{quantile(rounds, share):.2f}" for share in (0.99, 1) for rounds in ([a for _, a in during], without))
    return Row([what, f"{statistics.median(took for took, _ in during) * 1000:.1f}", *tails])


async def simple(what: str, config: str, operation: Operation, options: Options) -> Rows:
    async with origin() as upstream, contextlib.AsyncExitStack() as stack:
        on = await subject(stack, "seawall", upstream, replace(PLAIN, config=config))
        yield await effect(what, on, operation, 2 * options.seconds, options)


async def scrape(server: Server) -> float:
    reply = await fetch(server.admin, "/metrics")
    assert reply.status == 200 and b"seawall_" in reply.body, reply.status
    return reply.seconds


async def purge_among_many(options: Options) -> Rows:
    """Each round purges another share of the entries. The longer row has room for a background sweep."""
    count = options.scaled(1_000_000)
    shares = [f"/tiny/{i}" for i in range(options.rounds + 1)]

    async def purge_share(server: Server) -> float:
        prefix = shares.pop()
        took = await purge(server, prefixes=[prefix])
        assert "hit" not in (await fetch(server.port, f"{prefix}/{FIRST_KEY}")).header("cache-status"), "nothing was purged"
        return took

    async with origin() as upstream, contextlib.AsyncExitStack() as stack:
        on = await subject(stack, "seawall", upstream, replace(PLAIN, config=ROOMY))
        each = count // len(shares)
        for prefix in shares:
            await fill(on.server, gets(prefix, each))
        what = f"{each:,} of {count:,} entries"
        yield await effect(what, on, purge_share, 2 * options.seconds, options)
        yield await effect(f"{what}, over 8 s", on, purge_share, 8, replace(options, rounds=1))


async def gate_reload(options: Options) -> Rows:
    """The gate reloads each second, so the time is that from a change of its file until it is known."""
    count = options.scaled(1_000_000)
    with tempfile.TemporaryDirectory() as folder:
        ids = GatedIds(folder, count)
        async with origin() as upstream, contextlib.AsyncExitStack() as stack:
            # One after the other, since the reloads would take the core from a quiet instance too.
            quiet = await subject(stack, "seawall", upstream, replace(PLAIN, config=ids.config("1h")))
            without = [await paced_hits(quiet, RATE, 1) for _ in range(options.rounds)]
            busy = await subject(stack, "seawall", upstream, replace(PLAIN, config=ids.config("1s")))
            during = [await hits_during(busy, ids.reloaded, 2) for _ in range(options.rounds)]
    yield row(f"{count:,} ids, each second", during, without)


async def start(what: str, config: str, limit: float | None, _: Options) -> Rows:
    """From before the process is made until it is ready and has answered through the upstream."""
    took = []
    async with origin() as upstream:
        for _round in range(9):
            began = time.monotonic()
            async with seawall(upstream.port, config) as server:
                assert (await fetch(server.port, "/item/1")).status == 200
                took.append((time.monotonic() - began) * 1000)
    cells = [what, f"{statistics.median(took):.1f}"]
    yield at_most(cells, statistics.median(took), limit, " ms") if limit else Row(cells)


TABLE = Table(
    f"Operations beside {RATE:,} hits a second on one core, in ms",
    ["Size", "Takes", "Hits' p99", "p99 without", "Slowest hit", "Slowest without"],
    {
        "start": partial(start, "no route", "", 50),
        "start_routes": partial(start, "1,000 routes", routes(1000), None),
        "purge": purge_among_many,
        "reload": partial(simple, "10 routes", routes(10), reload),
        "reload_routes": partial(simple, "1,000 routes", routes(1000), reload),
        "gate_reload": gate_reload,
        "metrics": partial(simple, "10 routes", routes(10), scrape),
        "metrics_routes": partial(simple, "1,000 routes", routes(1000), scrape),
    },
)

"""What invalidation costs: a purge among many entries, hits beside writes, and a very long run of writes."""

import asyncio
import contextlib
import json
import statistics
from functools import partial

from benches.harness.configs import ROOMY, purge
from benches.harness.cost import comparison, subject
from benches.harness.origin import origin
from benches.harness.paced import paced
from benches.harness.report import Options, Row, Rows, Table, at_most
from benches.harness.servers import Server, seawall
from benches.harness.traffic import FIRST_KEY, KEY, Traffic, fill, gets, put, send_count, send_for, share
from benches.harness.wire import fetch
from benches.tables.hits import KEYS, PLAIN

BULK = '[[write]]\npath = "/pass/bulk"\ninvalidates = ["/item/w{request:$[*]}"]\n'


async def is_hit(server: Server, target: str) -> bool:
    return "hit" in (await fetch(server.port, target)).header("cache-status")


async def purge_time(options: Options) -> Rows:
    """The prefix covers every entry. Only the first purge finds them valid, so it is shown apart."""
    counts = [1000, options.scaled(1_000_000)]
    async with origin() as upstream, seawall(upstream.port, ROOMY, 0) as few, seawall(upstream.port, ROOMY, 0) as many:
        for server, count in zip([few, many], counts):
            await fill(server, gets("/tiny", count))
            tally = await send_count(server, gets("/tiny", count), 1000, in_order=False)
            assert share(tally, "200 seawall; hit") == 1, tally
        for server in [few, many] * 20:
            await purge(server, prefixes=["/elsewhere"])
        rounds = [[await purge(server, prefixes=["/tiny"]) * 1e6 for server in (few, many)] for _ in range(201)]
        assert not any([await is_hit(server, f"/tiny/{FIRST_KEY}") for server in (few, many)]), "nothing was purged"
    result, beside = comparison(rounds, []), f"µs among {counts[0]:,}"
    yield Row([f"the first purge of {counts[1]:,} entries", f"{rounds[0][1]:.0f} µs", f"{rounds[0][0]:.0f} {beside}"])
    cells = ["the median of 201", f"{result.ours:.0f} µs", f"{result.base:.0f} {beside}: {result.ratio:.2f}x"]
    yield at_most(cells, result.ratio, 1.2, "x")


async def hits_beside_writes(options: Options) -> Rows:
    """All CPU time is charged to the hits. Refused writes cost as much to forward, and invalidate nothing."""
    seconds, rounds = 2 * options.seconds, []
    async with origin() as upstream, contextlib.AsyncExitStack() as stack:
        on = await subject(stack, "seawall", upstream, PLAIN)

        async def beside(prefix: str, status: int) -> float:
            writes = Traffic([put(f"{prefix}/w{KEY}")], None, connections=16)
            writing = asyncio.create_task(paced(on.server, writes, 1000, seconds + 0.4))
            await asyncio.sleep(0.1)
            window, answers = await send_for(on.server, PLAIN.traffic, seconds), await writing
            assert set(answers.statuses) == {status} and answers.ms(0.5) < 100, "the writes failed or fell behind"
            assert not window.any_4xx_or_5xx
            return window.cpu_us

        for _ in range(2 * options.rounds - 1):
            rounds.append((await on.cpu_us(seconds), await beside("/null", 404), await beside("/item", 200)))
        tally = await send_count(on.server, PLAIN.traffic, KEYS)
        assert share(tally, "200 seawall; hit") == 1, tally
    for column, base in enumerate(["with no writes", "with as many refused writes"]):
        result = comparison([[figures[column], figures[2]] for figures in rounds], [])
        cells = [f"{result.ours:.2f} µs", f"{result.base:.2f} µs {base}: {result.ratio:.3f}x"]
        yield at_most(["CPU a hit, at 1,000 writes a second", *cells], result.ratio, 1.05, "x")


async def written_paths(per_write: int, options: Options) -> Rows:
    """The untouched entries are not read meanwhile, and are stored for an hour."""
    paths, steps, untouched = options.scaled(10_000_000), 10, gets("/tiny", KEYS)
    ids = json.dumps([f"{KEY}x{i}" for i in range(per_write)]).encode()
    writes = Traffic([put("/pass/bulk", ids) if per_write > 1 else put(f"/item/w{KEY}")], None, connections=16)
    held = []
    async with origin() as upstream, seawall(upstream.port, BULK) as server:
        await fill(server, untouched)
        for _ in range(steps):
            tally = await send_count(server, writes, paths // per_write // steps)
            assert share(tally, "200 .*fwd=method") == 1, tally
            held.append(server.resident_mib())
        kept = share(await send_count(server, untouched, KEYS), "200 seawall; hit")
        await fetch(server.port, "/item/w1")
        assert await is_hit(server, "/item/w1")
        await fetch(server.port, "/pass/bulk" if per_write > 1 else "/item/w1", "PUT", body=b"[1]")
        assert not await is_hit(server, "/item/w1"), "such a write invalidates nothing"
    early, late = statistics.median(held[1:4]), statistics.median(held[-3:])
    cells = [f"memory after {paths:,} paths, {per_write} a write", f"{late:.1f} MiB", f"{early:.1f} MiB after {paths * 3 // steps:,}"]
    yield Row(cells, "grows by at most 10%", late <= 1.1 * early)
    yield Row([f"hits among {KEYS:,} entries that nobody wrote to", f"{kept:.1%}"], "100%", kept == 1)


TABLE = Table(
    "The cost of invalidation",
    ["What", "seawall", "Beside"],
    {
        "purge": purge_time,
        "hits": hits_beside_writes,
        "paths": partial(written_paths, 50),
        "paths_singly": partial(written_paths, 1),
    },
    by_name_only=("paths_singly",),
)

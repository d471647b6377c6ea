"""Hit ratios on one trace: Zipf reads, broken by scans of keys that are never asked for again."""

import itertools
import random
from functools import partial

from benches.harness.origin import calls, origin
from benches.harness.report import Options, Row, Rows, Table
from benches.harness.servers import Server, seawall, varnish
from benches.harness.traffic import Traffic, request, send_count, share

MEMORY_MIB = 16
KEYS, PHASES, READS, SCAN = 100_000, 5, 30_000, 10_000


def trace(skew: float, options: Options) -> list[bytes]:
    chance, scanned = random.Random(1), itertools.count(KEYS)
    weights = list(itertools.accumulate(rank**-skew for rank in range(1, KEYS + 1)))
    keys: list[int] = []
    for _ in range(PHASES):
        keys += chance.choices(range(KEYS), cum_weights=weights, k=options.scaled(READS))
        keys += itertools.islice(scanned, options.scaled(SCAN))
    return [request(f"/item/{key}") for key in keys]


async def hit_ratio(server: Server, upstream: Server, requests: list[bytes]) -> float:
    """By the upstream's count, so that no proxy reports on itself."""
    before = await calls(upstream)
    tally = await send_count(server, Traffic(requests, 1, connections=16), len(requests))
    assert share(tally, "200 ") > 0.999, tally
    return 1 - (await calls(upstream) - before - 1) / len(requests)


async def case(skew: float, options: Options) -> Rows:
    requests = trace(skew, options)
    async with origin() as upstream:
        async with seawall(upstream.port, f'[cache]\nmemory = "{MEMORY_MIB}MiB"\n') as server:
            ours = await hit_ratio(server, upstream, requests)
            cells = [f"{skew:g}", f"{ours:.1%} in {server.memory_mib():.0f} MiB"]
        if "varnish" not in options.peers:
            yield Row(cells)
            return
        async with varnish(upstream.port, memory_mib=MEMORY_MIB) as peer:
            theirs = await hit_ratio(peer, upstream, requests)
            yield Row([*cells, f"{theirs:.1%} in {peer.memory_mib():.0f} MiB"], "above Varnish", ours > theirs)


TABLE = Table(
    f"Hit ratio and resident memory with a {MEMORY_MIB} MiB store, on Zipf reads of {KEYS:,} keys with a quarter scans",
    ["Skew", "seawall", "varnish"],
    {"mild": partial(case, 0.8), "steep": partial(case, 1.0)},
)

"""Resident memory. seawall's is its RSS; a peer's is the PSS of its processes, which counts shared pages in part."""

import asyncio
import tempfile
import time
from functools import partial

from benches.harness.configs import ROOMY, GatedIds, route
from benches.harness.origin import ITEM, origin
from benches.harness.report import Options, Row, Rows, Table, at_most
from benches.harness.servers import PEERS, Server, seawall
from benches.harness.traffic import fill, gets, send_count, share
from benches.harness.wire import fetch


async def at_rest(server: Server, seconds: float = 2) -> float:
    """The least that it holds in the next seconds, as an allocator takes a moment to give memory back."""
    samples = []
    for _ in range(round(seconds * 10)):
        await asyncio.sleep(0.1)
        samples.append(server.resident_mib())
    return min(samples)


async def idle(options: Options) -> Rows:
    """HAProxy is left out, as it takes its whole cache at the start."""
    theirs = []
    async with origin() as upstream:
        for name in options.among(["nginx", "varnish"]):
            async with PEERS[name](upstream.port) as peer:
                assert (await fetch(peer.port, "/item/1")).status == 200
                theirs.append(f"{name} {peer.memory_mib():.0f} MiB")
        async with seawall(upstream.port) as server:
            assert (await fetch(server.port, "/item/1")).status == 200
            mib = await at_rest(server, 1)
    yield at_most(["after one request", f"{mib:.1f} MiB", ", ".join(theirs)], mib, 12, " MiB")


async def per_entry(options: Options) -> Rows:
    """Of the peers, only Varnish takes memory entry by entry."""
    count = options.scaled(100_000)

    async def overhead(server: Server) -> float:
        await fill(server, gets("/item", 64))
        before = server.memory_mib()
        await fill(server, gets("/item", count))
        await asyncio.sleep(1)
        return (server.memory_mib() - before) * 2**20 / count - len(ITEM)

    theirs = ""
    async with origin() as upstream:
        async with seawall(upstream.port, ROOMY) as server:
            ours = await overhead(server)
            tally = await send_count(server, gets("/item", count), 1000, in_order=False)
            assert share(tally, "200 seawall; hit") == 1, tally
        if "varnish" in options.peers:
            async with PEERS["varnish"](upstream.port) as peer:
                theirs = f"varnish {await overhead(peer):,.0f} bytes"
    yield at_most([f"beyond the body, with {count:,} of 1 KB", f"{ours:,.0f} bytes", theirs], ours, 580, " bytes")


async def flood(prefix: str, size: str, keys: int, memory_mib: int, options: Options) -> Rows:
    count = options.scaled(keys)
    async with origin() as upstream, seawall(upstream.port, f'[cache]\nmemory = "{memory_mib}MiB"\n') as server:
        await fill(server, gets(prefix, None), count)
        peak = server.resident_mib(peak=True)
    cells = [f"peak, {count:,} new keys of {size} into {memory_mib} MiB", f"{peak:.1f} MiB"]
    yield at_most(cells, peak, 1.25 * memory_mib + 12, " MiB")


async def paths(options: Options) -> Rows:
    """None of the answers can be stored, so only what seawall notes about paths could grow."""
    count = options.scaled(1_000_000)
    async with origin() as upstream, seawall(upstream.port, route("/{*path}")) as server:
        await send_count(server, gets("/pass", None), count // 10)
        early = await at_rest(server)
        tally = await send_count(server, gets("/pass", None), count - count // 10)
        assert share(tally, "200 .*no-store") == 1, tally
        late = await at_rest(server)
    cells = [f"after {count // 10:,} distinct paths; after {count:,}", f"{early:.1f}; {late:.1f} MiB"]
    yield at_most(cells, late - early, 1, " MiB more")


async def ids(options: Options) -> Rows:
    count = options.scaled(10_000_000)
    with tempfile.TemporaryDirectory() as folder:
        source = GatedIds(folder, count)
        async with origin() as upstream:
            began = time.monotonic()
            async with seawall(upstream.port, source.config("8s")) as server:
                seconds = time.monotonic() - began
                await source.refused_id(server)
                yield at_most([f"loading {count:,} ids from a file", f"{seconds:.1f} s"], seconds, 10, " s")
                mib = await at_rest(server)
                yield at_most(["after the load", f"{mib:.1f} MiB"], mib, 60, " MiB")
                for _ in range(2):
                    await source.reloaded(server)
                mib = await at_rest(server, 3)
                yield at_most(["after two reloads", f"{mib:.1f} MiB"], mib, 60, " MiB")
                yield Row(["peak", f"{server.resident_mib(peak=True):.1f} MiB"])


TABLE = Table(
    "Memory",
    ["What", "seawall", "Peers"],
    {
        "idle": idle,
        "per_entry": per_entry,
        "flood": partial(flood, "/item", "1 KB", 300_000, 128),
        "flood_100k": partial(flood, "/large", "100 KB", 10_000, 128),
        "flood_100k_small_store": partial(flood, "/large", "100 KB", 10_000, 32),
        "flood_tiny": partial(flood, "/tiny", "8 bytes", 300_000, 32),
        "paths": paths,
        "ids": ids,
    },
)

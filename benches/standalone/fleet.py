"""What Redis adds to a hit and to a write, and what a fleet costs Redis. docs/fleet.md has the figures.

    python3 -m benches.standalone.fleet [hit] [trips] [write] [load]
"""

import asyncio
import contextlib
import statistics
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from benches.harness.configs import redis_at
from benches.harness.cost import Load, subject
from benches.harness.origin import origin
from benches.harness.servers import Server, redis, seawall
from benches.harness.traffic import gets
from benches.harness.wire import Request, Upstream, answer, fetch

DELAY = 0.05


async def row(_: Request) -> bytes:
    return answer({"text": "x" * 1000}, headers={"Cache-Control": "max-age=600"})


async def hit() -> None:
    """CPU time a hit, of the whole process, in interleaved rounds."""
    plain = Load(gets("/item", 1000))
    async with contextlib.AsyncExitStack() as stack:
        upstream = await stack.enter_async_context(origin())
        pair = [await subject(stack, "seawall", upstream, load) for load in (plain, replace(plain, redis=True))]
        rounds = [[await one.cpu_us(0.5) for one in pair] for _ in range(15)]
    without, connected = map(statistics.median, zip(*rounds))
    ratio = statistics.median(b / a for a, b in rounds)
    print(f"a memory hit: {without:.2f} us without Redis, {connected:.2f} us with it, {ratio:.3f}x")


@contextlib.asynccontextmanager
async def far_away(port: int) -> AsyncIterator[int]:
    """A relay that adds DELAY to each round trip."""

    async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(ConnectionError, asyncio.CancelledError):
            while data := await reader.read(1 << 16):
                asyncio.get_running_loop().call_later(DELAY / 2, writer.write, data)
        writer.close()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    with contextlib.closing(await asyncio.start_server(relay, "127.0.0.1", 0)) as server:
        yield server.sockets[0].getsockname()[1]


async def trips() -> None:
    async with Upstream(row) as upstream, redis() as store, far_away(store.port) as far:
        for state, window in (("that must poll first", "10ms"), ("in sync", "5s")):
            async with (
                seawall(upstream.port, redis_at(store.port)) as near,
                seawall(upstream.port, redis_at(far) + f'sync_window = "{window}"') as reader,
            ):
                targets = [f"/{window}/{key}" for key in range(20)]
                for target in targets:
                    await fetch(near.port, target)
                replies = []
                for target in targets:
                    await asyncio.sleep(2 * DELAY)
                    replies.append(await fetch(reader.port, target))
            assert all("detail=redis" in reply.header("cache-status") for reply in replies)
            taken = statistics.median(reply.seconds for reply in replies) / DELAY
            print(f"a hit from Redis, on an instance {state}: {taken:.2f} round trips")


async def write() -> None:
    async with (
        Upstream(row) as upstream,
        redis() as store,
        seawall(upstream.port) as alone,
        seawall(upstream.port, redis_at(store.port)) as connected,
    ):
        rounds = [[(await fetch(s.port, f"/items/{i}", "PUT")).seconds for s in (alone, connected)] for i in range(300)]
    without, with_redis = (1000 * statistics.median(times) for times in zip(*rounds))
    print(f"a write: {without:.2f} ms without Redis, {with_redis:.2f} ms with it and a window of 10 ms")


async def ask(server: Server, request: bytes, every: float, seconds: float) -> int:
    """Sends a request at most once in `every` seconds, and returns how many it sent."""
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    end, sent = time.monotonic() + seconds, 0
    while time.monotonic() < end:
        writer.write(request.replace(b"KEY", str(sent).encode()) + b" HTTP/1.1\r\nHost: a\r\nContent-Length: 0\r\n\r\n")
        await asyncio.gather(reader.readuntil(b'"}'), asyncio.sleep(every))
        sent += 1
    writer.close()
    return sent


async def scripts_run(store: Server) -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", store.port)
    writer.write(b"INFO commandstats\r\n")
    await reader.readuntil(b"cmdstat_evalsha:calls=")
    calls = int((await reader.readuntil(b","))[:-1])
    writer.close()
    return calls


async def load_of(size: int, idle: float) -> None:
    async with Upstream(row) as upstream, redis() as store, contextlib.AsyncExitStack() as stack:
        config = redis_at(store.port)
        fleet = [await stack.enter_async_context(seawall(upstream.port, config, workers=1)) for _ in range(size)]

        async def measure(readers: int, writers: int, seconds: float) -> str:
            cpu, calls = store.cpu_seconds(), await scripts_run(store)
            reading = asyncio.gather(*(ask(server, b"GET /hot", 0.001, seconds) for server in fleet[:readers]))
            writing = asyncio.gather(*(ask(fleet[i % size], b"PUT /a/KEY", 0.02, seconds) for i in range(writers)))
            await asyncio.gather(reading, writing, asyncio.sleep(seconds))
            cpu, calls = store.cpu_seconds() - cpu, await scripts_run(store) - calls
            written = f", {sum(writing.result()) / seconds:.0f} writes/s" if writers else ""
            return f"{calls / seconds / size:.1f} calls/s, {100 * cpu / seconds / size:.2f}% of a core{written}"

        cells = [await measure(0, 0, idle), await measure(size, 0, 2), await measure(size, 20, 2)]
        print(f"{size:2} instances, each: idle {cells[0]} | reading {cells[1]} | and writing {cells[2]}")


async def load() -> None:
    for size in (2, 5, 10, 20):
        await load_of(size, idle=5)


async def main() -> None:
    parts = {part.__name__: part for part in (hit, trips, write, load)}
    for name in sys.argv[1:] or parts:
        await parts[name]()


if __name__ == "__main__":
    asyncio.run(main())

"""What reaches the upstream, and what clients get, when a cache is under stress.

Run from the project's root:  python3 -m benches.standalone.storms [STORM ...] [--on seawall,nginx,varnish,haproxy]
Exits 1 if seawall misses a target. Needs Debian's nginx, varnish, haproxy, redis-server and wrk.
"""

import argparse
import asyncio
import bisect
import contextlib
import random
import sys
import tempfile
import time
from collections.abc import AsyncIterator

from benches.harness.servers import PEERS, redis, seawall
from benches.harness.wire import Request, Upstream, answer, fetch, fetch_all

Outcome = tuple[bool, str]
FRESH = {"Cache-Control": "max-age=60"}


@contextlib.asynccontextmanager
async def fleet(name: str, upstream: Upstream, size: int = 1, config: str = "") -> AsyncIterator[list[int]]:
    """Yields the ports of `size` proxies. Several seawalls share one Redis."""
    async with contextlib.AsyncExitStack() as stack:
        if name == "seawall" and size > 1:
            store = await stack.enter_async_context(redis())
            config += f'\n[redis]\nurl = "redis://127.0.0.1:{store.port}"\nnamespace = "bench"\n'
        start = (lambda: seawall(upstream.port, config)) if name == "seawall" else (lambda: PEERS[name](upstream.port))
        yield [(await stack.enter_async_context(start())).port for _ in range(size)]


async def stampede(name: str, size: int = 1) -> Outcome:
    """200 clients want one cold key from an upstream that takes 200 ms."""

    async def slow(_: Request) -> bytes:
        await asyncio.sleep(0.2)
        return answer({"id": 1}, headers=FRESH)

    async with Upstream(slow) as upstream, fleet(name, upstream, size) as ports:
        replies = await asyncio.gather(*(fetch(ports[i % size], "/items/1") for i in range(200)))
    slowest = max(r.seconds for r in replies)
    right = all(r.status == 200 and r.json() == {"id": 1} for r in replies)
    prompt = slowest < (0.35 if size == 1 else 0.6)
    return right and upstream.calls() == 1 and prompt, f"{upstream.calls()} calls, slowest {slowest * 1000:.0f} ms"


async def fleet_stampede(name: str) -> Outcome:
    """The same stampede, spread over four proxies."""
    return await stampede(name, size=4)


async def penetration(name: str) -> Outcome:
    """10,000 requests for ids that do not exist, mixed with 500 for ids that do."""
    known = range(1, 100_001)

    async def items(request: Request) -> bytes:
        if request.target == "/ids":
            return answer(list(known))
        found = int(request.target.rsplit("/", 1)[1]) in known
        return answer({"found": found}, 200 if found else 404, FRESH)

    config = '[[route]]\npath = "/items/{id}"\nttl = "1m"\nshared = true\n[route.gate]\nsource = "/ids"\nids = "$[*]"\n'
    ids = random.sample(range(10**6, 10**9), 10_000) + random.sample(known, 500)
    random.shuffle(ids)
    async with Upstream(items) as upstream, fleet(name, upstream, config=config) as [port]:
        replies = await fetch_all(port, (f"/items/{i}" for i in ids))
    wrong = sum(r.status not in ((200,) if i in known else (404, 429)) for i, r in zip(ids, replies))
    leaked = upstream.calls("/items") - 500
    return wrong == 0 and leaked <= 150, f"{leaked} of 10000 reached the upstream, {wrong} wrong answers"


async def avalanche(name: str) -> Outcome:
    """1,000 hot keys are filled together with a 20 s lifetime; the upstream takes 50 ms."""

    async def item(_: Request) -> bytes:
        await asyncio.sleep(0.05)
        return answer({}, headers={"Cache-Control": "max-age=20, stale-while-revalidate=20"})

    async with Upstream(item) as upstream, fleet(name, upstream) as [port]:
        await fetch_all(port, (f"/items/{i}" for i in range(1000)), at_once=250)
        filled = time.monotonic()
        with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
            script.write('request = function() return wrk.format("GET", "/items/" .. math.random(0, 999), {Host = "localhost"}) end')
            script.flush()
            wrk = ["wrk", "-t1", "-c64", "-d25s", "-s", script.name, f"http://127.0.0.1:{port}"]
            await (await asyncio.create_subprocess_exec(*wrk, stdout=asyncio.subprocess.DEVNULL)).wait()
    times = sorted(r.at for r in upstream.seen if r.at > filled)
    peak = max((bisect.bisect(times, t + 0.1) - i for i, t in enumerate(times)), default=0)
    return 1000 <= len(times) <= 1500 and peak <= 60, f"peak {peak} calls in 100 ms, {len(times)} refreshes"


class Record:
    """One value behind GET and PUT. A GET reads it, then takes `delay` to answer."""

    def __init__(self, delay: float = 0.0) -> None:
        self.version, self.delay = 0, delay

    async def __call__(self, request: Request) -> bytes:
        if request.method == "PUT":
            self.version += 1
            return answer(self.version)
        read = self.version
        await asyncio.sleep(self.delay)
        return answer(read, headers=FRESH)


async def stale_fill(name: str) -> Outcome:
    """A write lands while a slow read of the old value is in flight, 20 times."""
    record, stale = Record(delay=0.1), 0
    async with Upstream(record) as upstream, fleet(name, upstream) as [port]:
        for i in range(20):
            slow_read = asyncio.create_task(fetch(port, f"/items/{i}"))
            await asyncio.sleep(0.03)
            await fetch(port, f"/items/{i}", "PUT")
            await slow_read
            stale += (await fetch(port, f"/items/{i}")).json() != record.version
    return stale == 0, f"{stale} of 20 later reads were old"


async def fleet_write(name: str) -> Outcome:
    """Write through one proxy, then at once read through another, 50 times."""
    record, stale, cached = Record(), 0, 0
    async with Upstream(record) as upstream, fleet(name, upstream, 2) as [a, b]:
        for _ in range(50):
            await fetch(b, "/items/1")
            before = upstream.calls()
            await fetch(b, "/items/1")
            cached += upstream.calls() == before
            await fetch(a, "/items/1", "PUT")
            stale += (await fetch(b, "/items/1")).json() != record.version
    return stale == 0 and cached == 50, f"{stale} of 50 reads were old, {cached} of 50 repeats were hits"


async def api_keys(name: str) -> Outcome:
    """20 callers with their own X-Api-Key read one URL that says only `max-age=60`."""

    async def me(request: Request) -> bytes:
        return answer(request.header("x-api-key"), headers=FRESH)

    async with Upstream(me) as upstream, fleet(name, upstream) as [port]:
        leaked = sum([(await fetch(port, "/me", headers={"X-Api-Key": f"k{i}"})).json() != f"k{i}" for i in range(20)])
    return leaked == 0, f"{leaked} of 20 callers got another's data"


STORMS = {s.__name__: s for s in (stampede, fleet_stampede, penetration, avalanche, stale_fill, fleet_write, api_keys)}


async def main() -> int:
    parser = argparse.ArgumentParser("python3 -m benches.standalone.storms", description=__doc__)
    parser.add_argument("storms", nargs="*", metavar="STORM", help=", ".join(STORMS))
    parser.add_argument("--on", default="nginx,varnish,haproxy,seawall")
    arguments = parser.parse_args()
    missed = []
    for storm in arguments.storms or STORMS:
        for name in arguments.on.split(","):
            met, figure = await STORMS[storm](name)
            print(f"{storm:15} {name:8} {'ok  ' if met else 'MISS'} {figure}", flush=True)
            if name == "seawall" and not met:
                missed.append(f"{storm}: {figure}")
    if missed:
        print("seawall misses " + "; ".join(missed))
    return bool(missed)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))

"""What the upstream and its clients go through under overload, in an outage, and in a flash sale.

Run from the project's root:  python3 -m benches.standalone.overload [SCENARIO ...]
Exits 1 if a target is missed. Needs redis-server. SEAWALL names the binary.
"""

import argparse
import asyncio
import contextlib
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine

from benches.harness.servers import Server, redis, seawall
from benches.harness.wire import Reply, Request, Upstream, answer, fetch

Outcome = tuple[bool, str]
CACHED = '[[route]]\npath = "/items/{id}"\nttl = "2s"\n'


async def paced(rate: int, seconds: int, send: Callable[[int], Coroutine[None, None, None]]) -> None:
    """Starts `rate` calls a second, whether or not the earlier ones have ended."""
    began = time.monotonic()
    async with asyncio.TaskGroup() as calls:
        for number in range(rate * seconds):
            if (wait := began + number / rate - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            calls.create_task(send(number))


@contextlib.asynccontextmanager
async def three(upstream: Upstream, rules: str, lock_nodes: int = 0) -> AsyncIterator[tuple[list[int], list[Server]]]:
    """Yields the ports of three instances on one Redis, and the lock nodes."""
    async with contextlib.AsyncExitStack() as stack:
        store, *nodes = [await stack.enter_async_context(redis()) for _ in range(1 + lock_nodes)]
        urls = [f"redis://127.0.0.1:{node.port}" for node in nodes]
        config = f'{rules}\n[redis]\nurl = "redis://127.0.0.1:{store.port}"\nnamespace = "bench"\nlock_nodes = {urls}\n'
        yield [(await stack.enter_async_context(seawall(upstream.port, config))).port for _ in range(3)], nodes


async def useful_rate(config: str | None) -> tuple[float, int]:
    """Answers a second that came within the clients' 4 s, and the upstream's most requests at once."""

    async def fragile(_: Request) -> bytes:
        await asyncio.sleep(min(5.0, max(1.0, upstream.busy / 50) ** 2))
        return answer({})

    answered: list[float] = []

    async def ask(number: int) -> None:
        with contextlib.suppress(TimeoutError):
            if (await asyncio.wait_for(fetch(port, f"/items/{number}"), 4)).status == 200:
                answered.append(time.monotonic())

    async with Upstream(fragile) as upstream, contextlib.AsyncExitStack() as stack:
        port = (await stack.enter_async_context(seawall(upstream.port, config))).port if config else upstream.port
        first_answer = time.monotonic() + 1
        await paced(500, 20, ask)
    return sum(at < first_answer + 20 for at in answered) / 20, upstream.peak_busy


async def cold_start() -> Outcome:
    """500 new keys a second, at an upstream that serves 50 at a time in a second, and slows by the square beyond."""
    capped, peak = await useful_rate(f'max_fills = 50\n{CACHED}[[route]]\npath = "/other"\n')
    direct, direct_peak = await useful_rate(None)
    figures = f"{capped:.1f}/s of a possible 50/s, {peak} at once; without seawall {direct:.1f}/s, {direct_peak} at once"
    return capped >= 45 and peak <= 50, figures


async def outage() -> Outcome:
    """100 reads a second of 50 cached keys and 100 of new ones, while the upstream answers 503 for a minute."""
    down = time.monotonic() + 3
    back = down + 60

    async def item(_: Request) -> bytes:
        return answer({}, 503 if down <= time.monotonic() < back else 200)

    replies: list[tuple[float, bool, Reply]] = []

    async def ask(number: int) -> None:
        is_cached = number % 2 == 0
        target = f"/items/{number % 100}" if is_cached else f"/items/new-{number}"
        replies.append((time.monotonic(), is_cached, await fetch(server.port, target)))

    async with Upstream(item) as upstream, seawall(upstream.port, CACHED) as server:
        await paced(200, 73, ask)
    lost = sum(is_cached and reply.status != 200 for _, is_cached, reply in replies)
    misses = sum(not is_cached and down <= at < back for at, is_cached, _ in replies)
    calls = sum(down <= call.at < back for call in upstream.seen)
    recovery = max(at for at, _, reply in replies if reply.status != 200) - back
    figures = f"{lost} cached reads failed, {calls} calls for {misses} misses, normal after {recovery:.1f} s"
    return lost == 0 and calls < misses * 0.05 and recovery < 5, figures


class Stock:
    """Reads what is left, takes a millisecond, and writes one less."""

    def __init__(self) -> None:
        self.left, self.sold = 100, 0

    async def __call__(self, _: Request) -> bytes:
        left = self.left
        await asyncio.sleep(0.001)
        if left == 0:
            return answer("sold out", 409)
        self.left, self.sold = left - 1, self.sold + 1
        return answer("sold", 201)


async def sale(lock: bool, lock_nodes: int = 0) -> Outcome:
    stock = Stock()
    rules = '[[write]]\npath = "/items/{id}/orders"\n' + ('lock = "item:{id}"\n' if lock else "")

    async def kill_one(nodes: list[Server]) -> None:
        while nodes and stock.sold < 50:
            await asyncio.sleep(0.01)
        for node in nodes[:1]:
            node.process.kill()

    async with Upstream(stock) as upstream, three(upstream, rules, lock_nodes) as (ports, nodes):
        killer = asyncio.create_task(kill_one(nodes))
        replies = await asyncio.gather(*(fetch(ports[i % 3], "/items/1/orders", "POST") for i in range(1000)))
        killer.cancel()
    statuses, times = Counter(reply.status for reply in replies), [call.at for call in upstream.seen]
    if not lock:
        return stock.sold > 100, f"{stock.sold} sold"
    selling, refusing = 100 / (times[100] - times[0]), (len(times) - 101) / (times[-1] - times[100])
    figures = f"{stock.sold} sold, {dict(statuses)}; handovers: {selling:.0f}/s after a sale, {refusing:.0f}/s after a 409"
    return statuses == {201: 100, 409: 900}, figures


async def sale_unlocked() -> Outcome:
    """1,000 buyers at once on three instances, for 100 items."""
    return await sale(lock=False)


async def sale_locked() -> Outcome:
    return await sale(lock=True)


async def sale_losing_a_node() -> Outcome:
    return await sale(lock=True, lock_nodes=3)


async def fleet_limit() -> Outcome:
    """450 new keys a second over three instances, for 20 s, against a limit of 100/s."""

    async def item(_: Request) -> bytes:
        return answer({})

    async def ask(number: int) -> None:
        await fetch(ports[number % 3], f"/items/{number}")

    rules = CACHED + 'limit = { rate = "100/s", fleet = true }\n'
    async with Upstream(item) as upstream, three(upstream, rules) as (ports, _):
        await paced(450, 20, ask)
    times = [call.at for call in upstream.seen]
    overall, steady = len(times) / (times[-1] - times[0]), sum(at > times[-1] - 15 for at in times) / 15
    return abs(overall - 100) <= 10, f"{overall:.1f}/s with the first full bucket, {steady:.1f}/s after it"


SCENARIOS = {s.__name__: s for s in (cold_start, outage, sale_unlocked, sale_locked, sale_losing_a_node, fleet_limit)}


async def main() -> int:
    parser = argparse.ArgumentParser("python3 -m benches.standalone.overload", description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    missed = False
    for name in parser.parse_args().scenarios or SCENARIOS:
        met, figures = await SCENARIOS[name]()
        print(f"{name:19} {'ok  ' if met else 'MISS'} {figures}", flush=True)
        missed |= not met
    return missed


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))

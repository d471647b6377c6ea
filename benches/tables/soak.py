"""Two instances and a Redis under light, steady load, with reloads and Redis restarts. Memory and descriptors must stay flat."""

import asyncio
import contextlib
import statistics
from collections import Counter

from benches.harness.configs import redis_at, reload, route
from benches.harness.origin import origin
from benches.harness.paced import paced
from benches.harness.report import Options, Row, Rows, Table
from benches.harness.servers import Server, free_port, redis, seawall
from benches.harness.traffic import KEY, Traffic, put, request

RATE, STEPS, STEPS_A_ROW, STEPS_A_RESTART = 250, 120, 12, 6
# The store and the tag table are small, so that both are full within the first quarter.
CONFIG = (
    '[cache]\nmemory = "8MiB"\ntracked_tags = 1000\n'
    + route("/page_1k/{id}", 'tags = ["shop:{response:$.data[*].id}"]')
    + '[[route]]\npath = "/bare/{id}"\nttl = "2s"\n'
)
READS = [request(f"/{kind}/{KEY}", {"Accept-Encoding": "gzip"}) for kind in ("item", "bare", "page_1k", "pass")]
HOT = Traffic(READS * 5 + [put(f"/item/{KEY}")], 200, connections=16)
NEW = Traffic(READS * 2 + [put(f"/item/{KEY}")], None, connections=16)


async def step(servers: list[Server], seconds: float) -> Counter[int]:
    """Each step has its own connections, and a reload in its middle."""
    loads = asyncio.gather(*(paced(server, traffic, RATE / 2, seconds) for server in servers for traffic in (HOT, NEW)))
    try:
        await asyncio.sleep(seconds / 2)
        for server in servers:
            await reload(server)
    finally:
        answers = await loads
    return sum((a.statuses for a in answers), Counter())


async def soak(options: Options) -> Rows:
    seconds, port = options.minutes * 60 / STEPS, free_port()
    statuses: Counter[int] = Counter()
    samples: list[list[tuple[float, int]]] = []
    async with origin() as upstream, contextlib.AsyncExitStack() as stack, contextlib.AsyncExitStack() as running_redis:

        async def restart_redis(pause: float) -> None:
            await asyncio.sleep(pause)
            await running_redis.aclose()
            await asyncio.sleep(pause)
            await running_redis.enter_async_context(redis(port=port))

        await restart_redis(0)
        servers = [await stack.enter_async_context(seawall(upstream.port, CONFIG + redis_at(port))) for _ in range(2)]
        for done in range(1, STEPS + 1):
            restart = asyncio.create_task(restart_redis(seconds / 3) if done % STEPS_A_RESTART == 3 else asyncio.sleep(0))
            try:
                statuses += await step(servers, seconds)
            finally:
                await restart
            samples.append([(server.resident_mib(), server.descriptors()) for server in servers])
            if done % STEPS_A_ROW == 0:
                memory, descriptors = zip(*samples[-1])
                yield Row([f"{done * seconds / 60:.1f}", f"{statuses.total():,}", pair(memory, ".1f"), pair(descriptors, "d")])

    for number, history in enumerate(zip(*samples), 1):
        (mib, fds), (last_mib, last_fds) = medians(history[STEPS // 4 : STEPS // 2]), medians(history[-STEPS // 4 :])
        cells = [f"instance {number}, second quarter to last", "", f"{mib:.1f} to {last_mib:.1f}", f"{fds:.0f} to {last_fds:.0f}"]
        yield Row(cells, "at most 5% and 8 descriptors more", last_mib <= 1.05 * mib and last_fds <= fds + 8)
    counts = ", ".join(f"{count:,} of {status}" for status, count in sorted(statuses.items()))
    yield Row([f"{STEPS} reloads each, {STEPS // STEPS_A_RESTART} restarts", counts], "only 200", set(statuses) == {200})


def pair(values: tuple[float, ...], style: str) -> str:
    return ", ".join(format(value, style) for value in values)


def medians(samples: tuple[tuple[float, int], ...]) -> list[float]:
    return [statistics.median(column) for column in zip(*samples)]


TABLE = Table(f"Soak: two instances, {RATE} requests a second each", ["Minute", "Requests", "MiB", "Descriptors"], {"soak": soak})

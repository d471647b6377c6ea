"""CPU time a request, for several servers in interleaved rounds, with checks that each does the work meant."""

import contextlib
import statistics
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from benches.harness.configs import redis_at
from benches.harness.origin import calls, origin
from benches.harness.report import Options
from benches.harness.servers import PEERS, Server, redis, seawall
from benches.harness.traffic import Traffic, fill, send_count, send_for, share


@dataclass(frozen=True)
class Load:
    traffic: Traffic
    config: str = ""
    status: int = 200
    says: str = "seawall; hit"  # a pattern for nine in ten of seawall's Cache-Status headers
    forwarded: tuple[float, float] = (0, 0.002)  # the least and most upstream calls a request
    warm_with: Traffic | None = None  # default: the traffic itself, unless all of it is forwarded
    workers: int = 0  # default: one, pinned
    redis: bool = False
    prepare: Callable[[Server], Awaitable[object]] | None = None


@dataclass(frozen=True)
class Subject:
    server: Server
    upstream: Server
    load: Load

    async def cpu_us(self, seconds: float) -> float:
        before = await calls(self.upstream)
        window = await send_for(self.server, self.load.traffic, seconds)
        forwarded = await calls(self.upstream) - before - 1
        least, most = self.load.forwarded
        in_flight = 2 * self.load.traffic.connections
        assert least * window.sent - in_flight <= forwarded <= most * window.sent + in_flight, f"{forwarded} of {window.sent}"
        assert window.any_4xx_or_5xx == (self.load.status >= 400), "the status changed under load"
        return window.cpu_us


async def subject(stack: contextlib.AsyncExitStack, name: str, upstream: Server, load: Load) -> Subject:
    """Starts and warms a proxy, and checks a sample of its answers."""
    if name == "seawall":
        config = load.config + (redis_at((await stack.enter_async_context(redis(cpu=1))).port) if load.redis else "")
        server = await stack.enter_async_context(seawall(upstream.port, config, None if load.workers else 0, load.workers))
    else:
        server = await stack.enter_async_context(PEERS[name](upstream.port, 0))
    few = replace(load.traffic, connections=min(load.traffic.connections, 16))
    if load.forwarded[0] < 1:
        await fill(server, load.warm_with or few)
    if load.prepare:
        await load.prepare(server)
    tally = await send_count(server, few, 8 * few.connections, in_order=False)
    assert share(tally, f"{load.status} ") == 1, f"{name}: {tally}"
    assert name != "seawall" or share(tally, f"{load.status} {load.says}") >= 0.9, tally
    return Subject(server, upstream, load)


@dataclass(frozen=True)
class Comparison:
    base: float
    ours: float
    ratio: float  # the median of each round's own ratio, which drift disturbs least
    peers: dict[str, float]

    def cells(self) -> list[str]:
        return [f"{self.ours:.1f}", f"{self.base:.1f}", f"{self.ratio:.2f}x"]

    def best_peer(self) -> str:
        return min(((us, f"{name} {us:.1f}") for name, us in self.peers.items()), default=(0, ""))[1]


def comparison(rounds: list[list[float]], peers: list[str]) -> Comparison:
    """Each round holds the base's figure, seawall's, and then the peers'."""
    base, ours, *theirs = map(statistics.median, zip(*rounds))
    return Comparison(base, ours, statistics.median(r[1] / r[0] for r in rounds), dict(zip(peers, theirs)))


async def compare(base: Load, load: Load, peers: list[str], options: Options) -> Comparison:
    async with contextlib.AsyncExitStack() as stack:
        upstream = await stack.enter_async_context(origin())
        subjects = [await subject(stack, "seawall", upstream, base)]
        subjects += [await subject(stack, name, upstream, load) for name in ["seawall", *peers]]
        return comparison([[await s.cpu_us(options.seconds) for s in subjects] for _ in range(options.rounds)], peers)

"""CPU time per request of seawall and its peers, side by side.

Run from the project's root:  python3 -m benches.standalone.speed [WORKLOAD ...] [--on seawall,nginx,varnish,haproxy]
Each proxy is pinned to CPU 0; the load generator and the upstream share CPU 1. The figure is the
proxy's user and system time divided by the requests it answered, the median of interleaved rounds.
Exits 1 if seawall misses a target. Needs Debian's nginx, varnish, haproxy, wrk and nghttp2-client.
"""

import argparse
import asyncio
import contextlib
import http.client
import random
import re
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

from benches.harness.origin import basic_origin
from benches.harness.servers import PEERS, Server, free_port, number_in, seawall, written
from benches.harness.traffic import HEADERS

GATE = '[[route]]\npath = "/absent/{id}"\nttl = "10m"\nshared = true\n[route.gate]\nsource = "/ids"\nids = "$[*]"\n'
GATED_ITEMS = GATE.replace("/absent/", "/item/")


@dataclass(frozen=True)
class Workload:
    prefix: str
    keys: int | None  # None: every request is for a new key
    target: float  # the best peer's CPU time over seawall's
    warm: bool = True
    gzip: bool = False
    h2: bool = False
    status: int = 200
    config: str = ""


WORKLOADS = {
    "hit": Workload("/item/", 10_000, 1.55),
    "hit_route": Workload("/item/", 10_000, 1.25, config=GATED_ITEMS),
    "hit_100k": Workload("/large/", 500, 1.4),
    "hit_gzip": Workload("/list/", 1_000, 2.1, gzip=True),
    "hit_h2": Workload("/item/", 10_000, 1.35, h2=True),
    "miss": Workload("/item/", None, 1.15, warm=False),
    "pass": Workload("/pass/", 10_000, 0.95, warm=False),
    "absent": Workload("/absent/", None, 2.2, warm=False, status=429, config=GATE),
}


def headers(load: Workload) -> dict[str, str]:
    return HEADERS | ({"Accept-Encoding": "gzip"} if load.gzip else {})


def warm_up(server: Server, load: Workload) -> None:
    """Fills the cache, and checks that the proxy gives the answer that is about to be timed."""
    if load.h2:
        h2load(server, load, ["-c1", f"-n{load.keys}"])
        return
    client = http.client.HTTPConnection("127.0.0.1", server.port)
    passes = 3 if load.gzip else 1  # a proxy may compress a body only once it is reused
    for key in [*range(load.keys or 0)] * passes + [0] if load.warm else [0]:
        if load.gzip and key == 0:
            time.sleep(0.5)
        client.request("GET", f"{load.prefix}{key}", headers=headers(load))
        reply = client.getresponse()
        reply.read()
        assert reply.status == load.status, f"status {reply.status} while warming"
    assert not load.gzip or reply.getheader("Content-Encoding") == "gzip", "the reply is not compressed"


def on_cpu_1(command: list[str]) -> str:
    return subprocess.run(["taskset", "-c", "1", *command], capture_output=True, text=True, check=True).stdout


def h2load(server: Server, load: Workload, options: list[str]) -> int:
    urls = "".join(f"http://127.0.0.1:{server.port}{load.prefix}{key}\n" for key in range(load.keys or 0))
    report = on_cpu_1(["h2load", *options, "-i", written(server.folder / "urls", urls)])
    assert re.search(r" 0 4xx, 0 5xx", report), report
    return number_in(report, r"(\d+) succeeded")


def wrk(server: Server, load: Workload, seconds: int) -> int:
    table = "{" + ", ".join(f'["{k}"] = "{v}"' for k, v in headers(load).items()) + "}"
    build = f'wrk.format("GET", "{load.prefix}" .. i, {table})'
    if load.keys is None:
        script = f"local i = {random.randrange(10**6, 10**12)} request = function() i = i + 1 return {build} end"
    else:
        script = f"""local all = {{}} init = function() for i = 0, {load.keys - 1} do all[i + 1] = {build} end end
            request = function() return all[math.random({load.keys})] end"""
    lua = written(server.folder / "load.lua", script)
    report = on_cpu_1(["wrk", "-t1", "-c64", f"-d{seconds}s", "-s", lua, f"http://127.0.0.1:{server.port}"])
    assert "Socket errors" not in report and ("Non-2xx" in report) == (load.status != 200), report
    return number_in(report, r"(\d+) requests in")


def microseconds_per_request(server: Server, load: Workload, seconds: int) -> float:
    before = server.cpu_seconds()
    answered = h2load(server, load, ["-c16", "-m16", f"-D{seconds}"]) if load.h2 else wrk(server, load, seconds)
    return (server.cpu_seconds() - before) / answered * 1e6


async def compare(load: Workload, names: list[str], rounds: int, seconds: int) -> dict[str, float]:
    async with contextlib.AsyncExitStack() as stack:
        upstream = (await stack.enter_async_context(basic_origin(free_port()))).port
        servers = {}
        for name in names:
            start = seawall(upstream, load.config, cpu=0) if name == "seawall" else PEERS[name](upstream, 0, load.h2)
            servers[name] = await stack.enter_async_context(start)
            warm_up(servers[name], load)
        runs = [{n: microseconds_per_request(s, load, seconds) for n, s in servers.items()} for _ in range(rounds)]
    return {name: statistics.median(run[name] for run in runs) for name in names}


async def main() -> int:
    parser = argparse.ArgumentParser("python3 -m benches.standalone.speed", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--on", default="seawall,nginx,varnish,haproxy")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=2)
    arguments = parser.parse_args()
    missed = False
    for name in arguments.workloads or WORKLOADS:
        load = WORKLOADS[name]
        cost = await compare(load, arguments.on.split(","), arguments.rounds, arguments.seconds)
        line = f"{name:9}" + "".join(f" {proxy} {us:.1f} us " for proxy, us in cost.items())
        if (ours := cost.pop("seawall", None)) and cost:
            lead = min(cost.values()) / ours
            missed |= lead < load.target
            line += f" = {lead:.2f}x the best peer, target {load.target}x"
        print(line, flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))

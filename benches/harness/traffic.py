"""Sends requests as fast as a server answers them, with wrk on CPU 1."""

import asyncio
import contextlib
import itertools
import random
import re
import signal
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from benches.harness.servers import Server
from benches.harness.wire import encode

HEADERS = {"Host": "localhost", "Accept": "application/json", "User-Agent": "app/1.0", "X-Request-Id": "0123456789abcdef"}
KEY = "#" * 12  # stands for a key of as many digits, so that Content-Length holds
FIRST_KEY = 10**11
UNUSED_KEYS = 10**8  # more than any one run sends
LONGEST_RUN = 900
_unused_ranges = itertools.count(UNUSED_KEYS, UNUSED_KEYS)


def request(target: str, headers: dict[str, str] | None = None, method: str = "GET", body: bytes = b"") -> bytes:
    framing = {"Content-Type": "application/json", "Content-Length": str(len(body))} if body else {}
    return encode(f"{method} {target} HTTP/1.1", HEADERS | (headers or {}) | framing, body)


def put(target: str, body: bytes = b'{"open": true}') -> bytes:
    return request(target, method="PUT", body=body)


@dataclass(frozen=True)
class Traffic:
    requests: list[bytes]  # each is sent with each key
    keys: int | None  # None: every request has a new key
    connections: int = 64

    def size(self) -> int:
        return len(self.requests) * (self.keys or 0)


def gets(prefix: str, keys: int | None, connections: int = 64) -> Traffic:
    return Traffic([request(f"{prefix}/{KEY}")], keys, connections)


@dataclass(frozen=True)
class Window:
    sent: int  # in the whole run, which begins before the window
    rate: float
    cpu_us: float  # a request
    any_4xx_or_5xx: bool


async def wrk(server: Server, traffic: Traffic, in_order: bool, plan: str) -> tuple[str, str]:
    """Returns the result of traffic.lua, and wrk's own report."""
    file = server.folder / "requests"
    file.write_bytes(b"\0".join(traffic.requests))
    keys = f"first = 0, keys = {traffic.keys}" if traffic.keys else f"first = {next(_unused_ranges)}, keys = {UNUSED_KEYS}"
    order = "true" if in_order or not traffic.keys else "false"
    process = await asyncio.create_subprocess_exec(
        "taskset", "-c", "1", "wrk", "-t1", f"-c{traffic.connections}", f"-d{LONGEST_RUN}s", "--timeout", "20s",
        "-s", Path(__file__).with_suffix(".lua"), f"http://127.0.0.1:{server.port}", "--",
        f"{{ {plan}, {keys}, in_order = {order}, seed = {random.getrandbits(31)} }}", file,
        stdout=asyncio.subprocess.PIPE,
    )
    assert process.stdout
    result = asyncio.ensure_future(process.stdout.readuntil(b"result "))
    try:
        used = server.cpu_seconds()
        while not (await asyncio.wait([result], timeout=5))[0]:
            before, used = used, server.cpu_seconds()
            assert used - before > 0.02, "the traffic has stalled"
    except BaseException:
        result.cancel()
        raise
    finally:
        # wrk's main thread sleeps for the whole duration unless it is interrupted.
        await asyncio.sleep(0.02)
        while process.returncode is None:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                process.send_signal(signal.SIGINT)
                await asyncio.wait_for(process.wait(), 0.2)
    await result
    line, _, report = (await process.stdout.read()).decode().partition("\n")
    assert "Socket errors" not in report, report
    return line, report


async def send_count(server: Server, traffic: Traffic, count: int, in_order: bool = True) -> Counter[str]:
    """Tallies `count` answers by status and Cache-Status, as in "200 seawall; hit"."""
    line, _ = await wrk(server, traffic, in_order, f"count = {count}")
    return Counter({kind: int(number) for number, kind in (part.split(" ", 1) for part in line.split("\t"))})


def share(tally: Counter[str], pattern: str) -> float:
    return sum(count for kind, count in tally.items() if re.match(pattern, kind)) / tally.total()


async def fill(server: Server, traffic: Traffic, count: int | None = None) -> None:
    """Asks for every key, or for `count` new ones. It runs a little over, as the last answers may overtake others."""
    tally = await send_count(server, traffic, count or traffic.size() + 2 * traffic.connections)
    assert share(tally, r"(200|404) ($|.*(hit|stored|collapsed|redis))") > 0.999, tally


async def send_for(server: Server, traffic: Traffic, seconds: float) -> Window:
    clocks = ", ".join(map(str, server.cpu_clocks()))
    lead = 0.05 + traffic.connections / 10_000
    line, report = await wrk(server, traffic, False, f"seconds = {seconds}, lead = {lead}, clocks = {{ {clocks} }}")
    sent, counted, elapsed, cpu = map(float, line.split())
    return Window(int(sent), counted / elapsed, cpu / counted * 1e6, "Non-2xx" in report)

"""Every load that takes memory, all at once, against `memory = "64MiB"`, with small hits beside them.

Prints the peak resident size and how many hits failed. Exits 1 if the peak passes 128 MiB or a hit fails.
"""

import argparse
import asyncio
import contextlib
import gzip
import http.client
import json
import resource
import signal
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from benches.harness.servers import Server, redis, seawall
from benches.harness.wire import Message, answer, encode, fetch, read_head

MIB = 1 << 20
LIMIT_MIB = 128
HOT_KEYS = 20
CONFIG = """
[cache]
memory = "64MiB"
[[route]]
path = "/small/{id}"
ttl = "1h"
[[route]]
path = "/large/{id}"
ttl = "1h"
[[route]]
path = "/sized/{size}"
ttl = "1h"
[[route]]
path = "/rows/{id}"
ttl = "1h"
[[route]]
path = "/stalled/{id}"
ttl = "1h"
[[write]]
path = "/shop"
invalidates = ["shop:{request:$.id}"]
[[write]]
path = "/docs"
lock = "doc:{request:$.id}"
"""


def rows(size: int) -> bytes:
    row = json.dumps({"id": 4711, "title": "Harbour lights", "stock": 3, "labels": ["x", "y"]}).encode()
    return b'{"id":1,"rows":[' + b",".join([row] * (size // (len(row) + 1))) + b"]}"


LARGE = memoryview(answer(rows(6 * MIB)))
SECONDS_TO_ANSWER = {"shop": 2, "docs": 0.15, "orders": 20, "quick": 0.5}


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """The upstream. It keeps no body, and reads those of /uploads slowly."""
    with contextlib.suppress(OSError, EOFError, asyncio.CancelledError), contextlib.closing(writer):
        while True:
            (_, target, _), headers = await read_head(reader)
            kind, _, name = target[1:].partition("/")
            unread = int(Message(headers).header("content-length") or 0)
            while unread:
                unread -= len(await reader.readexactly(min(unread, 32 << 10)))
                await asyncio.sleep(0.1 if kind == "uploads" else 0)
            await asyncio.sleep(SECONDS_TO_ANSWER.get(kind, 0))
            if kind == "large":
                for at in range(0, len(LARGE), 64 << 10):
                    writer.write(LARGE[at : at + (64 << 10)])
                    await writer.drain()
            elif kind == "sized":
                writer.write(answer(b" " * int(name.partition("?")[0]) + b"{}"))
            elif kind == "stalled":
                writer.write(encode("HTTP/1.1 200 OK", {"Content-Length": str(MIB)}, b"[" * (MIB // 8)))
            else:
                writer.write(answer({"id": name}, 500 if name.startswith("junk") else 200))


@dataclass
class Crowd:
    """The clients. A load that is refused or cut off has done its part, so each only notes how it ended."""

    server: Server
    scale: float
    redis_peer: Server | None

    async def many(self, count: int, client: Callable[[int], Awaitable[str]], over: float = 0) -> Counter[str]:
        """Starts `count` clients, times the scale, evenly over that many seconds."""
        count = max(1, round(count * self.scale))

        async def one(number: int) -> str:
            await asyncio.sleep(over * number / count)
            try:
                async with asyncio.timeout(12):
                    return await client(number)
            except TimeoutError:
                return "left"
            except (OSError, EOFError):
                return "cut off"

        return Counter(await asyncio.gather(*map(one, range(count))))

    @contextlib.asynccontextmanager
    async def connect(self, first: bytes, server: Server | None = None) -> AsyncIterator[socket.socket]:
        """A bare socket with small buffers, so that what a client has not read waits in seawall."""
        loop = asyncio.get_running_loop()
        with socket.socket() as client:
            client.setblocking(False)
            for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):
                client.setsockopt(socket.SOL_SOCKET, buffer, 64 << 10)
            await loop.sock_connect(client, ("127.0.0.1", (server or self.server).port))
            await loop.sock_sendall(client, first)
            yield client

    async def get(self, target: str, pause: float = 0, server: Server | None = None) -> str:
        loop, size = asyncio.get_running_loop(), 10_000 if pause else MIB // 4
        async with self.connect(encode(f"GET {target} HTTP/1.1", {"Host": "a", "Connection": "close"}), server) as client:
            status = await read_status(client)
            while await loop.sock_recv(client, size):
                await asyncio.sleep(pause)
            return status

    async def post(self, target: str, body: bytes, coding: str = "identity") -> str:
        headers = {"Host": "a", "Content-Length": str(len(body)), "Content-Encoding": coding}
        async with self.connect(encode(f"POST {target} HTTP/1.1", headers)) as client:
            with contextlib.suppress(ConnectionError):  # a refusal may come before the body's end
                await asyncio.get_running_loop().sock_sendall(client, body)
            return await read_status(client)

    async def hold(self, sent: bytes) -> str:
        async with self.connect(sent):
            await asyncio.sleep(10)
            return "held"


async def read_status(client: socket.socket) -> str:
    line = await asyncio.get_running_loop().sock_recv(client, len("HTTP/1.1 200"))
    return line[-3:].decode() or "cut off"


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0) + frame(4, 1, 0)


def request_frame(stream: int, method: str, target: str, is_whole: bool = True) -> bytes:
    """HEADERS, with each field as an HPACK literal."""
    fields = {":method": method, ":scheme": "http", ":authority": "a", ":path": target}
    block = b"".join(bytes([0, len(k)]) + k.encode() + bytes([len(v)]) + v.encode() for k, v in fields.items())
    return frame(1, 4 | is_whole, stream, block)


async def gzip_writes(crowd: Crowd) -> Counter[str]:
    body = gzip.compress(b'{"id":1,"rows":[' + b'{"n":0},' * (MIB // 2) + b"{}]}")
    return await crowd.many(1, lambda _: crowd.post("/shop", body, "gzip"))


async def inspected_writes(crowd: Crowd) -> Counter[str]:
    body = rows(MIB)
    return await crowd.many(30, lambda _: crowd.post("/shop", body))


async def locked_writes(crowd: Crowd) -> Counter[str]:
    body = json.dumps({"id": 1, "text": "x" * (5 * MIB)}).encode()
    return await crowd.many(50, lambda _: crowd.post("/docs", body), over=1)


async def uploads(crowd: Crowd) -> Counter[str]:
    body = bytes(7 * MIB)
    return await crowd.many(200, lambda _: crowd.post("/uploads", body), over=2)


async def slow_readers(crowd: Crowd) -> Counter[str]:
    return await crowd.many(100, lambda n: crowd.get(f"/large/slow{n}", pause=0.1), over=5)


async def large_misses(crowd: Crowd) -> Counter[str]:
    return await crowd.many(30, lambda n: crowd.get(f"/large/fast{n}"))


async def mixed_sizes(crowd: Crowd) -> Counter[str]:
    """New keys of ever larger bodies, which leave holes in the allocator's pages."""
    return await crowd.many(300, lambda n: crowd.get(f"/sized/{int(10_000 * 1.02 ** (n / crowd.scale))}?{n}"), over=10)


async def shared_entries(crowd: Crowd) -> Counter[str]:
    """Large entries that another instance has just fetched."""

    async def client(number: int) -> str:
        if crowd.redis_peer:
            await crowd.get(f"/large/shared{number}", server=crowd.redis_peer)
        return await crowd.get(f"/large/shared{number}")

    return await crowd.many(48, client, over=8)


async def junk_ids(crowd: Crowd) -> Counter[str]:
    return await crowd.many(1000, lambda n: crowd.get(f"/rows/junk{n}" if n % 10 else f"/rows/{n}"), over=10)


async def stalled_bodies(crowd: Crowd) -> Counter[str]:
    return await crowd.many(10, lambda n: crowd.get(f"/stalled/{n // 2}"), over=2)


async def abandoned_writes(crowd: Crowd) -> Counter[str]:
    async def client(_: int) -> str:
        loop = asyncio.get_running_loop()
        async with crowd.connect(PREFACE) as connection:
            for first in range(1, 6000, 400):
                streams = range(first, first + 400, 2)
                await loop.sock_sendall(connection, b"".join(request_frame(s, "POST", "/orders") for s in streams))
                await asyncio.sleep(0.3)
                await loop.sock_sendall(connection, b"".join(frame(3, 0, s, (8).to_bytes(4)) for s in streams))
        return "sent"

    return await crowd.many(1, client)


async def unfinished_heads(crowd: Crowd) -> Counter[str]:
    head = b"GET /small/0 HTTP/1.1\r\nHost: a\r\nCookie: " + b"c" * 60_000
    return await crowd.many(200, lambda _: crowd.hold(head), over=2)


async def http2_streams(crowd: Crowd) -> Counter[str]:
    """Half of each connection's streams never read their answer, and half never end their upload."""

    def streams(number: int) -> bytes:
        reads = (request_frame(s, "GET", f"/large/h2-{number}-{s % 16}") for s in range(1, 200, 2))
        writes = (request_frame(s, "POST", "/shop", False) + frame(0, 0, s, b" " * 500) for s in range(201, 400, 2))
        return b"".join([PREFACE, *reads, *writes])

    return await crowd.many(5, lambda n: crowd.hold(streams(n)), over=2)


async def paused_process(crowd: Crowd) -> Counter[str]:
    await asyncio.sleep(6)
    writes = asyncio.create_task(crowd.many(100, lambda n: crowd.post(f"/quick/{n}", b"{}"), over=0.3))
    await asyncio.sleep(0.4)
    crowd.server.process.send_signal(signal.SIGSTOP)
    try:
        await asyncio.sleep(3)
    finally:
        crowd.server.process.send_signal(signal.SIGCONT)
    return await writes


LOADS = {
    load.__name__: load
    for load in (
        gzip_writes, inspected_writes, locked_writes, uploads, slow_readers, large_misses, mixed_sizes, shared_entries,
        junk_ids, stalled_bodies, abandoned_writes, unfinished_heads, http2_streams, paused_process,
    )
}  # fmt: skip


def keep_hitting(port: int, done: threading.Event) -> Counter[str]:
    """On a thread of its own, where the loads cannot delay it. Each request has a new connection."""
    results: Counter[str] = Counter()
    while not done.wait(0.01):
        name = str(results.total() % HOT_KEYS)
        try:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as client:
                client.putrequest("GET", f"/small/{name}", skip_host=True, skip_accept_encoding=True)
                client.putheader("Host", "localhost")
                client.endheaders()
                response = client.getresponse()
                if response.status != 200 or json.loads(response.read()) != {"id": name}:
                    results[f"failed with {response.status}"] += 1
                else:
                    results["hit" if "; hit" in response.getheader("Cache-Status", "") else "fetched again"] += 1
        except (OSError, http.client.HTTPException) as error:
            results[f"failed with {type(error).__name__}"] += 1
    return results


def listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name}: {count}" for name, count in counts.most_common())


async def main() -> int:
    parser = argparse.ArgumentParser(
        "python3 -m benches.standalone.pressure", description=__doc__, epilog="loads: " + " ".join(LOADS)
    )
    parser.add_argument("loads", nargs="*", metavar="LOAD", help="default: all")
    parser.add_argument("--scale", type=float, default=10, help="multiplies the clients; default: %(default)s")
    parser.add_argument("--no-redis", action="store_true", help="run one instance by itself")
    given = parser.parse_args()
    if unknown := set(given.loads) - set(LOADS):
        parser.error(f"no load {', '.join(unknown)}")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async with contextlib.AsyncExitStack() as stack:
        upstream = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=4096)
        stack.callback(upstream.close)
        port, config, peer = upstream.sockets[0].getsockname()[1], CONFIG, None
        if not given.no_redis:
            store = await stack.enter_async_context(redis("--maxmemory", "512mb", "--maxmemory-policy", "volatile-lru"))
            config += f'[redis]\nurl = "redis://127.0.0.1:{store.port}"\nnamespace = "pressure"\n'
            peer = await stack.enter_async_context(seawall(port, config))
        server = await stack.enter_async_context(seawall(port, config))
        for number in range(3 * HOT_KEYS):
            assert (await fetch(server.port, f"/small/{number % HOT_KEYS}")).status == 200
        for number in range(700):  # The loads meet a full store.
            assert (await fetch(server.port, f"/sized/100000?{number}")).status == 200

        names, crowd, done = given.loads or list(LOADS), Crowd(server, given.scale, peer), threading.Event()
        hitting = asyncio.create_task(asyncio.to_thread(keep_hitting, server.port, done))
        try:
            endings = await asyncio.gather(*(LOADS[name](crowd) for name in names))
        finally:
            done.set()
        hits, peak = await hitting, server.resident_mib(peak=True)
        cpu = f"seawall {server.cpu_seconds():.1f} s, the clients and the upstream {time.process_time():.1f} s"

    for name, ending in zip(names, endings, strict=True):
        print(f"{name}: {listed(ending)}")
    failed = hits.total() - hits["hit"] - hits["fetched again"]
    print(f"\nProcessor time: {cpu}")
    print(f"Peak resident size at scale {given.scale:g}: {peak:.1f} MiB, of at most {LIMIT_MIB}")
    print(f"Small hits that failed: {failed} of {hits.total()} ({listed(hits)})")
    return peak > LIMIT_MIB or failed > 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))

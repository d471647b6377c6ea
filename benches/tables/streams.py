"""The cost of what only passes through: WebSocket messages, and large bodies in both directions."""

import asyncio
import base64
import contextlib
import hashlib
import random
import statistics
from collections.abc import Awaitable, Callable
from functools import partial

from benches.harness.report import Options, Row, Rows, Table
from benches.harness.servers import PEERS, Server, seawall
from benches.harness.wire import Message, encode, fetch, read_head, send

MIB = 1 << 20
BODY = random.Random(0).randbytes(32 * MIB)
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}
Work = Callable[[int], Awaitable[float]]  # takes a port, and returns how many units it did


async def upstream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Echoes an upgraded connection, counts an upload, and answers anything else with BODY."""
    with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError, asyncio.CancelledError):
        while True:
            head = Message((await read_head(reader))[1])
            if key := head.header("sec-websocket-key"):
                proof = hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()
                writer.write(encode("HTTP/1.1 101 X", UPGRADE | {"Sec-WebSocket-Accept": base64.b64encode(proof).decode()}))
                while data := await reader.read(MIB):
                    writer.write(data)
                return
            uploaded = await reader.readexactly(int(head.header("content-length") or 0))
            body = b"%d" % len(uploaded) if uploaded else BODY
            writer.write(encode("HTTP/1.1 200 X", {"Cache-Control": "no-store", "Content-Length": str(len(body))}))
            for start in range(0, len(body), MIB):
                writer.write(body[start : start + MIB])
                await writer.drain()


async def echoes(size: int, count: int, port: int) -> float:
    """A proxy does not read frames once it has upgraded, so plain bytes stand in for them."""
    key = {"Sec-WebSocket-Key": base64.b64encode(BODY[:16]).decode(), "Sec-WebSocket-Version": "13"}
    reader, writer = await send(port, "/pass/socket", headers=UPGRADE | key)
    with contextlib.closing(writer):
        assert (await read_head(reader))[0][1] == "101", "no upgrade"
        for _ in range(count):
            writer.write(BODY[:size])
            assert await reader.readexactly(size) == BODY[:size], "the echo differs"
    return count


async def download(port: int) -> float:
    assert (await fetch(port, "/pass/file")).body == BODY, "the download differs"
    return len(BODY) / MIB


async def upload(port: int) -> float:
    assert (await fetch(port, "/pass/file", "POST", body=BODY)).json() == len(BODY), "the upload was cut short"
    return len(BODY) / MIB


async def cpu_us(server: Server, work: Work) -> float:
    before = server.cpu_seconds()
    async with asyncio.timeout(30):
        units = await work(server.port)
    return (server.cpu_seconds() - before) / units * 1e6


async def case(work: Work, unit: str, peers: list[str], options: Options) -> Rows:
    async with await asyncio.start_server(upstream, "127.0.0.1", 0, limit=MIB) as app, contextlib.AsyncExitStack() as stack:
        port = app.sockets[0].getsockname()[1]
        servers = {"seawall": await stack.enter_async_context(seawall(port, cpu=0))}
        servers |= {name: await stack.enter_async_context(PEERS[name](port, 0)) for name in options.among(peers)}
        rounds = [{name: await cpu_us(server, work) for name, server in servers.items()} for _ in range(options.rounds)]
    costs = (f"{statistics.median(r[name] for r in rounds):.1f}" if name in servers else "" for name in ["seawall", *PEERS])
    yield Row([unit, *costs])


# As servers.py sets them up, only HAProxy upgrades a connection, and nginx refuses large uploads.
TABLE = Table(
    "Streams, in µs of CPU",
    ["For each", "seawall", *PEERS],
    {
        "websocket": partial(case, partial(echoes, 100, 3000), "100 bytes, there and back", ["haproxy"]),
        "websocket_64k": partial(case, partial(echoes, 64 << 10, 500), "64 KiB, there and back", ["haproxy"]),
        "download": partial(case, download, "MiB", list(PEERS)),
        "upload": partial(case, upload, "MiB", ["varnish", "haproxy"]),
    },
)

"""A scripted HTTP/1.1 upstream and a strict client, on loopback."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

Headers = Iterable[tuple[str, str]] | dict[str, str]


@dataclass
class Message:
    headers: list[tuple[str, str]]
    body: bytes = b""

    def header(self, name: str) -> str:
        return ", ".join(v for k, v in self.headers if k.lower() == name)

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass
class Request(Message):
    method: str = ""
    target: str = ""
    at: float = field(default_factory=time.monotonic)
    writer: asyncio.StreamWriter | None = None


@dataclass
class Reply(Message):
    status: int = 0
    seconds: float = 0.0


def pairs(headers: Headers) -> list[tuple[str, str]]:
    return list(headers.items() if isinstance(headers, dict) else headers)


def encode(first_line: str, headers: Headers, body: bytes = b"") -> bytes:
    lines = [first_line, *(f"{k}: {v}" for k, v in pairs(headers)), "", ""]
    return "\r\n".join(lines).encode() + body


def answer(value: object, status: int = 200, headers: Headers = ()) -> bytes:
    """A JSON response, ready for the wire. Bytes are sent as they are."""
    body = value if isinstance(value, bytes) else json.dumps(value).encode()
    framing = [("Content-Type", "application/json"), ("Content-Length", str(len(body)))]
    return encode(f"HTTP/1.1 {status} X", framing + pairs(headers), body)


async def read_head(reader: asyncio.StreamReader) -> tuple[list[str], list[tuple[str, str]]]:
    first, *rest = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[:-2]
    return first.split(" ", 2), [(k, v.strip()) for k, _, v in (h.partition(":") for h in rest)]


async def read_body(reader: asyncio.StreamReader, head: Message, until_close: bool) -> bytes:
    """Raises IncompleteReadError when the framing shows that the body was cut short."""
    if "chunked" in head.header("transfer-encoding"):
        chunks = []
        while size := int((await reader.readuntil(b"\r\n")).split(b";")[0], 16):
            chunks.append((await reader.readexactly(size + 2))[:-2])
        while await reader.readuntil(b"\r\n") != b"\r\n":
            pass
        return b"".join(chunks)
    if length := head.header("content-length"):
        return await reader.readexactly(int(length))
    return await reader.read() if until_close else b""


class Upstream:
    """Serves `handler`, which returns the response's bytes, or None to hang up."""

    def __init__(self, handler: Callable[[Request], Awaitable[bytes | None]]) -> None:
        self.handler = handler
        self.seen: list[Request] = []
        self.busy = self.peak_busy = 0

    async def __aenter__(self) -> Self:
        self.server = await asyncio.start_server(self.serve, "127.0.0.1", 0, backlog=4096)
        self.port = self.server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_: object) -> None:
        self.server.close()

    def calls(self, prefix: str = "/") -> int:
        return sum(r.target.startswith(prefix) for r in self.seen)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                (method, target, _), headers = await read_head(reader)
                request = Request(headers, method=method, target=target, writer=writer)
                request.body = await read_body(reader, request, until_close=False)
                if (response := await self.handle(request)) is None:
                    break
                if method == "HEAD":
                    response = response[: response.index(b"\r\n\r\n") + 4]
                writer.write(response)
                await writer.drain()
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            pass
        finally:
            writer.close()

    async def handle(self, request: Request) -> bytes | None:
        self.seen.append(request)
        self.busy += 1
        self.peak_busy = max(self.peak_busy, self.busy)
        try:
            return await self.handler(request)
        finally:
            self.busy -= 1


async def send(
    port: int, target: str, method: str = "GET", headers: Headers = (), body: bytes = b""
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Opens a connection and writes one request; returns its reader and writer."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    sent = pairs(headers)
    if not any(k.lower() == "host" for k, _ in sent):
        sent.insert(0, ("Host", "localhost"))
    if body or method in ("POST", "PUT", "PATCH"):
        sent.append(("Content-Length", str(len(body))))
    writer.write(encode(f"{method} {target} HTTP/1.1", sent, body))
    return reader, writer


async def fetch(port: int, target: str, method: str = "GET", headers: Headers = (), body: bytes = b"") -> Reply:
    started = time.monotonic()
    reader, writer = await send(port, target, method, headers, body)
    try:
        async with asyncio.timeout(20):
            first, received = await read_head(reader)
            reply = Reply(received, status=int(first[1]))
            if method != "HEAD" and reply.status not in (101, 204, 304):
                reply.body = await read_body(reader, reply, until_close=True)
    finally:
        writer.close()
    reply.seconds = time.monotonic() - started
    return reply


async def fetch_all(port: int, targets: Iterable[str], at_once: int = 32) -> list[Reply]:
    slots = asyncio.Semaphore(at_once)

    async def one(target: str) -> Reply:
        async with slots:
            return await fetch(port, target)

    return await asyncio.gather(*map(one, targets))

"""Drives an instrumented binary through seawall's features, so that the compiler learns which code is hot.

Run by deploy/release, inside pg_virtualenv. The counts weigh each kind of request about as real traffic does.
"""

import asyncio
import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path

import library

CLIENT = ("accept: application/json", "user-agent: reading-room/3.2")
BROWSER = (
    "accept: */*", "accept-language: nb-NO,nb;q=0.9", "accept-encoding: gzip, deflate, br, zstd", "sec-fetch-mode: cors",
    "user-agent: Mozilla/5.0 (X11; Linux x86_64) Firefox/140.0", "referer: https://library.test/", "cookie: _ga=GA1.2.77",
)
MEMBER = (*CLIENT, "authorization: Bearer " + "c2hlbGY." * 90)


@dataclass(frozen=True)
class Load:
    path: str  # {} stands for a key
    keys: int
    count: int
    headers: tuple[str, ...] = CLIENT
    post: str = ""
    connections: int = 24
    http2: bool = False


READS = [
    Load("/books/{}", 3000, 200_000),
    Load("/books/{}", 3000, 150_000, http2=True, connections=6),
    Load("/books/{}?fields=title", 500, 40_000, BROWSER),
    Load("/books/{}", 500, 10_000, (*CLIENT, 'if-none-match: "edition-1"')),
    Load("/books/new-{}", 60_000, 60_000),
    Load("/editions/{}", 500, 20_000, BROWSER),
    Load("/shelves/{}", 200, 20_000),
    Load("/shelves/{}", 200, 40_000, (*CLIENT, "accept-encoding: gzip")),
    Load("/shelves/{}", 200, 5_000, BROWSER, http2=True),
    Load("/loans/{}", 2000, 60_000),
    Load("/loans/{}", 200, 5_000, MEMBER, http2=True),
    Load("/authors/{}", 1000, 40_000, MEMBER),
    Load("/events/{}", 300, 20_000, MEMBER),
    Load("/graphql", 1, 20_000, post='{"query":"query Book($isbn: ID!) { book(isbn: $isbn) { title } }","variables":{"isbn":4}}'),
    Load("/trending/{}", 20, 20_000),
    Load("/withdrawn/9{}000", 80_000, 80_000),
    Load("/catalogue/{}", 300, 300, connections=2),
    Load("/search", 1, 10_000, post='{"words":["river","glass"],"page":1}'),
    Load("/books/{}", 500, 15_000, (*CLIENT, "connection: close")),
]
WRITES = [
    Load("/authors/{}", 1000, 4_000, MEMBER, post='{"name":"Zoë"}'),
    Load("/holds/{}", 500, 3_000, MEMBER, post='{"days":14}'),
]
DATABASE = """
[database]
url = "postgres://${PGUSER}:${PGPASSWORD}@127.0.0.1:${PGPORT}/${PGDATABASE}?sslmode=disable"
[[route]]
path = "/copies/{id}"
ttl = "10m"
depends_on = ["copies.id = {id}"]
"""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


async def run(*command: str | Path) -> str:
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
    output, _ = await asyncio.wait_for(process.communicate(), 300)
    if process.returncode != 0:
        raise RuntimeError(f"{command[0]} failed: {output.decode()}")
    return output.decode()


async def send(load: Load, port: int, folder: Path) -> None:
    """h2load sends its list in order on every connection, so each connection gets a process and a list of its own."""
    keys = random.Random(load.path).sample(range(load.keys), load.keys)

    async def connection(number: int) -> None:
        urls, body = folder / f"urls-{number}", folder / f"body-{number}"
        own_keys = keys[number::load.connections] or keys
        urls.write_text("".join(f"http://127.0.0.1:{port}{load.path.replace('{}', str(key))}\n" for key in own_keys))
        options = ["-m", "12"] if load.http2 else ["--h1"]
        for header in load.headers:
            options += ["-H", header]
        if load.post:
            body.write_text(load.post)
            options += ["-H", "content-type: application/json", "-d", str(body)]
        report = await run("h2load", "-n", str(load.count // load.connections), "-i", urls, *options)
        if " 0 errored" not in report or " 0 5xx" not in report:
            raise RuntimeError(f"{load.path} failed: {report}")

    await asyncio.gather(*map(connection, range(load.connections)))


@contextlib.asynccontextmanager
async def seawall(binary: str, library_port: int, folder: Path, more: str) -> AsyncIterator[int]:
    port, admin_port = free_port(), free_port()
    config = folder / "seawall.toml"
    config.write_text(Path(__file__).with_name("seawall.toml").read_text() + more)
    ports = {"PORT": str(port), "ADMIN_PORT": str(admin_port), "LIBRARY_PORT": str(library_port)}
    process = await asyncio.create_subprocess_exec(binary, "--config", config, env=os.environ | ports)
    try:
        for _ in range(100):
            await asyncio.sleep(0.1)
            if process.returncode is not None:
                raise RuntimeError("seawall did not start")
            with contextlib.suppress(RuntimeError):
                await run(binary, "health", "--admin", f"127.0.0.1:{admin_port}")
                break
        yield port
    finally:
        # The profile is written on a normal exit.
        if process.returncode is None:
            process.send_signal(signal.SIGINT)
        await process.wait()


async def main(binary: str, folder: Path) -> None:
    server = await asyncio.start_server(library.serve, "127.0.0.1", 0, backlog=1024)
    library_port = server.sockets[0].getsockname()[1]
    lighter = [replace(load, count=load.count // 8) for load in READS]

    print("training: one instance", flush=True)
    async with seawall(binary, library_port, folder, "") as port:
        for load in READS + WRITES:
            await send(load, port, folder)

    print("training: a fleet", flush=True)
    redis_port = str(free_port())
    redis = subprocess.Popen(["redis-server", "--bind", "127.0.0.1", "--port", redis_port, "--save", ""],
                             stdout=subprocess.DEVNULL, cwd=folder)
    try:
        # The second instance starts empty, and finds the first one's entries in Redis.
        fleet = f'[redis]\nurl = "redis://127.0.0.1:{redis_port}"\nnamespace = "library"\n'
        for loads in (lighter, lighter + WRITES):
            async with seawall(binary, library_port, folder, fleet) as port:
                for load in loads:
                    await send(load, port, folder)
    finally:
        redis.terminate()

    print("training: a database", flush=True)
    await run("psql", "-c", "CREATE TABLE copies (id int PRIMARY KEY, isbn bigint, shelf text)")
    await run("psql", "-c", "CREATE PUBLICATION seawall FOR TABLE copies")
    async with seawall(binary, library_port, folder, DATABASE) as port:
        for load in lighter[:5] + WRITES[:1]:
            await send(load, port, folder)
        await run("psql", "-c", "INSERT INTO copies SELECT n, n * 7, 'shelf ' || n FROM generate_series(1, 50000) n")
        await run("psql", "-c", "UPDATE copies SET shelf = 'returned' WHERE id % 3 = 0")
        # A write's answer waits until the stream has been read.
        await send(replace(WRITES[0], count=48), port, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(sys.argv[1], Path(scratch)))

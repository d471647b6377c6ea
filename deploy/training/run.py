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
    Load("/loans/new-{}", 15_000, 15_000),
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
[[route]]
path = "/copies/{id}"
ttl = "10m"
depends_on = ["copies.id = {id}", "copies(isbn)"]
[database]
url = """
POSTGRES = "postgres://${PGUSER}:${PGPASSWORD}@127.0.0.1:${PGPORT}/${PGDATABASE}?sslmode=disable"
COPIES = "CREATE TABLE copies (id int PRIMARY KEY, isbn bigint, shelf text)"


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


@contextlib.asynccontextmanager
async def mariadb(folder: Path) -> AsyncIterator[tuple[str, list[str]]]:
    """Yields its URL, and the command that runs SQL in it."""
    port = free_port()
    common = ["--no-defaults", f"--datadir={folder}/mariadb", *(["--user=root"] if os.geteuid() == 0 else [])]
    await run("mariadb-install-db", *common, "--auth-root-authentication-method=normal")
    server = subprocess.Popen([
        "mariadbd", *common, "--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/socket",
        "--log-bin=binlog", "--server-id=1", "--binlog-format=ROW", "--binlog-row-metadata=FULL",
    ], stderr=subprocess.DEVNULL)
    try:
        client = ["mariadb", "--no-defaults", "-h127.0.0.1", f"-P{port}", "-uroot", "test", "-e"]
        for _ in range(100):
            await asyncio.sleep(0.2)
            if subprocess.run([*client, "SELECT 1"], check=False, capture_output=True).returncode == 0:
                break
        yield f"mysql://root@127.0.0.1:{port}/test", client
    finally:
        server.kill()
        server.wait()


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

    async def follow(url: str, sql: list[str], numbers: str) -> None:
        async with seawall(binary, library_port, folder, f'{DATABASE}"{url}"') as port:
            for load in lighter[:5] + WRITES[:1] + [Load("/copies/{}", 2000, 5000)]:
                await send(load, port, folder)
            await run(*sql, f"INSERT INTO copies SELECT seq, seq * 7, concat('shelf ', seq) FROM {numbers}")
            await run(*sql, "UPDATE copies SET shelf = 'returned' WHERE id % 3 = 0")
            # A write's answer waits until the stream has been read.
            await send(replace(WRITES[0], count=48), port, folder)

    print("training: PostgreSQL", flush=True)
    await run("psql", "-c", COPIES, "-c", "CREATE PUBLICATION seawall FOR TABLE copies")
    await follow(POSTGRES, ["psql", "-c"], "generate_series(1, 50000) seq")

    print("training: MariaDB", flush=True)
    async with mariadb(folder) as (url, sql):
        await run(*sql, COPIES)
        await follow(url, sql, "seq_1_to_50000")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(sys.argv[1], Path(scratch)))

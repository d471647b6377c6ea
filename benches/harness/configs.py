"""Pieces of seawall's configuration that several tables use, and ways to see from outside that a change took effect."""

import asyncio
import json
import signal
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from benches.harness.servers import Server
from benches.harness.wire import fetch

ROOMY = '[cache]\nmemory = "2GiB"\n'


def route(path: str, more: str = "") -> str:
    return f'[[route]]\npath = "{path}"\nttl = "10m"\n{more}\n'


def routes(count: int) -> str:
    return "".join(route(f"/bare/kind{i}/{{id}}") for i in range(count))


def redis_at(port: int) -> str:
    return f'[redis]\nurl = "redis://127.0.0.1:{port}"\nnamespace = "bench"\n'


async def seconds_until(holds: Callable[[], Awaitable[bool]], what: str, every: float) -> float:
    began = time.monotonic()
    while not await holds():
        assert time.monotonic() - began < 60, f"waited a minute for {what}"
        await asyncio.sleep(every)
    return time.monotonic() - began


async def purge(server: Server, **what: object) -> float:
    reply = await fetch(server.admin, "/purge", "POST", body=json.dumps(what).encode())
    assert reply.status // 100 == 2, reply
    return reply.seconds


async def reload(server: Server) -> float:
    """Gives one route a new canned reply, and returns the seconds from SIGHUP until that is served."""
    file, mark, stamp = server.folder / "seawall.toml", "\n# changes at each reload\n", f"v{time.monotonic_ns()}"
    gate = f'shared = true\n[route.gate]\npattern = "[0-9]+"\nverify = "0/s"\nreply = {{ status = 404, body = "{stamp}" }}'
    draft = file.with_suffix(".new")
    draft.write_text(file.read_text().split(mark)[0] + mark + route("/pass/stamp/{id}", gate))
    draft.replace(file)
    server.process.send_signal(signal.SIGHUP)

    async def served() -> bool:
        return stamp.encode() in (await fetch(server.port, "/pass/stamp/x")).body

    return await seconds_until(served, "the reload", every=0.002)


class GatedIds:
    """A file of the ids from 1 up, as the source of a gate on /tiny/{id}."""

    def __init__(self, folder: str, count: int) -> None:
        self.file, self.last = Path(folder, "ids"), count
        with self.file.open("w") as out:
            for start in range(1, count + 1, 100_000):
                out.write("\n".join(map(str, range(start, min(start + 100_000, count + 1)))) + "\n")

    def config(self, every: str) -> str:
        return route("/tiny/{id}", f'shared = true\n[route.gate]\nsource = "file:{self.file}"\nverify = "0/s"\nreload = "{every}"')

    async def refused_id(self, server: Server) -> int:
        """Also shows that the gate has loaded. It takes several tries, as the filter lets a few unknown ids through."""
        for _ in range(20):
            self.last += 1
            if "gate" in (await fetch(server.port, f"/tiny/{self.last}")).header("proxy-status"):
                return self.last
        raise AssertionError("the gate refuses nothing")

    async def reloaded(self, server: Server) -> float:
        """Adds an id to the file, and returns the seconds until the gate knows it."""
        new = await self.refused_id(server)
        with self.file.open("a") as out:
            out.write(f"{new}\n")

        async def known() -> bool:
            return (await fetch(server.port, f"/tiny/{new}")).status == 200

        return await seconds_until(known, "the gate's reload", every=0.1)

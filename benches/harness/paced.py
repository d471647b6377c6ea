"""Sends requests on a fixed schedule, however slowly they are answered.

A latency counts from when its request was due, so a stall shows in every request that it held up.
"""

import asyncio
import contextlib
import gc
import os
import random
import re
import select
import socket
import time
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from benches.harness.servers import Server
from benches.harness.traffic import FIRST_KEY, KEY, UNUSED_KEYS, Traffic

LENGTH = re.compile(rb"\r\n[Cc]ontent-[Ll]ength: (\d+)")
PATIENCE = 20


@dataclass(frozen=True)
class Answers:
    latencies: list[float]  # sorted, in seconds
    statuses: Counter[int]

    def ms(self, quantile: float) -> float:
        return self.latencies[round(quantile * (len(self.latencies) - 1))] * 1000

    def all_200(self) -> "Answers":
        assert set(self.statuses) == {200}, self.statuses
        return self


def drawn(traffic: Traffic, count: int) -> list[bytes]:
    chance, keys = random.Random(), traffic.keys or UNUSED_KEYS
    return [r.replace(KEY.encode(), b"%d" % (FIRST_KEY + chance.randrange(keys))) for r in chance.choices(traffic.requests, k=count)]


def keep_pace(port: int, traffic: Traffic, rate: float, seconds: float, spin: bool) -> Answers:
    """Answers must state their length, and bring their head in one piece."""
    os.sched_setaffinity(0, {1})
    gc.disable()
    requests = drawn(traffic, max(1, round(rate * seconds)))
    with contextlib.ExitStack() as stack:
        poller = stack.enter_context(select.epoll())
        sockets = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(traffic.connections)]
        idle = deque(map(socket.socket.fileno, sockets))
        for fd in idle:
            poller.register(fd, select.EPOLLIN)
        due, missing = dict.fromkeys(idle, 0.0), dict.fromkeys(idle, 0)
        latencies: list[float] = []
        statuses = []
        clock, sent, count = time.perf_counter, 0, len(requests)
        began = clock() + 0.02
        while len(latencies) < count:
            now, next_due = clock(), began + sent / rate
            assert now < began + seconds + PATIENCE, f"only {len(latencies)} of {count} were answered"
            can_send = idle and sent < count
            if can_send and now >= next_due:
                fd = idle.popleft()
                due[fd] = next_due
                os.write(fd, requests[sent])
                sent += 1
            for fd, _ in poller.poll(0 if spin else max(0, next_due - now) if can_send else 1):
                data = os.read(fd, 65536)
                assert data, "the server hung up"
                if not missing[fd]:
                    length = LENGTH.search(data)
                    assert length, data
                    missing[fd] = data.index(b"\r\n\r\n") + 4 + int(length[1])
                    statuses.append(data[9:12])
                missing[fd] -= len(data)
                if not missing[fd]:
                    latencies.append(clock() - due[fd])
                    idle.append(fd)
    return Answers(sorted(latencies), Counter(map(int, statuses)))


async def paced(server: Server, traffic: Traffic, rate: float, seconds: float, spin: bool = False) -> Answers:
    """With `spin` it takes all of CPU 1 and is punctual to microseconds; without, to a millisecond."""
    with ProcessPoolExecutor(1) as pool:
        return await asyncio.wrap_future(pool.submit(keep_pace, server.port, traffic, rate, seconds, spin))

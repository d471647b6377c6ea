"""What following a database costs, and how soon a change shows, on PostgreSQL and on MariaDB."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial

from benches.harness.configs import route, seconds_until
from benches.harness.cost import Load, compare
from benches.harness.origin import origin
from benches.harness.report import Options, Row, Rows, Table, at_most
from benches.harness.servers import Server, number_in, seawall
from benches.harness.sql import Database, mariadb, postgres
from benches.harness.traffic import gets
from benches.harness.wire import Request, Upstream, answer, fetch

SHOP = route("/bare/{id}", 'depends_on = ["shops.id = {id}"]')
ORDERS = route("/orders/{id}", 'depends_on = ["orders.id = {id}"]')
TICKETS = route("/bare/{id}", 'shared = true\n[route.gate]\nsource = "table:tickets.id"')
BUDGET_MIB = 64
Measure = Callable[[Database, Options], Rows]


async def is_hit(server: Server, target: str) -> bool:
    return "; hit" in (await fetch(server.port, target)).header("cache-status")


async def prime(server: Server, target: str) -> None:
    """A change is invalidated twice, and the second time must be over."""
    hits_in_a_row, began = 0, time.monotonic()
    while hits_in_a_row < 2:
        assert time.monotonic() - began < 30, f"{target} is never a hit"
        hits_in_a_row = hits_in_a_row + 1 if await is_hit(server, target) else 0
        await asyncio.sleep(0.002)


async def metric(server: Server, name: str) -> int:
    return number_in((await fetch(server.admin, "/metrics")).body.decode(), rf"\n{name}\S* (\d+)")


@contextlib.asynccontextmanager
async def following(database: Database, config: str) -> AsyncIterator[Server]:
    async with origin() as upstream, seawall(upstream.port, database.config() + config) as server:
        assert await metric(server, "seawall_database_up") == 1, (server.folder / "log").read_text()
        yield server


async def seconds_to_show(database: Database, server: Server) -> float:
    """From sending an UPDATE until a read misses. So it includes the commit, and a part of two reads."""
    await prime(server, "/bare/1")
    began = time.monotonic()
    update = asyncio.create_task(database.run("UPDATE shops SET visits = visits + 1 WHERE id = 1"))
    while await is_hit(server, "/bare/1"):
        assert time.monotonic() - began < 30, "the change never showed"
    seconds = time.monotonic() - began
    await update
    return seconds


async def delay(database: Database, options: Options) -> Rows:
    async with following(database, SHOP) as server:
        await prime(server, "/bare/2")
        delays = sorted([await seconds_to_show(database, server) * 1000 for _ in range(options.scaled(500))])
        assert await is_hit(server, "/bare/2"), "another row's entry was ended"
    p99 = delays[len(delays) * 99 // 100]
    yield at_most(["from an UPDATE to the miss, p99", f"{p99:.1f} ms", f"median {statistics.median(delays):.1f} ms"], p99, 10, " ms")


async def write(database: Database, options: Options) -> Rows:
    """The same write, through an instance that follows the database and through one that does not."""

    async def app(request: Request) -> bytes:
        if request.method == "POST":
            database.run_blocking("UPDATE shops SET visits = visits + 1 WHERE id = 1")
        return answer({})

    async def write_ms(server: Server) -> float:
        # The other instance's write is in the stream too, and is given time to pass.
        await asyncio.sleep(0.003)
        return (await fetch(server.port, "/visit", "POST")).seconds * 1000

    config = database.config() + SHOP
    async with Upstream(app) as upstream, seawall(upstream.port) as plain, seawall(upstream.port, config) as server:
        await prime(server, "/bare/2")
        rounds = [(await write_ms(plain), await write_ms(server)) for _ in range(options.scaled(200))]
        assert await is_hit(server, "/bare/2"), "a barrier failed"
    without, with_barrier = map(statistics.median, zip(*rounds))
    gain = with_barrier - without
    yield at_most(["what a write gains, median", f"{gain:.2f} ms", f"{without:.2f} ms without"], gain, 3, " ms")


async def rate(database: Database, options: Options) -> Rows:
    """Transactions of 2,000 rows for three seconds. A reader that fell behind would show the next change late."""
    wanted, batch = options.scaled(105_000), options.scaled(2000)
    async with following(database, SHOP + ORDERS) as server:
        await prime(server, "/bare/2")
        began, cpu, rows = time.monotonic(), server.cpu_seconds(), 0
        while rows < 3 * wanted:
            await database.run(f"INSERT INTO orders SELECT seq, 'a note' FROM {database.numbers(rows + 1, rows + batch)}")
            rows += batch
            await asyncio.sleep(began + rows / wanted - time.monotonic())
        per_second = rows / (time.monotonic() - began)
        behind = await seconds_to_show(database, server) * 1000
        cpu_us = (server.cpu_seconds() - cpu) / rows * 1e6
        assert await is_hit(server, "/bare/2"), "the stream was lost, or counted as down"
    cells = ["changed rows a second", f"{per_second:,.0f}", f"{cpu_us:.1f} µs of CPU a row; then {behind:.0f} ms behind"]
    yield Row(cells, "100,000, and at most 100 ms behind", per_second >= options.scaled(100_000) and behind <= 100)


async def transaction(database: Database, options: Options) -> Rows:
    rows = options.scaled(1_000_000)
    async with following(database, f'[cache]\nmemory = "{BUDGET_MIB}MiB"\n' + ORDERS) as server:
        before = server.resident_mib()
        await database.run(f"INSERT INTO orders SELECT -seq, 'a note' FROM {database.numbers(1, rows)}")

        # A write's barrier passes, and spares other entries, only once the stream is past the transaction.
        async def has_passed() -> bool:
            await fetch(server.port, "/orders/1")
            await fetch(server.port, "/tiny", "POST")
            return await is_hit(server, "/orders/1")

        seconds = await seconds_until(has_passed, "the stream to catch up", 0.05)
        peak = server.resident_mib(peak=True)
    cells = [f"peak memory, {rows:,} rows in one transaction", f"{peak:.0f} MiB", f"{before:.0f} MiB before; read in {seconds:.1f} s"]
    yield at_most(cells, peak, BUDGET_MIB, " MiB")


async def gate(database: Database, options: Options) -> Rows:
    """From the start of the process."""
    ids = options.scaled(10_000_000)
    unlogged = "" if database.is_postgres else "SET STATEMENT sql_log_bin = 0, unique_checks = 0, foreign_key_checks = 0 FOR "
    await database.run(f"{unlogged}INSERT INTO tickets SELECT seq FROM {database.numbers(1, ids)}")
    began = time.monotonic()
    async with following(database, TICKETS) as server:

        async def is_loaded() -> bool:
            return await metric(server, "seawall_gate_loaded") == 1

        await seconds_until(is_loaded, "the gate", 0.05)
        seconds = time.monotonic() - began
        assert await metric(server, "seawall_gate_ids") == ids
    yield at_most([f"a gate's load of {ids:,} ids", f"{seconds:.1f} s"], seconds, 15, " s")


async def hit(database: Database, options: Options) -> Rows:
    base = Load(gets("/bare", 10_000), route("/bare/{id}"))
    result = await compare(base, replace(base, config=database.config() + SHOP), [], replace(options, rounds=3 * options.rounds))
    cells = ["CPU a hit", f"{result.ours:.2f} µs", f"{result.base:.2f} µs without: {result.ratio:.3f}x"]
    yield at_most(cells, result.ratio, 1.03, "x")


async def idle(database: Database, _: Options) -> Rows:
    async with following(database, SHOP):
        await asyncio.sleep(0.5)
        per_second = await database.queries_in(10) / 10
    yield at_most(["queries a second while idle", f"{per_second:.1f}"], per_second, 1, "")


ENGINES = {"postgres": postgres, "mariadb": mariadb}
MEASURES: list[Measure] = [delay, write, rate, transaction, hit, idle, gate]


async def measured(engine: str, measures: list[Measure], options: Options) -> Rows:
    async with ENGINES[engine]() as database:
        await database.create("shops", "id int PRIMARY KEY, visits int")
        await database.create("orders", "id int PRIMARY KEY, note text")
        await database.create("tickets", "id int")
        await database.run("INSERT INTO shops VALUES (1, 0), (2, 0)")
        for measure in measures:
            async for row in measure(database, options):
                yield row


SINGLY = {f"{engine}_{measure.__name__}": partial(measured, engine, [measure]) for engine in ENGINES for measure in MEASURES}
TABLE = Table(
    "Following a database",
    ["What", "seawall", "Beside"],
    {engine: partial(measured, engine, MEASURES) for engine in ENGINES} | dict(SINGLY),
    by_name_only=tuple(SINGLY),
)

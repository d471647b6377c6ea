"""Requests that leave the process: fills with JSON rules, hits from Redis, and writes."""

from dataclasses import replace
from functools import partial

from benches.harness.configs import route
from benches.harness.cost import Load, compare
from benches.harness.report import Options, Row, Rows, Table, at_most
from benches.harness.traffic import KEY, Traffic, gets, put
from benches.tables.hits import KEYS, LARGE, PLAIN

NULL_WHEN = 'null_when = "@.data == null || !@.data"\n'
BODY_TAGS = 'tags = ["shop:{response:$.data[*].id}"]\n'
ALL = (1, 1)


def fills(prefix: str, rules: str = "", connections: int = 64) -> Load:
    return Load(gets(prefix, None, connections), route(prefix + "/{id}", rules), says=".*stored", forwarded=ALL)


def from_redis(hit: Load, memory: str) -> Load:
    """The memory holds about a hundredth of the keys, and so has room for only a few fills at once."""
    config, warm_with = f'[cache]\nmemory = "{memory}"\n', replace(hit.traffic, connections=2)
    return replace(hit, config=config, warm_with=warm_with, says=".*detail=redis", forwarded=(0, 0.01), redis=True)


def locked(lock: str, redis: bool = False) -> Load:
    """The upstream refuses a write that has no fencing token."""
    config = f'[[write]]\npath = "/locked/{{id}}"\nlock = "{lock}"\n'
    return replace(WRITE, traffic=Traffic([put(f"/locked/{KEY}")], KEYS), config=config, redis=redis)


SMALL_FILL, LARGE_FILL = fills("/page_1k"), fills("/page_1m", connections=4)
WRITE = Load(Traffic([put(f"/item/{KEY}")], KEYS), says=".*fwd=method", forwarded=ALL)
MIXED = Load(
    Traffic(PLAIN.traffic.requests * 19 + WRITE.traffic.requests, KEYS), says="", forwarded=(0.05, 0.5), warm_with=PLAIN.traffic
)

CASES = {
    "null_when_1k": (fills("/page_1k", NULL_WHEN), SMALL_FILL, "a fill with no rule"),
    "body_tags_1k": (fills("/page_1k", BODY_TAGS), SMALL_FILL, "a fill with no rule"),
    "null_when_1m": (fills("/page_1m", NULL_WHEN, 4), LARGE_FILL, "a fill with no rule"),
    "body_tags_1m": (fills("/page_1m", BODY_TAGS, 4), LARGE_FILL, "a fill with no rule"),
    "fill_to_redis": (replace(SMALL_FILL, redis=True), SMALL_FILL, "a fill without Redis"),
    "redis_hit": (from_redis(PLAIN, "128KiB"), PLAIN, "a hit from memory"),
    "redis_hit_100k": (from_redis(LARGE, "1MiB"), LARGE, "a hit from memory"),
    "writes_5_percent": (MIXED, PLAIN, "hits alone"),
    "write_with_redis": (replace(WRITE, redis=True), WRITE, "a write without Redis"),
    "locked_write": (locked("row:{id}"), WRITE, "a write with no lock"),
    "locked_write_one_lock": (locked("all"), WRITE, "a write with no lock"),
    "locked_write_redis": (locked("row:{id}", redis=True), replace(WRITE, redis=True), "a write with no lock"),
}
LIMITS = {"null_when_1m": 1.8, "body_tags_1m": 1.8, "redis_hit": 2.0}


async def case(load: Load, base: Load, base_name: str, limit: float | None, options: Options) -> Rows:
    result = await compare(base, load, [], options)
    ours, theirs, ratio = result.cells()
    cells = [ours, f"{theirs} for {base_name}", ratio]
    yield at_most(cells, result.ratio, limit, "x") if limit else Row(cells)


TABLE = Table(
    "Fills and writes, in µs of CPU a request",
    ["seawall", "Beside", "Ratio"],
    {name: partial(case, *parts, LIMITS.get(name)) for name, parts in CASES.items()},
)

"""Every kind of hit beside the plain one, and what ten times as much of something does to a hit."""

import base64
import json
import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from benches.harness.configs import ROOMY, purge, route, routes
from benches.harness.cost import Load, compare
from benches.harness.origin import ETAG
from benches.harness.report import Options, Row, Rows, Table, at_most
from benches.harness.servers import PEERS, Server
from benches.harness.traffic import KEY, Traffic, fill, gets, put, request

KEYS, LARGE_KEYS = 10_000, 500
BROWSER = {
    "Connection": "keep-alive",
    "User-Agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/131.0.0.0 Safari/537.36",
    "Accept": "application/json, text/plain, */*",
    "Accept-Encoding": "identity",  # so that the body is the plain hit's
    "Accept-Language": "en-GB,en;q=0.9,de;q=0.8",
    "Origin": "https://app.example.com",
    "Referer": "https://app.example.com/shops?sort=rating",
    "Sec-Ch-Ua": '"Chromium";v="131", "Not_A Brand";v="24"',
    "Sec-Ch-Ua-Mobile": "?0",
    "Sec-Ch-Ua-Platform": '"Linux"',
    "Sec-Fetch-Dest": "empty",
    "Sec-Fetch-Mode": "cors",
    "Sec-Fetch-Site": "same-site",
    "Priority": "u=1, i",
    "DNT": "1",
    "Traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
    "X-Forwarded-For": "203.0.113.7",
    "X-Forwarded-Proto": "https",
}  # twenty, with Host and X-Request-Id
LANGUAGES = [{"Accept-Language": language} for language in ("en", "de", "fr", "ja")]
TTL = route("/{kind}/{id}")


def with_headers(prefix: str, keys: int, *variants: dict[str, str]) -> Traffic:
    return Traffic([request(f"{prefix}/{KEY}", headers) for headers in variants], keys // len(variants))


def bearer(caller: int, length: int) -> dict[str, str]:
    token = base64.urlsafe_b64encode(random.Random(caller).randbytes(length * 3 // 4)).decode()
    return {"Authorization": f"Bearer {token}"}


def logged_in(prefix: str, keys: int, callers: int) -> Load:
    """Browsers that each have a 2 KB token of their own."""
    return Load(with_headers(prefix, keys, *[BROWSER | bearer(caller, 2048) for caller in range(callers)]), TTL)


def in_one_group(headers: dict[str, str], token_length: int) -> Load:
    """50 callers share every entry. The figure includes their checks, and the one hit in 200 that is compared."""
    requests = [request(f"/bare/{KEY}", headers | bearer(caller, token_length)) for caller in range(50)]
    config = '[auth]\ncheck = "/me"\n' + route("/{kind}/{id}", 'shared_by = "{auth:$.role}"')

    async def fill_as_one_caller(server: Server) -> None:
        await fill(server, Traffic(requests[:1], KEYS, connections=16))

    passing_the_test = Traffic(requests, keys=2, connections=1)
    return Load(Traffic(requests, KEYS), config, forwarded=(0, 0.008), warm_with=passing_the_test, prepare=fill_as_one_caller)


def graphql(keys: int) -> Load:
    """A query of 1 KB, laid out as Apollo Client sends it."""
    shops = "".join(f"  shop{i}: shop(id: $id) {{\n    id\n    name\n    owner {{\n      name\n      __typename\n    }}\n  }}\n" for i in range(11))
    body = {"operationName": "Shops", "variables": {"id": KEY}, "query": f"query Shops($id: ID!) {{\n{shops}}}"}
    post = request("/graphql", method="POST", body=json.dumps(body, separators=(",", ":")).encode())
    return Load(Traffic([post], keys), route("/graphql", "graphql = true"))


def routed(count: int) -> Load:
    return Load(Traffic([request(f"/bare/kind{i}/{KEY}") for i in range(count)], KEYS // count), routes(count))


def connected(count: int) -> Load:
    return Load(gets("/item", KEYS, count))


PLAIN = Load(gets("/item", KEYS))
LARGE = Load(gets("/large", LARGE_KEYS))
CONDITIONAL = with_headers("/item", KEYS, {"If-None-Match": ETAG})


@dataclass(frozen=True)
class Hit:
    load: Load
    peers: Iterable[str] = ()  # those that can give the same answer from their cache
    base: Load = PLAIN
    limit: float | None = 1.5


KINDS = {
    "ttl_route": Hit(Load(gets("/bare", KEYS), TTL)),
    "browser": Hit(Load(with_headers("/item", KEYS, BROWSER)), PEERS),
    "browser_ttl_route": Hit(Load(with_headers("/bare", KEYS, BROWSER), TTL)),
    "browser_token": Hit(logged_in("/bare", KEYS, 50)),
    "browser_token_5000_callers": Hit(logged_in("/bare", KEYS, 5000)),
    "shared_by": Hit(in_one_group({}, token_length=40)),
    "shared_by_browser_token": Hit(in_one_group(BROWSER, token_length=2048), base=logged_in("/bare", KEYS, 50)),
    "browser_token_100k": Hit(logged_in("/large", LARGE_KEYS, 50), base=LARGE),
    # HAProxy stores neither a 404 nor what varies by language, and wrk waits for a body after its 304's Content-Length.
    "vary": Hit(Load(with_headers("/vary", KEYS, *LANGUAGES)), ["nginx", "varnish"]),
    "not_modified": Hit(Load(CONDITIONAL, status=304, warm_with=PLAIN.traffic), ["nginx", "varnish"]),
    "null": Hit(Load(gets("/null", KEYS), ROOMY, 404, "seawall; hit.*detail=null"), ["nginx", "varnish"]),
    "new_connection": Hit(Load(with_headers("/item", KEYS, {"Connection": "close"}), warm_with=PLAIN.traffic), PEERS, limit=None),
    "graphql": Hit(graphql(KEYS)),
    "two_workers": Hit(replace(PLAIN, workers=2)),
    "hot_key_two_workers": Hit(Load(gets("/item", 1), workers=2)),
    # Varnish would need more threads than it has by default, and nginx as set up here answers some with errors.
    "connections_10000": Hit(connected(10_000), ["haproxy"], limit=1.8),
    "routes_1000": Hit(routed(1000)),
    "redis_connected": Hit(replace(PLAIN, redis=True)),
}


async def kind(hit: Hit, options: Options) -> Rows:
    result = await compare(hit.base, hit.load, options.among(hit.peers), options)
    cells = [*result.cells(), result.best_peer()]
    yield at_most(cells, result.ratio, hit.limit, "x") if hit.limit else Row(cells)


def entries(count: int) -> Load:
    return Load(gets("/item", count), ROOMY)


def tagged(count: int) -> Load:
    """One request in a hundred writes elsewhere, so that an entry's tags have to be looked at again."""
    reads = gets("/page_4k", 2000)
    config = route("/page_4k/{id}", f'tags = ["shop:{{response:$.data[:{count}].id}}"]')
    return Load(Traffic(reads.requests * 99 + [put(f"/pass/{KEY}")], 2000), config, forwarded=(0.003, 0.02), warm_with=reads)


def purged(count: int) -> Load:
    async def prepare(server: Server) -> None:
        await purge(server, tags=[f"other:{i}" for i in range(count)])

    return replace(PLAIN, prepare=prepare)


async def tenfold(what: str, few: Load, many: Load, limit: float, options: Options) -> Rows:
    result = await compare(few, many, [], options)
    yield at_most([what, *result.cells()], result.ratio, limit, "x")


HITS = Table(
    "Hits, in µs of CPU a request",
    ["seawall", "A plain hit of that size", "Ratio", "Best peer"],
    {name: partial(kind, hit) for name, hit in KINDS.items()},
)
SCALING = Table(
    "Ten times as much, in µs of CPU a hit",
    ["Count", "With more", "With fewer", "Ratio"],
    {
        name: partial(tenfold, f"{count * 10:,} against {count:,}", load(count), load(count * 10), limit)
        for name, load, count, limit in [
            ("entries", entries, 10_000, 1.2),
            ("routes", routed, 100, 1.2),
            ("tags_an_entry", tagged, 10, 1.2),
            ("tags_purged", purged, 4000, 1.2),
            ("connections_1000", connected, 100, 1.5),
            ("connections_10000", connected, 1000, 1.5),
        ]
    },
)

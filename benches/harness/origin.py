"""The upstream: an nginx with fixed answers. `origin` adds more kinds of answer, and a count of its requests."""

import json
import random
from collections.abc import Callable
from pathlib import Path

from benches.harness.servers import Launched, Server, free_port, number_in, plain_nginx, written
from benches.harness.wire import fetch


def records(size: int) -> str:
    chance = random.Random(size)
    rows: list[dict[str, object]] = []
    while len(json.dumps(rows)) < size:
        rows.append({"id": chance.randrange(10**6), "name": f"shop {chance.getrandbits(32):x}", "open": chance.random() < 0.5})
    return json.dumps(rows)


def basic_origin(port: int, more: Callable[[Path], str] = lambda _: "") -> Launched:
    """`more` gives further locations, and may write their files to the folder."""

    def site(d: Path) -> str:
        fresh = 'add_header Cache-Control "max-age=600";'
        return f"""default_type application/json; open_file_cache max=10; sendfile on; server {{
            listen 127.0.0.1:{port} backlog=4096; root {d};
            location /item {{ {fresh} add_header ETag '"0123456789abcdef"'; return 200 '{records(1000)}'; }}
            location /pass {{ add_header Cache-Control no-store; return 200 '{records(1000)}'; }}
            location /absent {{ add_header Cache-Control "max-age=30" always; return 404 '{{"error":"not found"}}'; }}
            location /ids {{ return 200 '[1,2,3]'; }}
            location /list {{ {fresh} try_files /{Path(written(d / "list", records(32_000))).name} =500; }}
            location /large {{ {fresh} try_files /{Path(written(d / "large", records(100_000))).name} =500; }}
            {more(d)}
        }}"""

    return plain_nginx(port, site, cpu=1)


ITEM = records(1000)
ETAG = '"0123456789abcdef"'


def page(rows: int, row_bytes: int) -> str:
    chance = random.Random(rows)
    ids = chance.sample(range(10**5, 10**6), rows)
    return json.dumps({"data": [{"id": i, "about": chance.randbytes((row_bytes - 29) // 2).hex()} for i in ids]})


def locations(folder: Path) -> str:
    fresh = f"add_header Cache-Control max-age=600 always; add_header ETag '{ETAG}';"
    pages = {"page_1k": page(10, 100), "page_4k": page(100, 40), "page_1m": page(1000, 1000)}
    for name, text in pages.items():
        written(folder / name, text)
    return "".join(f"location /{name} {{ try_files /{name} =500; }}" for name in pages) + f"""
        location /bare {{ add_header ETag '{ETAG}'; return 200 '{ITEM}'; }}
        location /vary {{ {fresh} add_header Vary Accept-Language; return 200 '{ITEM}'; }}
        location /null {{ {fresh} return 404 '{ITEM}'; }}
        location /graphql {{ return 200 '{{"data":{{"shops":{ITEM}}}}}'; }}
        location /tiny {{ add_header Cache-Control max-age=3600; return 200 '{{"id":1}}'; }}
        location /locked {{ if ($http_seawall_fencing_token = "") {{ return 428; }} return 200 '{ITEM}'; }}
        location = /me {{ if ($http_authorization = "") {{ return 401; }} return 200 '{{"role":"member"}}'; }}
        location = /count {{ stub_status; }}"""


def origin() -> Launched:
    return basic_origin(free_port(), locations)


async def calls(upstream: Server) -> int:
    """The requests that it has had, this one included."""
    return number_in((await fetch(upstream.port, "/count")).body.decode(), r"requests\s+\d+ \d+ (\d+)")

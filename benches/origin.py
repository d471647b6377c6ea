"""The upstream of the wider tables: speed.py's nginx with more kinds of answer, and a count of its requests."""

import json
import random
from pathlib import Path

import speed
from servers import Launched, Server, free_port, number_in, written
from wire import fetch

ITEM = speed.records(1000)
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
        location /tiny {{ add_header Cache-Control max-age=3600; return 200 '{{"id":1}}'; }}
        location /locked {{ if ($http_seawall_fencing_token = "") {{ return 428; }} return 200 '{ITEM}'; }}
        location = /count {{ stub_status; }}"""


def origin() -> Launched:
    return speed.origin(free_port(), locations)


async def calls(upstream: Server) -> int:
    """The requests that it has had, this one included."""
    return number_in((await fetch(upstream.port, "/count")).body.decode(), r"requests\s+\d+ \d+ (\d+)")

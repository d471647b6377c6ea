"""The API that the training run calls: a lending library, with one kind of answer under each path."""

import asyncio
import functools
import json
import random

WORDS = ["the", "of", "a", "night", "river", "glass", "winter", "garden", "letters", "stone", "house", "long", "last", "secret", "history", "sea"]
FRESH = 'Cache-Control: public, max-age=900\r\nETag: "edition-1"\r\n'


@functools.cache
def books(count: int) -> bytes:
    chance = random.Random(count)
    rows = [
        {"isbn": chance.randrange(10**12), "title": " ".join(chance.choices(WORDS, k=6)), "price": chance.random() * 40,
         "author": {"id": chance.randrange(500), "name": "Zoë " + chance.choice(WORDS)}, "notes": None, "tags": WORDS[:3]}
        for _ in range(count)
    ]
    return json.dumps({"error": None, "total": count, "data": rows}).encode()


# By the path's first segment: the status, further headers, and the body.
ANSWERS: dict[str, tuple[str, str, bytes]] = {
    "books": ("200 OK", FRESH, books(3)),
    "editions": ("200 OK", FRESH + "Vary: Accept-Language\r\n", books(2)),
    "shelves": ("200 OK", FRESH, books(90)),
    "catalogue": ("200 OK", "", books(2500)),
    "loans": ("200 OK", "Cache-Control: private, no-store\r\n", books(4)),
    "withdrawn": ("404 Not Found", "", b'{"error":"no such book"}'),
    "isbns": ("200 OK", "", json.dumps(list(range(1, 200_000, 7))).encode()),
    "whoami": ("200 OK", "", b'{"id":12,"branch":"north"}'),
    "stranger": ("401 Unauthorized", "", b'{"error":"log in"}'),
}
OTHER = ("200 OK", "", b'{"data":{"id":12,"book":{"isbn":4411,"title":"long winter letters"}}}')


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            request_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
            headers = dict(line.split(": ", 1) for line in lines)
            await reader.readexactly(int(headers.get("content-length", "0")))
            kind = request_line.split()[1].split("?")[0].split("/")[1]
            if kind == "whoami" and "authorization" not in headers:
                kind = "stranger"
            status, more, body = ANSWERS.get(kind, OTHER)
            head = f"HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n{more}\r\n"
            writer.write(head.encode() + body)
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()

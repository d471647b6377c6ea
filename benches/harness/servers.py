"""Starts seawall, its peers and Redis on loopback, each in a scratch folder."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

from benches.harness.wire import fetch

SEAWALL = os.environ.get("SEAWALL", "target/release/seawall")
_handed_out: set[int] = set()


def free_port() -> int:
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        if port not in _handed_out:
            _handed_out.add(port)
            return port


def number_in(text: str, pattern: str) -> int:
    found = re.search(pattern, text)
    assert found, text
    return int(found[1])


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    folder: Path
    admin: int = 0

    def pids(self) -> list[int]:
        found = [self.process.pid]
        for pid in found:
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                with contextlib.suppress(OSError):
                    found += map(int, children.read_text().split())
        return found

    def cpu_clocks(self) -> list[int]:
        """As clock_getcpuclockid(3) makes them. They count nanoseconds, and threads that have ended."""
        return [~pid << 3 | 2 for pid in self.pids()]

    def cpu_seconds(self) -> float:
        return sum(map(time.clock_gettime, self.cpu_clocks()))

    def resident_mib(self, peak: bool = False) -> float:
        """Of the first process alone, with shared pages in full."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return number_in(status, r"VmHWM:\s+(\d+)" if peak else r"VmRSS:\s+(\d+)") / 1024

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def memory_mib(self) -> float:
        rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in self.pids())
        return sum(number_in(text, r"Pss:\s+(\d+)") for text in rollups) / 1024


Launched = contextlib.AbstractAsyncContextManager[Server]


@contextlib.asynccontextmanager
async def launch(command: Callable[[Path], list[str]], port: int, cpu: int | None = None) -> AsyncIterator[Server]:
    """Runs `command(folder)` until the block ends, and yields once `port` accepts connections."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name, open(f"{name}/log", "w") as log:
        os.chmod(name, 0o755)
        pin = [] if cpu is None else ["taskset", "-c", str(cpu)]
        process = subprocess.Popen(pin + command(Path(name)), stdout=log, stderr=log)
        server = Server(process, port, Path(name))
        try:
            await listening(server)
            yield server
        finally:
            if process.poll() is None:
                for pid in server.pids():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            process.wait()


async def listening(server: Server) -> None:
    for _ in range(10_000):
        if server.process.poll() is not None:
            break
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", server.port), 1):
            return
        await asyncio.sleep(0.001)
    raise RuntimeError(f"did not start: {(server.folder / 'log').read_text()[-400:]!r}")


def written(path: Path, text: str) -> str:
    path.write_text(text)
    return str(path)


@contextlib.asynccontextmanager
async def seawall(upstream: int, config: str = "", cpu: int | None = None, workers: int = 0) -> AsyncIterator[Server]:
    """`config` is TOML that follows the listen addresses and the `[upstream]` table's `url`."""
    if not Path(SEAWALL).exists():
        raise RuntimeError(f"no {SEAWALL}: run cargo build --release")
    port, admin = free_port(), free_port()
    text = f"""listen = "127.0.0.1:{port}"
{f"workers = {workers}" if workers else ""}
[admin]
listen = "127.0.0.1:{admin}"
[upstream]
url = "http://127.0.0.1:{upstream}"
{config}"""
    async with launch(lambda d: [SEAWALL, "--config", written(d / "seawall.toml", text)], port, cpu) as server:
        server.admin = admin
        await ready(server)
        yield server


async def ready(server: Server) -> None:
    for _ in range(20_000):
        with contextlib.suppress(OSError):
            if (await fetch(server.admin, "/readyz")).status == 200:
                return
        await asyncio.sleep(0.002)
    raise RuntimeError("/readyz never answered 200")


def plain_nginx(port: int, http: Callable[[Path], str], cpu: int | None = None) -> Launched:
    def command(d: Path) -> list[str]:
        temp = "".join(f"{kind}_temp_path {d}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        text = f"""daemon off; {"user root;" if os.geteuid() == 0 else ""} worker_processes 1; pid {d}/pid;
            worker_rlimit_nofile 19000; events {{ worker_connections 16384; }}
            http {{ {temp} access_log off; keepalive_requests 100000000; {http(d)} }}"""
        return ["nginx", "-e", "stderr", "-c", written(d / "nginx.conf", text)]

    return launch(command, port, cpu)


def nginx(upstream: int, cpu: int | None = None, h2: bool = False) -> Launched:
    port = free_port()
    return plain_nginx(port, lambda d: f"""
        open_file_cache max=15000;
        proxy_cache_path {d}/cache levels=1:2 keys_zone=cache:128m use_temp_path=off;
        upstream app {{ server 127.0.0.1:{upstream}; keepalive 256; keepalive_requests 100000000; }}
        server {{
            listen 127.0.0.1:{port} backlog=4096 {"http2" if h2 else ""};
            proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffers 32 8k;
            gzip on; gzip_types application/json;
            location /pass {{ proxy_pass http://app; }}
            location / {{
                proxy_pass http://app; proxy_cache cache; proxy_cache_lock on;
                proxy_cache_background_update on; proxy_cache_use_stale updating error timeout;
            }}
        }}""", cpu)


def varnish(upstream: int, cpu: int | None = None, h2: bool = False, memory_mib: int = 1024) -> Launched:
    port = free_port()
    vcl = f"""vcl 4.1;
        backend app {{ .host = "127.0.0.1"; .port = "{upstream}"; }}
        sub vcl_recv {{
            if (req.url ~ "^/pass") {{ return (pass); }}
            if (req.method == "PUT") {{ ban("req.url == " + req.url); }}
        }}
        sub vcl_backend_response {{ if (bereq.url ~ "^/list") {{ set beresp.do_gzip = true; }} }}"""
    return launch(lambda d: [
        "varnishd", "-F", "-j", "none", "-T", "none", "-n", f"{d}/work", "-a", f"127.0.0.1:{port}",
        "-s", f"malloc,{memory_mib}m", "-f", written(d / "app.vcl", vcl), *(["-p", "feature=+http2"] if h2 else []),
    ], port, cpu)


def haproxy(upstream: int, cpu: int | None = None, h2: bool = False) -> Launched:
    """HAProxy recognises HTTP/2 by its preface, so `h2` changes nothing."""
    port = free_port()
    text = f"""global
            nbthread 1
            maxconn 10500
            no strict-limits
        defaults
            mode http
            timeout connect 5s
            timeout client 1m
            timeout server 1m
            http-reuse always
        cache app
            total-max-size 1000
            max-object-size 1000000
            max-age 600
            process-vary on
        frontend front
            bind 127.0.0.1:{port}
            use_backend pass if {{ path_beg /pass }}
            use_backend list if {{ path_beg /list }}
            default_backend cached
        backend pass
            server app 127.0.0.1:{upstream}
        backend cached
            http-request cache-use app
            http-response cache-store app
            server app 127.0.0.1:{upstream}
        backend list
            filter cache app
            filter compression
            compression algo gzip
            http-request cache-use app
            http-response cache-store app
            server app 127.0.0.1:{upstream}\n"""
    return launch(lambda d: ["haproxy", "-db", "-f", written(d / "haproxy.cfg", text)], port, cpu)


PEERS: dict[str, Callable[..., Launched]] = {"nginx": nginx, "varnish": varnish, "haproxy": haproxy}


def redis(*options: str, port: int | None = None, cpu: int | None = None) -> Launched:
    port = port or free_port()
    return launch(lambda d: [
        "redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", str(d), *options,
    ], port, cpu)

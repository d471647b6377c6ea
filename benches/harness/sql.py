"""Starts PostgreSQL or MariaDB on loopback, and sends it SQL through its own command-line client."""

import asyncio
import contextlib
import glob
import os
import signal
import subprocess
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from benches.harness.configs import seconds_until
from benches.harness.servers import Server, free_port, launch


@dataclass(frozen=True)
class Database:
    """Every table that `create` makes is followed. Commits do not wait for a disk."""

    server: Server
    url: str
    client: subprocess.Popen
    is_postgres: bool

    def config(self) -> str:
        return f'[database]\nurl = "{self.url}"\nsettle = "0s"\n'

    def numbers(self, first: int, last: int) -> str:
        """A table with the column `seq`."""
        return f"generate_series({first}, {last}) seq" if self.is_postgres else f"seq_{first}_to_{last}"

    def run_blocking(self, sql: str) -> list[str]:
        assert self.client.stdin and self.client.stdout
        self.client.stdin.write(f"{sql};\nSELECT 'end of answer';\n")
        lines = []
        while (line := self.client.stdout.readline()) != "end of answer\n":
            assert line, f"failed: {sql}"
            lines.append(line.strip())
        return lines

    async def run(self, sql: str) -> list[str]:
        """One call at a time. Returns the lines that the client printed."""
        return await asyncio.to_thread(self.run_blocking, sql)

    async def create(self, table: str, columns: str) -> None:
        await self.run(f"CREATE TABLE {table} ({columns})")
        if self.is_postgres:
            await self.run(f"ALTER PUBLICATION seawall ADD TABLE {table}")

    async def queries_in(self, seconds: float) -> int:
        """Waits, and counts the statements that others sent meanwhile."""
        if not self.is_postgres:
            question = "SHOW GLOBAL STATUS LIKE 'Questions'"
            [before] = await self.run(question)
            await asyncio.sleep(seconds)
            [after] = await self.run(question)
            return int(after.split()[1]) - int(before.split()[1]) - 2
        await self.run("ALTER SYSTEM SET log_statement = 'all'; SELECT pg_reload_conf()")
        await asyncio.sleep(0.1)
        log = self.server.folder / "log"
        start = len(log.read_text())
        await asyncio.sleep(seconds)
        return log.read_text()[start:].count("LOG:  ")


@contextlib.asynccontextmanager
async def connected(server: Server, url: str, client: list[str], is_postgres: bool) -> AsyncIterator[Database]:
    async def answers() -> bool:
        probe = await asyncio.to_thread(subprocess.run, client, input=b"SELECT 1;", capture_output=True)
        return probe.returncode == 0

    await seconds_until(answers, "the database", 0.05)
    with subprocess.Popen(client, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        try:
            yield Database(server, url, process, is_postgres)
        finally:
            process.kill()


@contextlib.asynccontextmanager
async def postgres() -> AsyncIterator[Database]:
    """POSTGRES_BIN names the folder of another version's programs."""
    programs, port = os.environ.get("POSTGRES_BIN") or max(glob.glob("/usr/lib/postgresql/*/bin")), free_port()
    # It refuses to run as root.
    user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"] if os.geteuid() == 0 else []

    def command(folder: Path) -> list[str]:
        folder.chmod(0o777)
        data = f"{folder}/data"
        subprocess.run([*user, f"{programs}/initdb", "-NA", "trust", "-U", "bench", data], capture_output=True, check=True)
        settings = ["wal_level=logical", "fsync=off", "autovacuum=off", "listen_addresses=127.0.0.1", "unix_socket_directories="]
        return [*user, f"{programs}/postgres", "-D", data, "-p", str(port), *(f"--{setting}" for setting in settings)]

    url = f"postgres://bench@127.0.0.1:{port}/postgres"
    client = [f"{programs}/psql", "-XqAt", "-v", "ON_ERROR_STOP=1", url]
    async with launch(command, port) as server, connected(server, url, client, True) as database:
        try:
            await database.run("CREATE PUBLICATION seawall")
            yield database
        finally:
            # SIGKILL would leave its shared memory behind.
            server.process.send_signal(signal.SIGQUIT)
            server.process.wait()


@contextlib.asynccontextmanager
async def mariadb() -> AsyncIterator[Database]:
    port = free_port()

    def command(folder: Path) -> list[str]:
        common = ["--no-defaults", f"--datadir={folder}/data", *(["--user=root"] if os.geteuid() == 0 else [])]
        subprocess.run(["mariadb-install-db", *common, "--auth-root-authentication-method=normal"], capture_output=True, check=True)
        return [
            "mariadbd", *common, "--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/socket", f"--tmpdir={folder}",
            "--log-bin=binlog", "--server-id=1", "--binlog-format=ROW", "--binlog-row-metadata=FULL",
            "--innodb-buffer-pool-size=1G",
        ]

    client = ["mariadb", "--no-defaults", "--unbuffered", "-BN", "-h127.0.0.1", f"-P{port}", "-uroot"]
    async with launch(command, port) as server, connected(server, f"mysql://root@127.0.0.1:{port}/app", client, False) as database:
        await database.run("CREATE DATABASE app; USE app")
        yield database

"""A scratch PostgreSQL with logical replication."""

import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .packages import install

CONDA_PREFIX = Path(__file__).resolve().parents[2] / "target/postgresql"


def _programs() -> Path:
    """The folder of the server's programs, which are installed if the machine has none."""

    def find() -> list[Path]:
        return [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), *CONDA_PREFIX.glob("bin/initdb")]

    if not find():
        if os.geteuid() != 0 and shutil.which("micromamba"):
            subprocess.run(
                ["micromamba", "create", "-qy", "-p", CONDA_PREFIX, "-cconda-forge", "postgresql"], check=True
            )
        else:
            install("postgresql")
    return find()[0].parent


@dataclass(frozen=True)
class Postgres:
    port: int
    programs: Path

    def sql(self, script: str, database: str = "postgres") -> str:
        """Runs each statement in a transaction of its own, and returns what they print."""
        connection = f"host=127.0.0.1 port={self.port} user=postgres dbname={database}"
        command = [str(self.programs / "psql"), "-XAtq", "-vON_ERROR_STOP=1", connection]
        return subprocess.run(command, input=script, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


@contextmanager
def postgres() -> Iterator[Postgres]:
    # The server refuses to run as root.
    programs, user = _programs(), "nobody" if os.geteuid() == 0 else None
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program: str, *args: str) -> None:
            command = [str(programs / program), "-D", "data", *args]
            subprocess.run(command, cwd=folder, user=user, stdout=subprocess.DEVNULL, check=True)

        run("initdb", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C", "--no-sync")
        settings = f"-h 127.0.0.1 -p {port} -k '' -c wal_level=logical -c fsync=off -c timezone=UTC"
        run("pg_ctl", "start", "--wait", "--log=log", "-o", settings)
        try:
            yield Postgres(port, programs)
        finally:
            run("pg_ctl", "stop", "--mode=immediate")

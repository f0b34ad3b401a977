"""What it costs to keep a view current, beside working it out again in the same engine."""

import http.client
import json
import random
import sqlite3
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb

from .timing import CDC, SCRATCH, Options, heading, remove, row, shell

TABLES = """
CREATE TABLE users (id INTEGER NOT NULL PRIMARY KEY, name VARCHAR(100) NOT NULL, email VARCHAR(100) NOT NULL,
    created_at TIMESTAMP);
CREATE TABLE orders (order_id INTEGER NOT NULL PRIMARY KEY, user_id INTEGER NOT NULL, amount DECIMAL(10, 2) NOT NULL,
    created_at TIMESTAMP);
"""
SUMMARY = """
SELECT u.id, u.name, COUNT(*) AS order_count, SUM(o.amount) AS total_spent, MAX(o.created_at) AS last_order_date
FROM users u LEFT JOIN orders o ON u.id = o.user_id GROUP BY u.id, u.name
"""
BATCH = 1000


def fill(database: Path, orders: int, users: int) -> None:
    moment = "TIMESTAMP '2024-01-01' + to_seconds(n) AS created_at"
    queries = {
        "users": f"SELECT n::INT AS id, 'user ' || n AS name, n || '@example.com' AS email, {moment} "
        f"FROM range({users}) AS r(n)",
        "orders": f"SELECT n::INT AS order_id, (hash(n) % {users})::INT AS user_id, "
        f"((hash(-n) % 100000) / 100)::DECIMAL(10, 2) AS amount, {moment} FROM range({orders}) AS r(n)",
    }
    remove(database)
    remove(empty := SCRATCH / "empty.duckdb")
    duckdb.connect(empty).close()
    for table, query in queries.items():
        apply = f"cdc apply --db {database} --schema {SCRATCH / 'tables.sql'} --table {table}"
        shell(f'cdc query --db {empty} --format arrow "{query}" | {apply}')


def batches(seed: int, orders: int, users: int) -> Iterator[bytes]:
    """Changes to both tables, spread evenly over their keys: most are to orders, and some of those move one."""
    rng, last_order = random.Random(seed), orders

    def change() -> dict[str, Any]:
        nonlocal last_order
        roll, user = rng.random(), rng.randrange(users)
        if roll < 0.1:
            renamed = {"id": user, "name": f"user {roll}", "email": "e@example.com", "created_at": None}
            return {"op": "u", "after": renamed, "source": {"table": "users"}}
        last_order += roll < 0.5
        order = {
            "order_id": last_order if roll < 0.5 else rng.randrange(orders),
            "user_id": user,
            "amount": rng.randrange(100_000) / 100,
            "created_at": "2025-01-01T00:00:00",
        }
        op, image = ("d", "before") if roll > 0.9 else ("c" if roll < 0.5 else "u", "after")
        return {"op": op, image: order, "source": {"table": "orders"}}

    while True:
        yield "\n".join(json.dumps(change()) for _ in range(BATCH)).encode()


@contextmanager
def serving(database: Path, schema: Path) -> Iterator[http.client.HTTPConnection]:
    command = [str(CDC), "serve", "--listen", "127.0.0.1:0", "--db", str(database), "--schema", str(schema)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            said = next(line for line in server.stderr if line.startswith("listening on"))
            yield http.client.HTTPConnection("127.0.0.1", int(said.rsplit(":", 1)[1]))
        finally:
            server.terminate()


def commit_seconds(database: Path, schema: Path, bodies: Iterator[bytes], runs: int) -> float:
    """The median time until a batch is in the database. The query makes serve merge what it has only journalled."""
    with serving(database, schema) as connection:

        def timed(body: bytes) -> float:
            started = time.perf_counter()
            for path, content, kind in ("/v1/cdc", body, "application/json"), ("/v1/sql", b"SELECT 1", "text/plain"):
                connection.request("POST", path, content, {"Content-Type": kind})
                answer = connection.getresponse()
                said = answer.read()
                assert answer.status == 200, said
            return time.perf_counter() - started

        return statistics.median([timed(next(bodies)) for _ in range(3 + 3 * runs)][3:])


def recompute_seconds(database: Path, runs: int) -> float:
    """Also checks the view, with a stock client."""
    db: Any = duckdb.connect(database) if database.suffix == ".duckdb" else sqlite3.connect(database)

    def timed() -> float:
        db.execute("DROP TABLE IF EXISTS again")
        started = time.perf_counter()
        db.execute(f"CREATE TABLE again AS {SUMMARY}")
        return time.perf_counter() - started

    seconds = statistics.median(timed() for _ in range(runs))
    rows = "SELECT id, name, order_count, round(total_spent, 2), last_order_date FROM {} ORDER BY id"
    stored, again = (db.execute(rows.format(table)).fetchall() for table in ("user_order_summary", "again"))
    assert stored == again, "the view differs from its query"
    db.close()
    return seconds


def run(options: Options) -> None:
    orders, users = 5 * options.events, options.events // 2
    SCRATCH.mkdir(parents=True, exist_ok=True)
    (tables := SCRATCH / "tables.sql").write_text(TABLES)
    (with_view := SCRATCH / "view.sql").write_text(f"{TABLES}CREATE VIEW user_order_summary AS {SUMMARY};")
    title = f"{BATCH:,} changes, {orders:,} orders, {users:,} users"
    heading(title, "Commit, no view", "Commit with view", "Upkeep", "Recomputing", "Upkeep / recomputing")
    for engine in (engine for engine in ("duckdb", "sqlite") if options.only in engine):
        database, bodies = SCRATCH / f"views.{engine}", batches(options.seed, orders, users)
        fill(database, orders, users)
        without, kept = (commit_seconds(database, schema, bodies, options.runs) for schema in (tables, with_view))
        again = recompute_seconds(database, options.runs)
        times = (f"{seconds * 1000:,.0f} ms" for seconds in (without, kept, kept - without, again))
        row(engine, *times, f"{(kept - without) / again:.3f}")
        remove(database)

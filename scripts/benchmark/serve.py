"""`cdc serve` beside DuckDB's own upsert-and-commit loop. Both sync each change before the next is sent."""

import socket
import statistics
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from time import perf_counter

import duckdb
import orjson

from peers.server import Server

from .timing import CDC, SCRATCH, Options, heading, remove, row, shell
from .workloads import Row, Shape, events

SINGLES, UPSERTS, ARRAYS, ARRAY_EVENTS = 10_000, 200, 1_000, 200

# Java's client offers HTTP/2 with each request, after which the connection is closed.
HEAD = b"""POST /v1/cdc HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r
Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"""


def _orders(key: str, rows: int) -> str:
    """SQL for the stored rows, whose keys are those that `key_of` gives."""
    uuid = """array_to_string([h[1:8], h[9:12], '4' || h[14:16],
        '89ab'[('0x' || h[17])::int % 4 + 1] || h[18:20], h[21:32]], '-')"""
    return f"""select {uuid if key == "uuid" else "n"} id, 'eu' region, (hash(n) % 500000)::bigint customer_id,
        'paid' status, hash(n, 1) % 1000000 / 100 amount, 'u' || hash(n, 2) % 1000000 || '@example.com' email,
        'call first ' || n % 977 note, n % 10 = 0 is_gift, 1700000000000000 + n * 1000003 created_at
        from (select range n, md5(range::varchar) h from range({rows}))"""


def _filled(shape: Shape, for_cdc: bool) -> Path:
    """A database with the shape's stored rows, which is kept for later runs."""
    path = SCRATCH / f"serve-{'cdc' if for_cdc else 'own'}-{shape.key}-{shape.first_id}.duckdb"
    if path.exists():
        return path
    SCRATCH.mkdir(parents=True, exist_ok=True)
    remove(part := SCRATCH / "filling.duckdb")
    if for_cdc:
        duckdb.connect(empty := SCRATCH / "empty.duckdb").close()
        rows = f'cdc query --db {empty} --format arrow "{_orders(shape.key, shape.first_id)}"'
        shell(f"{rows} | cdc apply --db {part} --table orders --key id")
    else:
        with duckdb.connect(part) as db:
            db.execute(f"create table orders as {_orders(shape.key, shape.first_id)}")
            db.execute("alter table orders add primary key (id)")
    return part.rename(path)


def _copy(start: Path) -> Path:
    remove(path := SCRATCH / "serve.duckdb")
    shell(f"cp {start} {path} && sync {path}")
    return path


def _request(body: bytes) -> bytes:
    return HEAD % len(body) + body


def _post(port: int, requests: Iterable[bytes]) -> None:
    for request in requests:
        with socket.socket() as connection:
            connection.connect(("127.0.0.1", port))
            connection.sendall(request)
            answer = connection.recv(4096)
        assert answer.startswith(b"HTTP/1.1 200"), answer


def served(shape: Shape, changes: list[Row], size: int) -> float:
    """Events a second, from the first request until a query has seen the last."""
    groups = (changes[at] if size == 1 else changes[at : at + size] for at in range(0, len(changes), size))
    requests, path = [_request(orjson.dumps(group)) for group in groups], _copy(_filled(shape, for_cdc=True))
    with Server(CDC, "--db", str(path), "--key", "orders=id") as server:
        started = perf_counter()
        _post(server.port, [*requests, _request(b"select 1").replace(b"/v1/cdc", b"/v1/sql")])
        seconds = perf_counter() - started
        server.stop()
    grown = sum({"c": 1, "d": -1}.get(change["op"], 0) for change in changes)
    with duckdb.connect(path) as db:
        assert db.execute("select count(*) from orders").fetchall() == [(shape.first_id + grown,)]
    return len(changes) / seconds


def upserted(shape: Shape, changes: list[Row]) -> float:
    upsert = f"insert or replace into orders values ({', '.join('?' * len(shape.types))})"
    with duckdb.connect(_copy(_filled(shape, for_cdc=False))) as db:
        for number, change in enumerate(changes[: 2 * UPSERTS]):
            # The first half loads the key's index.
            if number == UPSERTS:
                started = perf_counter()
            if change["after"]:
                db.execute(upsert, list(change["after"].values()))
            else:
                db.execute("delete from orders where id = ?", [change["before"]["id"]])
        return UPSERTS / (perf_counter() - started)


def run(options: Options) -> None:
    def median(rate: Callable[[], float]) -> float:
        return statistics.median(rate() for _ in range(options.runs))

    heading("Events a second into", "cdc serve, singly", "DuckDB's loop", "Ratio", f"In arrays of {ARRAY_EVENTS}")
    for rows in (options.events, 10 * options.events):
        for key, label in {"integer": "integer", "uuid": "text"}.items():
            if options.only not in (name := f"{rows:,} rows, {label} key"):
                continue
            shape = Shape(key=key, snapshot=0, first_id=rows)
            changes = list(events(shape, ARRAYS * ARRAY_EVENTS, options.seed))
            singly, own = (
                median(partial(served, shape, changes[:SINGLES], 1)),
                median(partial(upserted, shape, changes)),
            )
            arrays = median(partial(served, shape, changes, ARRAY_EVENTS))
            row(name, f"{singly:,.0f}", f"{own:,.0f}", f"{singly / own:.1f}", f"{arrays:,.0f}")

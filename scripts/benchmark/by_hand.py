"""The replays that somebody would write without cdc. Each prints its own time, which leaves Python's start out.

python -m benchmark.by_hand DATABASE DUMP SHAPE_AS_JSON
"""

import json
import sqlite3
import sys
from itertools import islice
from time import perf_counter
from typing import Any

import duckdb
import orjson

from .workloads import PLACEHOLDER, Shape


def _struct(shape: Shape, names: list[str]) -> str:
    return "STRUCT(" + ", ".join(f"{name} {shape.types[name]}" for name in names) + ")"


def _staging(shape: Shape, dump: str) -> str:
    """Reads the events, with every type declared and nothing parsed that is not needed."""
    members = {"before": _struct(shape, shape.key_columns or [*shape.types]), "after": _struct(shape, [*shape.types])}
    members |= {"op": "VARCHAR"} | ({"source": 'STRUCT("table" VARCHAR)'} if shape.tables > 1 else {})
    columns = repr(members)
    if shape.encoding == "schema":
        columns = repr({"payload": "STRUCT(" + ", ".join(f"{name} {ty}" for name, ty in members.items()) + ")"})
    events = f"read_json('{dump}', format='newline_delimited', columns={columns})"
    return f"(select payload.* from {events})" if shape.encoding == "schema" else events


def duckdb_sql(database: str, dump: str, shape: Shape) -> None:
    db, events = duckdb.connect(database), _staging(shape, dump)
    if not shape.key_columns:
        db.execute(f"""create table orders as select r.* from (
            select r, unnest(range(sum(n)::bigint)) from (
              select unnest([after, before]) r, unnest([1, -1]) n from {events}) where r is not null group by r)""")
        return db.close()
    keys = {f"k_{name}": f"coalesce(after.{name}, before.{name})" for name in shape.key_columns}
    keys |= {"k_table": "source.table"} if shape.tables > 1 else {}
    key = ", ".join(keys)
    db.execute(
        f"create temp table s as select {', '.join(f'{v} {k}' for k, v in keys.items())}, op, after.* from {events}"
    )
    replaced = " replace (make_timestamp(created_at) as created_at)" if shape.typed else ""
    last = f"from s where op <> 'd' and rowid in (select max(rowid) from s group by {key})"
    rows = f"select * exclude ({key}, op){replaced} {last}"
    if shape.placeholders:
        notes = f"select k_id id, arg_max_null(note, rowid) note from s where note is distinct from '{PLACEHOLDER}'"
        rows = f"select r.* replace (n.note as note) from ({rows}) r join ({notes} group by k_id) n using (id)"
    db.begin()
    if shape.first_id:
        db.execute(f"delete from orders where id in (select k_id from s); insert into orders {rows}")
    elif shape.tables > 1:
        db.execute(f"create temp table latest as select * {last}")
        for table in shape.table_names:
            db.execute(f"create table {table} as select * exclude ({key}, op) from latest where k_table = '{table}'")
    else:
        db.execute(f"create table orders as {rows}")
    db.commit()
    db.close()


def sqlite_script(database: str, dump: str, shape: Shape) -> None:
    db, names, key = sqlite3.connect(database), [*shape.types], shape.key_columns
    db.executescript("pragma journal_mode = wal; pragma synchronous = full")
    columns = ", ".join(f"{name} {ty}" for name, ty in shape.types.items())
    db.execute(f"create table if not exists orders ({columns}, primary key ({', '.join(key)}))")
    upsert = f"insert or replace into orders values ({', '.join('?' * len(names))})"
    delete = f"delete from orders where {' and '.join(f'{name} = ?' for name in key)}"
    with open(dump, "rb") as file:
        while lines := list(islice(file, 10_000)):
            latest: dict[Any, Any] = {}
            for line in lines:
                event = orjson.loads(line)
                event = event.get("payload", event)
                row = event["after"] or event["before"]
                latest[tuple([row[name] for name in key])] = event["after"]
            db.executemany(delete, [found for found, row in latest.items() if row is None])
            db.executemany(upsert, [tuple(row.values()) for row in latest.values() if row is not None])
            db.commit()
    db.close()


if __name__ == "__main__":
    database, dump, shape = sys.argv[1:]
    started = perf_counter()
    (sqlite_script if database.endswith(".sqlite") else duckdb_sql)(database, dump, Shape(**json.loads(shape)))
    print("seconds", perf_counter() - started)

"""Seeded dumps of Debezium events, as its PostgreSQL connector writes them."""

import hashlib
import random
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fastavro
import orjson

from .timing import SCRATCH

Row = dict[str, Any]

PLACEHOLDER = "__debezium_unavailable_value"
STATUSES = ["new", "paid", "packed", "shipped", "delivered", "returned"]
NAMES = ["ada", "bo", "chen", "dmitri", "eve", "farid", "grace", "hana", "ivan", "jo"]
WORDS = ["leave", "at", "the", "door", "gift", "wrap", "call", "first", "fragile", "urgent", "floor", "3", "no", "bell"]
RARE_WORDS = ['"Rosa"', "Zoë", "größe", "日本語", "a\\b", "line\nbreak", "🎉"]
SOURCE_TYPES = {
    **dict.fromkeys(["version", "connector", "name"], "VARCHAR"),
    "ts_ms": "BIGINT",
    **dict.fromkeys(["snapshot", "db", "sequence"], "VARCHAR"),
    **dict.fromkeys(["ts_us", "ts_ns"], "BIGINT"),
    **dict.fromkeys(["schema", "table"], "VARCHAR"),
    **dict.fromkeys(["txId", "lsn", "xmin"], "BIGINT"),
}
CONNECT_TYPES = {"BIGINT": "int64", "VARCHAR": "string", "DOUBLE": "double", "BOOLEAN": "boolean"}


@dataclass(frozen=True)
class Shape:
    key: str = "integer"
    """integer, uuid, composite or none"""
    mix: tuple[int, int, int] = (25, 65, 10)
    """Percent of inserts, updates and deletes after the snapshot."""
    snapshot: float = 0.3
    """The share of the events that are the snapshot."""
    hot_keys: int = 0
    columns: int = 9
    tables: int = 1
    encoding: str = "json"
    """json, schema (embedded in each event) or avro (bare datums)"""
    typed: bool = False
    """A decimal and a timestamp, which are declared."""
    placeholders: bool = False
    first_id: int = 0
    """The rows below this are taken to be stored already."""

    @property
    def key_columns(self) -> list[str]:
        return {"composite": ["region", "id"], "none": []}.get(self.key, ["id"])

    @property
    def table_names(self) -> list[str]:
        return ["orders"] if self.tables == 1 else [f"orders{n}" for n in range(self.tables)]

    @property
    def types(self) -> dict[str, str]:
        """The SQL type of each column as it is sent."""
        types = {
            "id": "VARCHAR" if self.key == "uuid" else "BIGINT",
            "region": "VARCHAR",
            "customer_id": "BIGINT",
            "status": "VARCHAR",
            "amount": "DECIMAL(12,2)" if self.typed else "DOUBLE",
            "email": "VARCHAR",
            "note": "VARCHAR",
            "is_gift": "BOOLEAN",
            "created_at": "BIGINT",
        }
        return types | {f"extra_{n}": ["BIGINT", "VARCHAR", "DOUBLE"][n % 3] for n in range(self.columns - len(types))}


def key_of(shape: Shape, number: int) -> Row:
    region = ["eu", "us", "apac"][number % 3]
    if shape.key == "uuid":
        return {"id": str(uuid.UUID(bytes=hashlib.md5(b"%d" % number).digest(), version=4)), "region": region}
    return {"id": number // 3 if shape.key == "composite" else number, "region": region}


def _row(shape: Shape, rng: random.Random, number: int) -> Row:
    words = rng.choices(WORDS, k=rng.randrange(1, 9)) + ([rng.choice(RARE_WORDS)] if rng.random() < 0.2 else [])
    cents = rng.randrange(1_000_000)
    row = key_of(shape, number) | {
        "customer_id": rng.randrange(500_000),
        "status": rng.choice(STATUSES),
        "amount": f"{cents // 100}.{cents % 100:02}" if shape.typed else cents / 100,
        "email": f"{rng.choice(NAMES)}{rng.randrange(100_000)}@example.com",
        "note": None if rng.random() < 0.2 else " ".join(words),
        "is_gift": rng.random() < 0.1,
        "created_at": 1_700_000_000_000_000 + number * 1_000_003,
    }
    for n in range(shape.columns - len(row)):
        bits = rng.getrandbits(20)
        row[f"extra_{n}"] = None if bits % 10 == 0 else [bits, WORDS[bits % len(WORDS)], bits / 100][n % 3]
    return row


def events(shape: Shape, count: int, seed: int) -> Iterator[Row]:
    rng, next_number = random.Random(seed), shape.first_id
    rows: dict[int, Row | None] = {}
    live: list[int] = list(range(shape.first_id))
    for index in range(count):
        roll = rng.randrange(100)
        before = after = None
        if index < count * shape.snapshot or roll < shape.mix[0] or len(live) <= shape.hot_keys:
            op, number = "r" if index < count * shape.snapshot else "c", next_number
            next_number += 1
            live.append(number)
        elif roll < shape.mix[0] + shape.mix[1]:
            op, number = "u", live[rng.randrange(shape.hot_keys or len(live))]
        else:
            at = rng.randrange(shape.hot_keys, len(live))
            live[at], live[-1] = live[-1], live[at]
            op, number = "d", live.pop()
        if op != "d":
            after = _row(shape, rng, number)
        if shape.key == "none":
            before, rows[number] = rows.get(number), after
        elif op == "d":
            before = dict.fromkeys(shape.types) | key_of(shape, number)
        if after and op == "u" and shape.placeholders and rng.random() < 0.7:
            after["note"] = PLACEHOLDER
        millis, lsn = 1_750_000_000_000 + index // 7, 30_000_000 + (0 if op == "r" else index * 184)
        source = ["3.6.3.Final", "postgresql", "shop", millis, "true" if op == "r" else "false", "shop"]
        source += [f'["{lsn - 56}","{lsn}"]', millis * 1000 + 517, millis * 10**6 + 517_000, "public"]
        source += [shape.table_names[number % shape.tables], 700 + index // 3, lsn, None]
        yield {
            "before": before,
            "after": after,
            "source": dict(zip(SOURCE_TYPES, source, strict=True)),
            "transaction": None,
            "op": op,
            "ts_ms": millis + 480,
            "ts_us": millis * 1000 + 480_539,
            "ts_ns": millis * 10**6 + 480_539_390,
        }


def _envelope(shape: Shape) -> dict[str, Any]:
    times = dict.fromkeys(["ts_ms", "ts_us", "ts_ns"], "BIGINT")
    parts = {"before": shape.types, "after": shape.types, "source": SOURCE_TYPES, "transaction": {"id": "VARCHAR"}}
    return parts | {"op": "VARCHAR"} | times


def _connect_schema(name: str, members: Any) -> Row:
    if isinstance(members, str):
        return {"type": CONNECT_TYPES[members], "optional": True}
    fields = [_connect_schema(f"{name}.{field}", inner) | {"field": field} for field, inner in members.items()]
    return {"type": "struct", "fields": fields, "optional": True, "name": name}


def _avro_schema(name: str, members: Any) -> Any:
    if isinstance(members, str):
        return CONNECT_TYPES[members].replace("int64", "long")
    fields = [{"name": field, "type": ["null", _avro_schema(field, inner)]} for field, inner in members.items()]
    return {"type": "record", "name": name, "fields": fields}


def dump(shape: Shape, count: int, seed: int) -> Path:
    """The file of these events, which is kept for later runs. An Avro one has its schema beside it, as `.avsc`."""
    recipe = Path(__file__).read_bytes() + repr((shape, count, seed)).encode()
    path = SCRATCH / f"{hashlib.md5(recipe).hexdigest()[:12]}.events"
    if path.exists():
        return path
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".part").open("wb") as file:
        messages = events(shape, count, seed)
        if shape.encoding == "schema":
            schema = orjson.Fragment(orjson.dumps(_connect_schema("shop.public.orders.Envelope", _envelope(shape))))
            messages = ({"schema": schema, "payload": event} for event in messages)
        if shape.encoding == "avro":
            avro = _avro_schema("Envelope", _envelope(shape))
            path.with_suffix(".avsc").write_bytes(orjson.dumps(avro))
            parsed = fastavro.parse_schema(avro)
            for message in messages:
                fastavro.schemaless_writer(file, parsed, message)
        else:
            file.writelines(orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE) for message in messages)
    return path.with_suffix(".part").rename(path)

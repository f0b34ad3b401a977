"""`cdc decode | cdc apply` beside a replay written by hand, on each shape of dump."""

import json
import shlex
import shutil
import sqlite3
import sys
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import duckdb

from .timing import SCRATCH, Measure, Options, heading, medians, remove, row, shell
from .workloads import Shape, dump


@dataclass(frozen=True)
class Case:
    name: str
    shape: Shape
    share: float = 1
    """Of the usual number of events."""
    stdin: bool = False
    stored: int = 0
    """How many times that number of rows the database starts with."""


MIXED, SNAPSHOT = Case("mixed", Shape()), Case("snapshot only", Shape(snapshot=1))
UUID, COMPOSITE = Case("UUID key", Shape(key="uuid")), Case("composite key", Shape(key="composite"))
EMBEDDED, WIDE = Case("embedded schema", Shape(encoding="schema"), 0.5), Case("80 columns", Shape(columns=80), 0.25)
HOT = Case("hot keys", Shape(hot_keys=1000, snapshot=0.01, mix=(2, 97, 1)))
CASES = {
    "duckdb": [
        MIXED,
        Case("mixed, from a pipe", Shape(), stdin=True),
        SNAPSHOT,
        HOT,
        UUID,
        COMPOSITE,
        Case("no key", Shape(key="none")),
        WIDE,
        EMBEDDED,
        Case("decimals and timestamps", Shape(typed=True)),
        Case("placeholders", Shape(placeholders=True)),
        Case("20 tables", Shape(tables=20)),
        Case("into ten times the rows", Shape(snapshot=0), stored=10),
    ],
    "sqlite": [MIXED, SNAPSHOT, HOT, UUID, COMPOSITE, WIDE, EMBEDDED],
}


def cdc_replay(shape: Shape, events: Path, database: Path, stdin: bool = False) -> str:
    flags = f"--key '*={','.join(shape.key_columns)}'" if shape.key_columns else ""
    if shape.typed:
        schema = SCRATCH / "typed.sql"
        schema.write_text("create table orders (amount decimal(12,2), created_at timestamp(6));")
        flags += f" --schema {schema} --decimal-handling-mode string"
    if shape.encoding == "avro":
        flags += f" --avro-schema {events.with_suffix('.avsc')}"
    decode = f"cat {events} | cdc decode {flags}" if stdin else f"cdc decode {flags} {events}"
    return f"{decode} | cdc apply --db {database}"


def filled(engine: str, rows: int) -> Path:
    """A database that holds so many orders, which is kept for later runs."""
    path = SCRATCH / f"filled-{rows}.{engine}"
    if not path.exists():
        empty, part = SCRATCH / "empty.duckdb", SCRATCH / f"filling.{engine}"
        duckdb.connect(empty).close()
        remove(part)
        orders = f"""select range id, ['eu', 'us', 'apac'][range % 3 + 1] region, (hash(range) % 500000)::bigint
            customer_id, 'paid' status, hash(range, 1) % 1000000 / 100 amount, 'u' || hash(range, 2) % 1000000 ||
            '@example.com' email, 'call first ' || range % 977 note, range % 10 = 0 is_gift,
            1700000000000000 + range * 1000003 created_at from range({rows})"""
        shell(f'cdc query --db {empty} --format arrow "{orders}" | cdc apply --db {part} --table orders --key id')
        part.rename(path)
    return path


def from_start(script: str, database: Path, start: Path | None = None) -> Measure:
    remove(database)
    if start:
        shutil.copy(start, database)
        shell(f"sync {database}")
    return shell(script)


def check_equal(shape: Shape, ours: Path, theirs: Path) -> None:
    is_sqlite = ours.suffix == ".sqlite"
    with closing(sqlite3.connect(":memory:") if is_sqlite else duckdb.connect()) as db:
        db.execute(f"attach '{ours}' as ours")
        db.execute(f"attach '{theirs}' as theirs")
        for table in shape.table_names:
            a, b = (f"select {', '.join(shape.types)} from {side}.{table}" for side in ("ours", "theirs"))
            difference = f"{a} except {b}" if is_sqlite else f"{a} except all {b}"
            counts = [db.execute(f"select count(*) from ({sql})").fetchall()[0][0] for sql in (a, b, difference)]
            if counts != [counts[0], counts[0], 0] or not counts[0]:
                sys.exit(f"{table} differs between {ours} and {theirs}: rows and differences are {counts}")


def compare(engine: str, case: Case, options: Options) -> None:
    shape, count = replace(case.shape, first_id=case.stored * options.events), int(options.events * case.share)
    events, start = dump(shape, count, options.seed), filled(engine, shape.first_id) if case.stored else None
    ours, theirs = SCRATCH / f"ours.{engine}", SCRATCH / f"theirs.{engine}"
    by_hand = f"python -m benchmark.by_hand {theirs} {events} {shlex.quote(json.dumps(asdict(shape)))}"
    cdc, peer = medians(
        options.runs,
        lambda: from_start(cdc_replay(shape, events, ours, case.stdin), ours, start),
        lambda: from_start(by_hand, theirs, start),
    )
    check_equal(shape, ours, theirs)
    times = f"{cdc.seconds:.2f} s", f"{peer.seconds:.2f} s", f"{peer.seconds / cdc.seconds:.1f}"
    row(case.name, f"{count:,}", *times, f"{cdc.peak_mib:.0f} MiB", f"{peer.peak_mib:.0f} MiB")


def run(options: Options) -> None:
    for engine, cases in CASES.items():
        if chosen := [case for case in cases if options.only in f"{engine} {case.name}."]:
            heading(f"Into {engine}", "Events", "cdc", "By hand", "Times as fast", "cdc's peak", "Its peak")
        for case in chosen:
            compare(engine, case, options)

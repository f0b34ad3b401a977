"""Catching up on a topic, beside kcat reading the same topic to nowhere."""

import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import duckdb
import orjson

from peers.kafka import kafka

from .timing import SCRATCH, Measure, Options, heading, medians, remove, row, shell
from .workloads import Shape, dump

TUNED = "-X queued.min.messages=2000000 -X queued.max.messages.kbytes=1000000 -X fetch.wait.max.ms=10"


def _messages(events: Path, table: dict[int, str]) -> Iterator[dict[str, bytes]]:
    """Keeps each row's email in `table` as it goes."""
    with events.open("rb") as lines:
        for line in lines:
            event = orjson.loads(line)
            key = (event["after"] or event["before"])["id"]
            if event["after"]:
                table[key] = event["after"]["email"]
            else:
                del table[key]
            yield {"key": b'{"id":%d}' % key, "value": line.rstrip()}


def _load(script: str, database: Path) -> Measure:
    remove(database)
    return shell(script)


def run(options: Options) -> None:
    if not shutil.which("kcat"):
        sys.exit("the kafka suite compares with kcat: install it, as with `apt-get install kcat`")
    events, database = dump(Shape(), options.events, options.seed), SCRATCH / "kafka.duckdb"
    heading("Partitions", "Reader", "Seconds", "Events a second", "Of kcat's rate", "Peak MiB")
    with kafka() as broker:
        for partitions in (count for count in (1, 6) if options.only in f"{count} partitions"):
            topic, table = broker.create(partitions), dict[int, str]()
            broker.send(topic, _messages(events, table))
            flags = f"-b {broker.brokers} -t {topic} -e"
            scripts = {
                "kcat to /dev/null": f"kcat -Cq {flags} > /dev/null",
                "kcat with a 1 GB queue": f"kcat -Cq {flags} {TUNED} > /dev/null",
                "cdc, piped into DuckDB": f"cdc kafka-consume {flags} | cdc apply --db {database}",
                "cdc into DuckDB": f"cdc kafka-consume {flags} --db {database}",
            }
            measured = medians(options.runs, *(partial(_load, script, database) for script in scripts.values()))
            with duckdb.connect(database) as copy:
                assert dict(copy.sql("select id, email from orders").fetchall()) == table
            for name, own in zip(scripts, measured, strict=True):
                rate, share = options.events / own.seconds, measured[0].seconds / own.seconds
                row(str(partitions), name, f"{own.seconds:.2f}", f"{rate:,.0f}", f"{share:.0%}", f"{own.peak_mib:.0f}")
            broker.delete(topic)

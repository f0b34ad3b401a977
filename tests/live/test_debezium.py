"""Real Debezium on a real PostgreSQL, set up as docs/serve.md says, posting to `cdc serve`."""

import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from datetime import datetime
from decimal import Decimal
from http.client import HTTPConnection

import pytest

from conftest import ROOT
from peers.debezium import parse_properties
from peers.postgres import postgres
from peers.server import Server

KEYS = ["--key", "*=id", "--key", "orders=region,number", "--key", "visits="]
TABLES = ["customers", "orders", "visits"]

SNAPSHOT = """
create table customers (id int primary key, name text, tier text default 'basic', born date, essay text);
create table orders (region text, number bigint, total numeric(12, 2), placed timestamptz, paid boolean,
                     primary key (region, number));
create table visits (page text, seconds int);
alter table visits replica identity full;
alter table customers alter essay set storage external;

insert into customers select n, 'Zoë "' || n || '"', case when n % 3 > 0 then 'gold' end, date '1969-12-01' + n,
       case when n <= 20 then repeat(md5(n::text), 300) end from generate_series(1, 400) n;
insert into orders select (array['eu', 'us'])[n % 2 + 1], n / 2, n * 1.01 - 50, timestamptz '2026-01-01' +
       n * interval '1.000001 s', n % 5 = 0 from generate_series(0, 1499) n;
insert into visits select '/page' || n % 3, nullif(n % 2, 0) from generate_series(1, 60) n;
"""

CHANGES = """
update customers set name = name || '!', tier = null where id % 2 = 0;
update customers set id = id + 10000 where id in (1, 2, 3);
delete from customers where id between 390 and 400;
update orders set total = total + 0.01, paid = not paid;
delete from orders where number % 7 = 0;
insert into visits select '/same', 1 from generate_series(1, 40);
delete from visits where ctid in (select ctid from visits where page = '/page1' limit 7);
update visits set seconds = 9 where page = '/page2' and seconds is null;
alter table customers add column score numeric(6, 3);
update customers set score = id / 8.0 where id < 50;
"""

LATER_CHANGES = """
truncate orders;
insert into orders values ('eu', 1, 9999999999.99, '2026-06-01 12:00:00.5+02', null);
update customers set born = null where id = 10001;
insert into visits values ('/same', 1);
"""


@pytest.fixture(scope="module")
def source():
    with postgres() as server:
        yield server


def normal(rows):
    """Rows as a multiset, in which each engine's spelling of a value is the same."""
    readers = {"total": Decimal, "score": Decimal, "placed": datetime.fromisoformat, "paid": bool}

    def cell(name, value):
        return name, readers[name](value) if name in readers else value

    return Counter(frozenset(cell(name, value) for name, value in row.items() if value is not None) for row in rows)


def ask(server, method, path, body=None):
    connection = HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request(method, path, body)
    return connection.getresponse().read().decode()


def events_taken(server):
    return sum(map(int, re.findall(r"^cdc_events_total\S* (\d+)", ask(server, "GET", "/metrics"), re.MULTILINE)))


class Pipeline:
    """A database of the source, Debezium, and the server."""

    def __init__(self, source, copy, is_batching, stack):
        self.source, self.copy, self.stack, self.folder = source, copy, stack, copy.path.parent
        self.name = f"shop_{copy.path.suffix[1:]}"
        source.sql(f"create database {self.name}")
        self.sql(SNAPSHOT)
        self.server = self.serve(port=0)
        manual = re.search(r"```properties\n(.*?)```", (ROOT / "docs/serve.md").read_text(), re.DOTALL)[1]
        properties = parse_properties(manual) | {
            "debezium.sink.http.url": f"{self.server.url}/v1/cdc",
            "debezium.sink.http.batch.enabled": str(is_batching).lower(),
            "debezium.source.database.port": source.port,
            "debezium.source.database.dbname": self.name,
            "debezium.source.slot.name": self.name,
            "debezium.source.offset.flush.interval.ms": 0,
        }
        (self.folder / "application.properties").write_text("".join(f"{k}={v}\n" for k, v in properties.items()))
        self.debezium = self.capture()

    def sql(self, script):
        return self.source.sql(script, self.name)

    def serve(self, port):
        return self.stack.enter_context(Server(self.copy.cdc, "--db", str(self.copy.path), *KEYS, port=port))

    def capture(self):
        command = [sys.executable, "-m", "peers.debezium", "application.properties"]
        process = subprocess.Popen(command, cwd=self.folder, env=os.environ | {"PYTHONPATH": str(ROOT / "scripts")})
        self.stack.callback(lambda: (process.kill(), process.wait()))
        return process

    def wait_for(self, has_come):
        deadline = time.monotonic() + 120
        while not has_come():
            log = "".join(self.server.log)
            assert self.debezium.poll() is None and "POST /v1/cdc" not in log and time.monotonic() < deadline, log
            time.sleep(0.01)

    def kill_server_after(self, events):
        self.wait_for(lambda: events_taken(self.server) >= events)
        self.server.kill()
        self.server = self.serve(self.server.port)

    def check_equal(self, mark):
        """Compares the copy with the source, once a row that was written last has come."""
        self.sql(f"insert into customers (id) values ({mark})")
        sql = f"select id from customers where id = {mark}"
        self.wait_for(lambda: json.loads(ask(self.server, "POST", "/v1/sql", sql)) == [{"id": mark}])
        for table in TABLES:
            rows = json.loads(self.sql(f"select json_agg({table}) from {table}"), parse_float=Decimal)
            assert normal(self.copy.query(f"select * from {table}")) == normal(rows), table


def test_the_copy_equals_the_source_through_a_snapshot_changes_and_kills(source, copy):
    with ExitStack() as stack:
        # Single events are what the journal is for, and arrays are covered on the other engine.
        pipeline = Pipeline(source, copy, copy.path.suffix == ".sqlite", stack)
        pipeline.kill_server_after(500)
        pipeline.check_equal(mark=-1)

        taken = events_taken(pipeline.server)
        pipeline.sql(CHANGES)
        pipeline.kill_server_after(taken + 600)
        pipeline.check_equal(mark=-2)

        pipeline.debezium.kill()
        pipeline.debezium.wait()
        pipeline.sql(LATER_CHANGES)
        pipeline.debezium = pipeline.capture()
        pipeline.check_equal(mark=-3)

        pipeline.server.stop()
        assert not list(pipeline.folder.glob("*.journal*"))
        assert copy.query("select count(*) as n from visits where page = '/same'") == [{"n": 41}]

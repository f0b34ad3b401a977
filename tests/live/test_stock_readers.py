"""Other programs read what cdc writes."""

import sqlite3
import subprocess
import sys
from datetime import date
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

from conftest import ROOT, Copy

TYPES = ["--key", "*=id", ROOT / "tests/captured/pg-types/events.ndjson.gz"]
MYSQL = [ROOT / "tests/captured/mysql-types/events.ndjson.gz"]


@pytest.fixture(scope="session")
def old_duckdb():
    folder = ROOT / "target/duckdb-1.4"
    if not (folder / "duckdb").exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", folder, "duckdb==1.4.5"], check=True)
    return folder


def test_pyarrow_reads_a_large_dump_of_one_table_whole():
    line = b'{"op":"c","after":{"id":%d,"v":%s},"source":{"table":"t","lsn":%d}}\n'
    events = b"".join(line % (n, b"0.5" if n < 9 else b"null" if n % 2 else b"1", n) for n in range(200_000))
    table = pa.ipc.open_stream(Copy(None).run("decode", stdin=events)).read_all()
    table.validate(full=True)
    assert table["id"].to_pylist() == list(range(200_000))
    assert table.schema.field("v").type == pa.float64()


def test_pyarrow_reads_every_type():
    source, tables = pa.BufferReader(Copy(None).run("decode", *TYPES)), []
    while source.tell() < source.size():
        tables.append(pa.ipc.open_stream(source).read_all())
    first = tables[0].slice(0, 1).to_pylist()[0]
    assert len(tables) == 2
    assert (first["c_numeric"], first["c_date"], first["_cdc_op"]) == (Decimal("1234.56"), date(2024, 2, 29), "r")


def test_plain_arrow_from_pyarrow_lands(copy):
    columns = {
        "id": pa.array([1, 2], pa.uint64()),
        "kind": pa.array(["a", None]).dictionary_encode(),
        "at": pa.array([1, 2], pa.timestamp("s")),
        "tags": pa.array([["x"], None], pa.large_list(pa.large_string())),
    }
    sink, table = pa.BufferOutputStream(), pa.table(columns)
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    copy.run("apply", "--db", copy.path, "--table", "t", "--key", "id", stdin=sink.getvalue().to_pybytes())
    assert copy.query('select kind, "at" from t where id = 1') == [{"kind": "a", "at": "1970-01-01T00:00:01"}]


def test_duckdb_1_4_and_2_0_read_the_file(tmp_path, old_duckdb):
    copy = Copy(tmp_path / "copy.duckdb")
    copy.load(*TYPES)
    copy.load("--table", "all_types=from_mysql", *MYSQL)
    with duckdb.connect(copy.path, read_only=True) as db:
        assert db.sql("select c_numeric from all_types where id = 1").fetchall() == [(Decimal("1234.56"),)]
        sql = "select count(columns(*)), max(c_numeric_wide)::text from all_types"
        rows = db.sql(sql).fetchall()
    script = f"import duckdb; db = duckdb.connect({str(copy.path)!r}); "
    script += f"print(duckdb.__version__, db.sql({sql!r}).fetchall())"
    old = subprocess.run([sys.executable, "-c", script], env={"PYTHONPATH": old_duckdb}, capture_output=True, text=True)
    assert old.stdout == f"1.4.5 {rows}\n", old.stderr


def test_sqlite_reads_the_file(tmp_path):
    copy = Copy(tmp_path / "copy.sqlite")
    copy.load("--key", "id", "--table", "t", stdin=b'{"op":"c","after":{"id":1,"v":null}}')
    copy.load("--table", "t", stdin=b'{"op":"c","after":{"id":2,"v":7}}')
    copy.load(*TYPES)
    db = sqlite3.connect(copy.path)
    assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
    assert db.execute("select name, type from pragma_table_info('t')").fetchall() == [("id", "BIGINT"), ("v", "BIGINT")]
    row = db.execute("select c_numeric, date(c_tstz, '+1 day') from all_types where id = 1 and c_numeric > 999")
    assert row.fetchall() == [(1234.56, "2024-03-01")]

import json
import subprocess
from decimal import Decimal
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


class Copy:
    """A database of one engine in a scratch folder, and the real binary."""

    cdc = ROOT / "target/release/cdc"

    def __init__(self, path):
        self.path = path

    def run(self, *args, stdin=b""):
        done = subprocess.run([self.cdc, *args], input=stdin, capture_output=True, timeout=300)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    def load(self, *decode_args, stdin=b""):
        self.run("apply", "--db", self.path, stdin=self.run("decode", *decode_args, stdin=stdin))

    def query(self, sql):
        return json.loads(self.run("query", "--db", self.path, "--format", "json", sql), parse_float=Decimal)


@pytest.fixture(params=["duckdb", "sqlite"])
def copy(request, tmp_path):
    return Copy(tmp_path / f"copy.{request.param}")

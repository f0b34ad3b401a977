"""The surroundings fail: the error is clear, the file stays whole, and the next run carries on."""

import os
import resource
import signal
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import duckdb
import pytest

from conftest import Copy


def stream(first, count):
    line = '{"op":"c","after":{"id":%d,"v":"%s"},"source":{"table":"t"}}\n'
    events = "".join(line % (n, os.urandom(40).hex()) for n in range(first, first + count))
    return Copy(None).run("decode", "--key", "id", stdin=events.encode())


def apply(copy, stdin, **options):
    command = [copy.cdc, "apply", "--db", copy.path, "--batch-time", "1h"]
    return subprocess.run(command, input=stdin, capture_output=True, timeout=120, **options)


def count(copy):
    return copy.query("select count(*) as n from t")[0]["n"]


def test_a_full_disk_loses_nothing(copy):
    def no_file_past_two_megabytes():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, 2 << 20))

    assert apply(copy, stream(0, 10)).returncode == 0
    more = stream(10, 100_000)
    done = apply(copy, more, preexec_fn=no_file_past_two_megabytes)
    assert done.returncode == 1 and b"error:" in done.stderr and b"applied" not in done.stderr
    assert count(copy) == 10
    assert apply(copy, more).returncode == 0
    assert count(copy) == 100_010


@pytest.mark.parametrize("most", range(4, 24, 2))
def test_too_few_file_descriptors_fail_cleanly_or_not_at_all(copy, most):
    assert apply(copy, stream(0, 1)).returncode == 0
    done = apply(copy, stream(1, 1), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (most, most)))
    assert b"panicked" not in done.stderr
    assert (done.returncode, count(copy)) in [(0, 2), (1, 1), (127, 1)], done.stderr


def test_a_database_that_another_program_holds_is_named(copy):
    assert apply(copy, stream(0, 1)).returncode == 0
    other = sqlite3.connect(copy.path) if copy.path.suffix == ".sqlite" else duckdb.connect(copy.path)
    other.execute("begin immediate" if copy.path.suffix == ".sqlite" else "begin")
    done = apply(copy, stream(1, 1))
    other.close()
    assert done.returncode == 1 and b"in use by another program" in done.stderr
    assert apply(copy, stream(1, 1)).returncode == 0 and count(copy) == 2


@pytest.mark.parametrize("engine", ["duckdb", "sqlite"])
def test_a_read_only_folder_can_be_queried_but_not_written(engine):
    # Root may write anywhere, until it gives that right up.
    plain_user = ["setpriv", "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory() as folder:
        copy = Copy(Path(folder, f"copy.{engine}"))
        assert apply(copy, stream(0, 1)).returncode == 0
        os.chmod(copy.path, 0o444)
        os.chmod(folder, 0o555)
        command = [*plain_user, copy.cdc]
        wrote = subprocess.run([*command, "apply", "--db", copy.path], input=stream(1, 1), capture_output=True)
        read = subprocess.run([*command, "query", "--db", copy.path, "select id from t"], capture_output=True)
    assert wrote.returncode == 1 and b"cannot write" in wrote.stderr
    assert read.stdout == b"id\n0\n", read.stderr

"""`cdc query` writing a whole table out, beside DuckDB's own COPY."""

import sys
from functools import partial

import duckdb

from .replay import filled
from .timing import SCRATCH, Options, heading, medians, row, shell

COPY_OPTIONS = {"csv": "format csv", "json": "format json, array true", "ndjson": "format json"}


def run(options: Options) -> None:
    database = filled("duckdb", options.events)
    heading(f"Exporting {options.events:,} rows", "cdc", "COPY", "Ratio", "cdc's peak")
    for form in (form for form in COPY_OPTIONS if options.only in form):
        ours, theirs = SCRATCH / f"ours.{form}", SCRATCH / f"theirs.{form}"
        sql = f"copy orders to '{theirs}' ({COPY_OPTIONS[form]})"
        copy = f"duckdb.connect('{database}', read_only=True).execute('''{sql}''')"
        timed = f"import duckdb, time; t = time.perf_counter(); {copy}; print('seconds', time.perf_counter() - t)"
        cdc, peer = medians(
            options.runs,
            partial(shell, f"cdc query --db {database} --format {form} 'from orders' > {ours}"),
            partial(shell, f'python -c "{timed}"'),
        )
        difference = f"(from '{ours}' except all from '{theirs}') union all (from '{theirs}' except all from '{ours}')"
        if duckdb.connect().execute(difference).fetchone():
            sys.exit(f"{ours} and {theirs} differ")
        ratio = f"{cdc.seconds / peer.seconds:.1f}"
        row(form, f"{cdc.seconds:.2f} s", f"{peer.seconds:.2f} s", ratio, f"{cdc.peak_mib:.0f} MiB")

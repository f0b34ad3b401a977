"""cdc beside itself: in Avro, with few events and with many, and into a larger table."""

from collections.abc import Callable
from functools import partial

from .replay import cdc_replay, check_equal, filled, from_start
from .timing import SCRATCH, Measure, Options, heading, medians, remove, row, shell
from .workloads import Shape, dump

Contender = Callable[[], Measure]


def replay(options: Options, name: str, shape: Shape, count: int) -> Contender:
    database = SCRATCH / name
    start = filled(database.suffix[1:], shape.first_id) if shape.first_id else None
    return partial(from_start, cdc_replay(shape, dump(shape, count, options.seed), database), database, start)


def open_and_close() -> Measure:
    remove(path := SCRATCH / "nothing.duckdb")
    timed = f"t = time.perf_counter(); duckdb.connect('{path}').close(); print('seconds', time.perf_counter() - t)"
    return shell(f'python -c "import duckdb, time; {timed}"')


def run(options: Options) -> None:
    events, of = options.events, partial(replay, options)
    cases: dict[str, Callable[[], tuple[Contender, Contender]]] = {
        "Avro / JSON": lambda: (of("a.duckdb", Shape(encoding="avro"), events), of("b.duckdb", Shape(), events)),
        "10 events / opening an empty DuckDB file": lambda: (of("a.duckdb", Shape(), 10), open_and_close),
    }

    def ten_times_the_events(engine: str) -> tuple[Contender, Contender]:
        return of(f"a.{engine}", Shape(), 10 * events), of(f"b.{engine}", Shape(), events)

    def ten_times_the_rows(engine: str) -> tuple[Contender, Contender]:
        large, small = (Shape(snapshot=0, first_id=rows) for rows in (10 * events, events))
        return of(f"a.{engine}", large, 10_000), of(f"b.{engine}", small, 10_000)

    for engine in ("duckdb", "sqlite"):
        cases[f"{10 * events:,} / {events:,} events, {engine}"] = partial(ten_times_the_events, engine)
        cases[f"10,000 events into {10 * events:,} / {events:,} rows, {engine}"] = partial(ten_times_the_rows, engine)
    heading("First / second", "First", "Second", "Ratio", "First's peak")
    for name in (name for name in cases if options.only in name):
        first, second = medians(options.runs, *cases[name]())
        if name.startswith("Avro"):
            check_equal(Shape(), SCRATCH / "a.duckdb", SCRATCH / "b.duckdb")
        times = f"{first.seconds:.3f} s", f"{second.seconds:.3f} s", f"{first.seconds / second.seconds:.1f}"
        row(name, *times, f"{first.peak_mib:.0f} MiB")

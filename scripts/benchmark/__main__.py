"""Each suite is a module with `run(options)`, which prints Markdown tables."""

import argparse
import importlib

from .timing import Options

SUITES = ["replay", "scaling", "export", "serve", "views", "kafka"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description="Times cdc beside its peers.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the cases whose names hold this")
    parser.add_argument("--events", type=int, default=1_000_000, help="the size of a workload")
    parser.add_argument("--runs", type=int, default=5, help="how many runs each median is of")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite is named {unknown.pop()}")
    for suite in args.suites or SUITES:
        importlib.import_module(f".{suite}", __package__).run(Options(args.only, args.events, args.runs, args.seed))


main()

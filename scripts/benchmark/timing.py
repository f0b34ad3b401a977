"""Running and timing commands, and printing what was measured."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CDC = ROOT / "target/release/cdc"
SCRATCH = ROOT / "target/bench"


@dataclass(frozen=True)
class Options:
    only: str
    events: int
    runs: int
    seed: int


@dataclass(frozen=True)
class Measure:
    seconds: float
    peak_mib: float
    """Of the largest process."""


def shell(script: str) -> Measure:
    """Times a bash script, which has `cdc` on its PATH. A last line `seconds N` on stdout is its own, truer time."""
    environment = {**os.environ, "PATH": f"{CDC.parent}:{os.environ['PATH']}"}
    with tempfile.TemporaryFile("w+") as output, tempfile.NamedTemporaryFile("r") as peak:
        command = [sys.executable, "-S", "-I", __file__.replace("timing.py", "measure.py"), peak.name, script]
        status = subprocess.run(command, env=environment, stdout=output, stderr=output).returncode
        seconds, kib = map(float, peak.read().split())
        output.seek(0)
        said = output.read()
    if status:
        sys.exit(f"{script}\nfailed: {said}")
    last = said.split()[-2:]
    return Measure(float(last[1]) if last[:1] == ["seconds"] else seconds, kib / 1024)


def medians(runs: int, *contenders: Callable[[], Measure]) -> list[Measure]:
    """Runs the contenders in turn, so that each meets the same weather. A first run, not counted, warms the caches."""
    contenders[0]()
    rounds = [[contender() for contender in contenders] for _ in range(runs)]
    return [
        Measure(statistics.median(m.seconds for m in own), max(m.peak_mib for m in own))
        for own in zip(*rounds, strict=True)
    ]


def remove(database: Path) -> None:
    for path in database.parent.glob(database.name + "*"):
        path.unlink()


def heading(*columns: str) -> None:
    print()
    row(*columns)
    row(*("---" for _ in columns))


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)

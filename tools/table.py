"""A Markdown table of mIoU: each row's mean ± standard deviation over the seeds that have it.

    python -m tools.table runs/seed_0 runs/seed_1 --data camvid:dusk-test=data/camvid --rows mic controluda \\
        --margins controluda mic

Each run folder holds one trained model for each row. 01 scores it, once, into RUN/scores/<row>_<dataset>_<split>/.
"""

import argparse
import contextlib
import importlib
import io
import json
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import common


def scores(run: Path, row: str, spec: str, window: int | None) -> dict[str, Any]:
    data = common.Dataset(spec)
    out = run / "scores" / f"{row}_{data.name}_{data.split}"
    flags = [
        f"--model={run / row}",
        f"--data={spec}",
        f"--out={out}",
        *([] if window is None else [f"--window={window}"]),
    ]
    with contextlib.redirect_stdout(io.StringIO()):  # in this process: importing torch takes as long as scoring
        importlib.import_module("01_prior").main(flags)
    with common.reading(out / "metrics.json"):
        return json.loads((out / "metrics.json").read_text("utf-8"))


def cell(values: Sequence[float], sign: str = "") -> str:
    return f"{mean(values):{sign}.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")


def line(*cells: object) -> str:
    return "| " + " | ".join(str(c).replace("|", "\\|") for c in cells) + " |"


def table(columns: Sequence[str], found: dict[str, dict[Any, list[float]]], margins: Sequence[Sequence[str]]) -> str:
    """found: row → seed → one figure for each column. A margin is taken within each seed that has both rows."""
    rows = [(row, [*seeds.values()], "") for row, seeds in found.items()]
    for a, b in margins:
        pairs = [zip(found[a][seed], found[b][seed], strict=True) for seed in found[a] if seed in found[b]]
        rows.append((f"{a} − {b}", [[x - y for x, y in pair] for pair in pairs], "+"))
    body = [line(row, len(seeds), *(cell(c, sign) for c in zip(*seeds, strict=True))) for row, seeds, sign in rows]
    return "\n".join([line("", "Seeds", *columns), "|---" * (len(columns) + 2) + "|", *body])


def main(argv: Sequence[str] | None = None) -> None:
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    p.add_argument("runs", type=Path, nargs="+", help="one folder for each seed")
    p.add_argument("--data", nargs="+", required=True, help="labelled datasets, a column each")
    p.add_argument("--rows", nargs="+", required=True)
    p.add_argument("--margins", nargs=2, action="append", default=[], metavar=("ROW", "BASELINE"), help="repeatable")
    p.add_argument("--mean-of", type=common.COUNT, metavar="N", help="adds a column: the mean of the first N")
    p.add_argument("--per-class", action="store_true", help="a second table: each class's IoU on the first dataset")
    p.add_argument("--window", type=int, help="01's")
    args = p.parse_args(argv)
    if unknown := {row for pair in args.margins for row in pair} - set(args.rows):
        p.error(f"--margins {sorted(unknown)} are not among --rows")
    if missing := [row for row in args.rows if not any((run / row).is_dir() for run in args.runs)]:
        raise common.InputError(f"none of the runs has a folder {missing[0]}")
    metrics: dict[str, dict[Path, list[dict[str, Any]]]] = {row: {} for row in args.rows}
    for row, run in product(args.rows, args.runs):
        if (run / row).is_dir():
            metrics[row][run] = [scores(run, row, spec, args.window) for spec in args.data]
    example = next(iter(metrics[args.rows[0]].values()))
    columns = [f"{m['dataset']}:{m['split']}" for m in example]
    found = {row: {run: [m["miou"] for m in ms] for run, ms in seeds.items()} for row, seeds in metrics.items()}
    if args.mean_of:
        columns.insert(0, "mean of " + " and ".join(columns[: args.mean_of]))
        for figures in (figures for seeds in found.values() for figures in seeds.values()):
            figures.insert(0, mean(figures[: args.mean_of]))
    print(table(columns, found, args.margins))
    if args.per_class:  # a class with no IoU is neither in the labels nor predicted
        names = [name for name, iou in example[0]["per_class"].items() if iou is not None]
        found = {row: {run: [ms[0]["per_class"][name] or 0 for name in names] for run, ms in seeds.items()}
                 for row, seeds in metrics.items()}  # fmt: skip
        print("\n" + table(names, found, args.margins))


if __name__ == "__main__":
    main()

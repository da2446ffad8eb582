"""The end of a recipe: a table of OUT/scores/<row>/metrics.json, and OUT/results.png with each row's predictions.

python -m tools.report runs/camvid --data camvid:dusk-test=data/camvid --rows source_only mic controluda
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

import common


def titled(image: np.ndarray, title: str) -> np.ndarray:
    image = common.resize_smooth(image, (384, round(384 * image.shape[0] / image.shape[1]))).copy()
    image[:22] = 0
    return cv2.putText(image, title, (4, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255), 1, cv2.LINE_AA)


def main(argv: Sequence[str] | None = None) -> None:
    p = argparse.ArgumentParser(description=__doc__)
    p.add_argument("out", type=Path)
    p.add_argument("--data", required=True, help="the dataset that the rows were scored on")
    p.add_argument("--rows", nargs="+", required=True)
    p.add_argument("--picture", default="results.png")
    args = p.parse_args(argv)
    folders = {row: args.out / "scores" / row for row in args.rows}
    with common.reading(args.out / "scores"):
        metrics = {row: json.loads((folder / "metrics.json").read_text("utf-8")) for row, folder in folders.items()}
    data = common.Dataset(args.data)
    data.expect(list(metrics[args.rows[0]]["per_class"]))

    table = [[f"IoU on {data.name}:{data.split}", *metrics], ["mIoU", *(f"{m['miou']:.1f}" for m in metrics.values())]]
    for name in data.classes:
        ious = (m["per_class"][name] for m in metrics.values())
        table.append([f"  {name}", *("absent" if iou is None else f"{iou:.1f}" for iou in ious)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for first, *rest in table:
        print(first.ljust(widths[0]), *(cell.rjust(w + 2) for cell, w in zip(rest, widths[1:], strict=True)))

    grid = []
    for name in common.spread([name for name in data.names if data.label_file(name).exists()]):
        maps = {"ground truth": data.label(name)}
        for row, folder in folders.items():
            maps[row] = common.read_map(folder / "labels" / f"{name}.png", None, len(data.classes))
        grid.append(
            [
                titled(data.image(name), "image"),
                *(titled(common.colourise(m, data.classes), t) for t, m in maps.items()),
            ]
        )
    common.write_grid(args.out / args.picture, grid)
    print("picture:", args.out / args.picture)


if __name__ == "__main__":
    main()

"""The baseline of ADAS's Table 4: Reinhard's colour transfer, from the source to one target, as a plain folder.

    python -m tools.colour_transfer --source gta5=data/gta5 --target idd=data/idd --out runs/colour/idd
    python adas_bars.py --translated idd=runs/colour/idd --target idd=data/idd --out runs/adas_on_colour

Each source frame takes the mean and deviation, in CIELAB, of one random target frame. The preview's columns: the
source, that target frame, the result.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

import common
from common import Dataset


def transfer(image: np.ndarray, reference: np.ndarray) -> np.ndarray:
    lab, wanted = (cv2.cvtColor(rgb.astype(np.float32) / 255, cv2.COLOR_RGB2LAB) for rgb in (image, reference))
    (mean, std), (new_mean, new_std) = ([v.ravel() for v in cv2.meanStdDev(x)] for x in (lab, wanted))
    gain = new_std / std.clip(min=0.5)  # a grey frame's chroma is rounding noise, which must not be blown up
    rgb = cv2.cvtColor(((lab - mean) * gain + new_mean).astype(np.float32), cv2.COLOR_LAB2RGB)
    return (rgb * 255).round().clip(0, 255).astype(np.uint8)


def main(argv: Sequence[str] | None = None) -> None:
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    p.add_argument("--source", required=True, help="labelled dataset")
    p.add_argument("--target", required=True, help="unlabelled dataset")
    p.add_argument("--classes", type=int, choices=common.CLASS_SETS, help="unset: the source's own")
    p.add_argument("--seed", type=int, default=0, help="with a frame's name, picks its target frame")
    p.add_argument("--workers", type=common.COUNT, default=4, help="threads")
    p.add_argument("--out", type=Path, required=True)
    args = p.parse_args(argv)
    source, target = Dataset(args.source).keep_labelled(), Dataset(args.target)
    source.expect(common.source_classes(source, args.classes))
    source.survey(args.workers, labels=True)
    target.survey(args.workers, labels=False)
    run = common.Run(args, [source, target], source=source.fingerprint(labels=True), target=target.fingerprint())
    run.write(training_size=source.size, lacks=source.lacks)

    def frames(name: str) -> list[np.ndarray]:
        reference = target.names[common.seed_of(args.seed, name) % len(target.names)]
        pair = [source.image(name), target.image(reference)]
        return [*pair, transfer(*pair)]

    def save(name: str) -> None:
        common.write_png(args.out / "labels" / f"{name}.png", source.label(name))
        common.write_png(args.out / "images" / f"{name}.png", frames(name)[-1])

    todo = [name for name in source.names if not (args.out / "images" / f"{name}.png").exists()]
    for _ in common.progress(common.prefetch(save, todo, args.workers), args.out.name, len(todo)):
        pass
    common.write_text(args.out / "classes.txt", "\n".join(source.classes))
    common.write_grid(args.out / "preview.png", [frames(name) for name in common.spread(source.names)])
    run.write(finished=True)


if __name__ == "__main__":
    main()

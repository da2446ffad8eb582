"""Step 4: draw pseudo target data, from source labels (Eq. 3) or from the target prior (Eq. 4).

UDAControlNet + labels + sketches → a plain folder: OUT/images/, OUT/classes.txt, OUT/prompts/, OUT/preview.png, and for
a source OUT/labels/

    python 04_sample.py --controlnet runs/controlnet/final --source cityscapes=data/cityscapes \\
        --prior runs/prior_s --edges runs/edges_s --out runs/s2t
    python 04_sample.py --controlnet runs/controlnet/init --target acdc=data/acdc \\
        --prior runs/prior_t --edges runs/edges_t --out runs/t_init

A frame is drawn whole and saved at its own size, so image and label stay aligned. The preview's columns: the real
frame, the label condition, the sketch, the drawing.
"""

import argparse
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

import common
from common import COUNT, IGNORE, Conditions, Dataset, Size, UDAControlNet


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    p = common.parser(__doc__)
    add = p.add_argument
    add("--controlnet", type=Path, required=True, help="03's final/ or init/")
    which = p.add_mutually_exclusive_group(required=True)
    which.add_argument("--source", help="labelled dataset, for Eq. 3")
    which.add_argument("--target", help="unlabelled dataset, for Eq. 4")
    add("--prior", type=Path, required=True, help="01's --out for that dataset")
    add("--edges", type=Path, required=True, help="02's --out for that dataset")
    add("--subdomains", nargs="+", help="draw only these of the model's sub-domains; unset: all (paper)")
    add("--size", type=common.width_x_height,
        help="WxH to draw at; unset: as many pixels as 03 trained on, in each frame's own aspect ratio (ours)")
    add("--ddim-steps", type=COUNT, default=20, help="(ours: ControlNet's demo)")
    add("--guidance", type=common.AMOUNT, default=9, help="against the empty prompt; 1 is none (ours: ControlNet's demo)")
    add("--batch", type=COUNT, default=4, help="images drawn at once")
    add("--seed", type=int, default=0, help="with a frame's name, gives its noise and sub-domain")
    add("--sd", help="where the diffusion model is now, if it has moved since 03")
    add("--captioner", help="BLIP, by hub id or folder; unset: 03's")
    return p.parse_args(argv)


class Frame(NamedTuple):
    name: str
    x: np.ndarray  # the real image, for the captioner alone
    label: np.ndarray  # for the prompt: ground truth of a source, else the prior
    y: np.ndarray  # the label condition, at the drawing's size
    h: np.ndarray  # the sketch, likewise


def drawing_size(frame: Size, trained: Size, grid: int) -> Size:
    """1344×768 for ACDC, as in the paper; 1408×704 for Cityscapes."""
    scale = math.sqrt(math.prod(trained) / math.prod(frame))
    return max(round(frame[0] * scale / grid), 1) * grid, max(round(frame[1] * scale / grid), 1) * grid


def batches(frames: Iterable[Frame], size: int) -> Iterator[list[Frame]]:
    for _, alike in groupby(frames, lambda frame: frame.y.shape):
        while batch := list(islice(alike, size)):
            yield batch


def usable(drawing: np.ndarray) -> bool:
    """Not blank, and finite. Beside a real label, such an image would poison the training."""
    return bool(np.isfinite(drawing).all() and drawing[::2, ::2].clip(0, 255).std((0, 1), np.float64).max() >= 1)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    device, dtype = common.hardware(args.precision)
    data = Dataset(args.source or args.target)
    conditions = Conditions(data, args.prior, args.edges)
    config, weights = common.load_model(args.controlnet, "final", "UDAControlNet")
    classes, words = tuple(config["classes"]), args.subdomains or config["subdomains"]
    if conditions.classes != classes:
        raise common.InputError(f"{args.prior} was made with other classes than {args.controlnet}")
    if unknown := set(words) - set(config["subdomains"]):
        raise common.InputError(f"{args.controlnet} knows {config['subdomains']}, not {sorted(unknown)}")
    if args.source:
        data.expect(classes)
    run = common.Run(
        args, [data], **{"source" if args.source else "target": data.fingerprint(labels=bool(args.source))},
        controlnet=common.digest(common.model_folder(args.controlnet, "final") / "model.safetensors"),
        sd=None, batch=None, **conditions.fingerprints,
    )  # fmt: skip
    net = UDAControlNet(args.sd or config["sd"], classes)
    with common.reading(args.controlnet):
        net.tuned.load_state_dict(weights)  # the tuned decoder too
    del weights
    net = common.place(net, device).to(dtype).eval()
    net.check_size(args.size or config["size"])
    captioner = common.Captioner(args.captioner or config["captioner"], device, dtype)
    run.write(training_size=data.size)

    def path(folder: str, name: str, suffix: str = ".png") -> Path:
        return args.out / folder / (name + suffix)

    def read(name: str) -> Frame:
        x = data.image(name)
        prior, h = conditions.read(name, x)
        label = data.label(name, x) if args.source else prior
        y = np.where(label == IGNORE, prior, label)  # label fusion: E_seg has no channel for void
        size = args.size or drawing_size((x.shape[1], x.shape[0]), config["size"], net.grid)
        return Frame(name, x, label, common.resize_label(y, size), common.resize_smooth(h, size))

    def draw(batch: list[Frame]) -> Iterable[tuple[Frame, str, np.ndarray]]:
        seeds, captions = [common.seed_of(args.seed, frame.name) for frame in batch], captioner([f.x for f in batch])
        prompts = [net.prompt(words[s % len(words)], c, f.label) for s, c, f in zip(seeds, captions, batch, strict=True)]
        y, h = common.to_device([f.y for f in batch], device), common.to_device([f.h for f in batch], device)
        drawings = net.sample(prompts, y, h, seeds, args.ddim_steps, args.guidance)
        return zip(batch, prompts, drawings.cpu().numpy(), strict=True)

    def save(item: tuple[Frame, str, np.ndarray]) -> bool:
        frame, prompt, drawing = item
        if not usable(drawing):
            return False
        if args.source:
            common.write_png(path("labels", frame.name), frame.label)
        common.write_text(path("prompts", frame.name, ".txt"), prompt)
        image = common.resize_smooth(drawing.clip(0, 255).round().astype(np.uint8), (frame.x.shape[1], frame.x.shape[0]))
        common.write_png(path("images", frame.name), image)  # last: an image that exists marks a finished frame
        return True

    todo = [name for name in data.names if not path("images", name).exists()]
    drawn = (item for batch in batches(common.prefetch(read, todo, args.workers), args.batch) for item in draw(batch))
    rejected = len(todo) - sum(tqdm(common.prefetch(save, drawn, args.workers), args.out.name, len(todo), unit="image"))
    print(f"{rejected} blank or non-finite images were rejected; {net.captions_cut} captions were shortened to fit CLIP")
    if rejected == len(data.names):
        raise common.InputError("every image was blank or not finite; check 03's previews, or try --precision fp32")
    common.write_text(args.out / "classes.txt", "\n".join(classes))
    run.write(finished=True, rejected=rejected)
    made = Dataset(str(args.out))
    shown = map(read, common.spread(made.names))
    common.write_grid(args.out / "preview.png", [(f.x, common.colourise(f.y, classes), f.h, made.image(f.name)) for f in shown])


if __name__ == "__main__":
    main()

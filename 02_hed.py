#!/usr/bin/env python
"""Step 2: the sketches H = HED(X), with the network and weights that ControlNet uses.

images → OUT/edges/<name>.png (bright edges on black, at the image's size), OUT/preview.png

    python 02_hed.py --data acdc=data/acdc --out runs/edges_t
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    p = common.parser(__doc__)
    p.add_argument("--data", required=True, help="NAME[:SPLIT]=ROOT or a plain folder")
    p.add_argument("--hed", default="lllyasviel/Annotators", help="ControlNetHED.pth, or its hub id or folder (paper)")
    return p.parse_args(argv)


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(width if k else inputs, width, 3, padding=1) for k in range(depth))
        self.projection = nn.Conv2d(width, 1, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        for conv in self.convs:
            x = conv(x).relu_()
        return x, self.projection(x)


class HED(nn.Module):
    """VGG-16's five blocks, each with a side output. The names are those in ControlNetHED.pth."""

    def __init__(self, widths: Sequence[int] = (64, 128, 256, 512, 512)) -> None:
        super().__init__()
        self.norm = nn.Parameter(torch.zeros(1, 3, 1, 1))
        for b, sizes in enumerate(zip((3, *widths[:-1]), widths, (2, 2, 3, 3, 3), strict=True), 1):
            self.add_module(f"block{b}", Block(*sizes))

    def forward(self, rgb: Tensor) -> Tensor:
        """(B, 3, H, W) in 0..255 → edge probabilities (B, H, W): side logits are averaged before the sigmoid."""
        x, sides = rgb - self.norm, list[Tensor]()
        for block in self.children():
            x, side = block(F.max_pool2d(x, 2) if sides else x)
            sides.append(common.upsample(side.float(), rgb.shape[2:]))
        return torch.cat(sides, 1).mean(1).sigmoid()


def load(path: Path) -> HED:
    weights = torch.load(path, "cpu", weights_only=True)
    hed = HED([weights[f"block{b}.projection.weight"].shape[1] for b in range(1, 6)])
    hed.load_state_dict(weights)
    return hed


@torch.inference_mode()
def sketch(hed: HED, image: np.ndarray, file: Path, dtype: torch.dtype) -> np.ndarray:
    if min(image.shape[:2]) < 16:
        raise common.InputError(f"{file} is too small: HED needs 16 pixels a side")
    with common.autocast(hed.norm.device, dtype):
        edges = hed(common.to_device(image[None], hed.norm.device).movedim(3, 1))[0].cpu()
    if not edges.isfinite().all():
        raise common.InputError(f"HED's output on {file} is not finite; try --precision fp32")
    return (edges * 255).byte().numpy()


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    device, dtype = common.hardware(args.precision)
    data = common.Dataset(args.data)
    with common.reading(f"the HED weights {args.hed}"):
        file = common.model_file(args.hed, "ControlNetHED.pth")
        hed = common.place(load(file), device)
    run = common.Run(args, [data], "edges", data=data.fingerprint(), hed=common.digest(file))
    run.write()
    paths = {name: args.out / "edges" / f"{name}.png" for name in data.names}
    todo = [name for name in common.mine(data.names) if not paths[name].exists()]
    images = zip(todo, common.prefetch(data.image, todo, args.workers), strict=True)
    sketches = ((paths[name], sketch(hed, image, data.files[name], dtype)) for name, image in images)
    written = common.prefetch(lambda item: common.write_png(*item), sketches, args.workers)
    for _ in common.progress(written, args.out.name, len(todo)):
        pass
    common.barrier()
    if not common.RANK:
        rows = [(data.image(name), common.read_map(paths[name], None, 256)) for name in common.spread(data.names)]
        common.write_grid(args.out / "preview.png", rows)
    run.write(finished=True)


if __name__ == "__main__":
    common.launch(main)

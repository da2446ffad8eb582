#!/usr/bin/env python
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
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import common
from common import COUNT, IGNORE, Captioner, Conditions, Dataset, Size, UDAControlNet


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
    add(
        "--size",
        type=common.width_x_height,
        help="WxH to draw at; unset: as many pixels as 03 trained on, in each frame's own aspect ratio (ours)",
    )
    add("--solver", choices=["ddim", "dpm"], default="ddim", help="(paper); dpm is DPM-Solver++, for fewer steps")
    add("--ddim-steps", type=COUNT, default=common.DDIM_STEPS, help="of either solver (ours: ControlNet's demo)")
    add(
        "--guidance",
        type=common.AMOUNT,
        default=common.GUIDANCE,
        help="against the empty prompt; 1 is none (ours: ControlNet's demo)",
    )
    add(
        "--frames", type=COUNT, help="draw only so many frames, the same random ones for any --seed; unset: all (paper)"
    )
    add("--repeats", type=COUNT, default=1, help="drawings of each frame: NAME, NAME~1, NAME~2 and so on")
    add("--seed", type=int, default=0, help="with a frame's name, gives its noise and sub-domain")
    add("--sd", help="where the diffusion model is now, if it has moved since 03")
    add("--captioner", help="BLIP, by hub id or folder; unset: 03's")
    return p.parse_args(argv)


# ----------------------------------------------------------------------------------------------------------- The method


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


def fuse_labels(y_s: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Label fusion: E_seg has no channel for void, so there the condition takes M's prediction."""
    return np.where(y_s == IGNORE, prior, y_s)


def draw(net: UDAControlNet, captioner: Captioner, frame: Frame, subdomains: Sequence[str],
         args: argparse.Namespace) -> tuple[Frame, str, np.ndarray]:  # fmt: skip
    """Eq. 3 and 4. One at a time: a frame of the paper's size fills a GPU, and its result then depends on no other."""
    seed = common.seed_of(args.seed, frame.name)
    prompt = net.prompt(subdomains[seed % len(subdomains)], captioner([frame.x])[0], frame.label)
    y, h = (common.to_device(condition[None], net.unet.device) for condition in (frame.y, frame.h))
    return frame, prompt, net.sample([prompt], y, h, [seed], args.ddim_steps, args.guidance)[0].cpu().numpy()


def usable(drawing: np.ndarray) -> bool:
    """Not blank, and finite. Beside a real label, such an image would poison the training."""
    return bool(np.isfinite(drawing).all() and drawing[::2, ::2].clip(0, 255).std((0, 1), np.float64).max() >= 1)


# ---------------------------------------------------------------------------------------------------------------- Speed


class Upsampler(nn.ConvTranspose2d):
    """Doubling by nearest neighbours and then a 3×3 convolution, as one layer with 4/9 of the arithmetic."""

    def __init__(self, conv: Any) -> None:
        super().__init__(conv.in_channels, conv.out_channels, 4, stride=2, padding=1, device="meta")
        taps = F.avg_pool2d(conv.weight.flip(2, 3), 2, stride=1, padding=1, divisor_override=1)
        self.weight, self.bias = nn.Parameter(taps.transpose(0, 1).contiguous()), conv.bias


def fuse_upsamplers(net: UDAControlNet) -> None:
    for block in (*net.unet.up_blocks, *net.vae.decoder.up_blocks):
        if block.upsamplers and getattr(block.upsamplers[0], "use_conv", False):
            block.upsamplers[0] = Upsampler(block.upsamplers[0].conv)


def dpm_solver(ddim: Any) -> Any:
    """Second-order DPM-Solver++ at Karras's noise levels. With evenly spaced ones, few steps lose fine detail."""
    from diffusers import DPMSolverMultistepScheduler

    solver = DPMSolverMultistepScheduler.from_config(ddim.config, use_karras_sigmas=True)
    solver.index_for_timestep = lambda *_: 0  # of the first step; its own search fails if the second has the same τ
    return solver


# ------------------------------------------------------------------------------------------------------------- The loop


def load(args: argparse.Namespace, config: dict[str, Any], weights: dict[str, torch.Tensor]) -> UDAControlNet:
    net = UDAControlNet(args.sd or config["sd"], config["classes"], config.get("without", ()))
    if net.base != config["base"]:
        raise common.InputError(f"{args.controlnet} was not trained on {args.sd or config['sd']}")
    with common.reading(args.controlnet):
        net.tuned.load_state_dict(weights)  # the tuned decoder too
    fuse_upsamplers(net)
    if args.solver == "dpm":
        net.scheduler = dpm_solver(net.scheduler)
    return net.eval()


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    device, dtype = common.hardware(args.precision)
    data = Dataset(args.source).keep_labelled() if args.source else Dataset(args.target)
    conditions = Conditions(data, args.prior, args.edges)
    config, weights = common.load_model(args.controlnet, "final", "UDAControlNet")
    classes, words = tuple(config["classes"]), args.subdomains or config["subdomains"]
    if conditions.classes != classes:
        raise common.InputError(f"{args.prior} was made with other classes than {args.controlnet}")
    if unknown := set(words) - set(config["subdomains"]):
        raise common.InputError(f"{args.controlnet} knows {config['subdomains']}, not {sorted(unknown)}")
    picked = sorted(sorted(data.names, key=common.seed_of)[: args.frames])
    origins = {f"{name}~{k}" if k else name: name for name in picked for k in range(args.repeats)}
    if len(origins) < len(picked) * args.repeats:
        raise common.InputError(f"--repeats would give two drawings one name: {data.spec} has names that end in ~N")
    if args.source:
        data.expect(classes)
        data.survey(args.workers, labels=True)
    run = common.Run(
        args, [data], **{"source" if args.source else "target": data.fingerprint(labels=bool(args.source))},
        controlnet=common.model_digest(args.controlnet, "final"),
        sd=None, **conditions.fingerprints,
    )  # fmt: skip
    net = common.place(load(args, config, weights).to(dtype), device)
    del weights
    net.check(args.size or config["size"], args.ddim_steps)
    net.pick_attention(args.size or config["size"], dtype)
    captioner = Captioner(args.captioner or config["captioner"], device, dtype)
    run.write(training_size=data.size, lacks=data.lacks)

    def path(folder: str, name: str, suffix: str = ".png") -> Path:
        return args.out / folder / (name + suffix)

    def read(name: str) -> Frame:
        x = data.image(origins[name])
        prior, h = conditions.read(origins[name], x)
        label = data.label(origins[name], x) if args.source else prior
        size = args.size or drawing_size((x.shape[1], x.shape[0]), config["size"], net.grid)
        return Frame(
            name, x, label, common.resize_label(fuse_labels(label, prior), size), common.resize_smooth(h, size)
        )

    def save(item: tuple[Frame, str, np.ndarray]) -> bool:
        frame, prompt, drawing = item
        if not usable(drawing):
            return False
        if args.source:
            common.write_png(path("labels", frame.name), frame.label)
        common.write_text(path("prompts", frame.name, ".txt"), prompt)
        image = common.resize_smooth(
            drawing.clip(0, 255).round().astype(np.uint8), (frame.x.shape[1], frame.x.shape[0])
        )
        common.write_png(path("images", frame.name), image)  # last: an image that exists marks a finished frame
        return True

    todo = [name for name in common.mine([*origins]) if not path("images", name).exists()]
    drawn = (draw(net, captioner, frame, words, args) for frame in common.prefetch(read, todo, args.workers))
    saved = common.prefetch(save, drawn, args.workers)
    counts = [len(todo) - sum(common.progress(saved, args.out.name, len(todo))), net.captions_cut]
    rejected, cut = common.total(torch.tensor(counts, device=device)).tolist()
    common.say(f"{rejected} blank or non-finite images were rejected; {cut} captions were shortened to fit CLIP")
    if rejected == len(origins):
        raise common.InputError("every image was blank or not finite; check 03's previews, or try --precision fp32")
    if not common.RANK:
        common.write_text(args.out / "classes.txt", "\n".join(classes))
        shown = map(read, common.spread([name for name in origins if path("images", name).exists()]))
        rows = [
            (f.x, common.colourise(f.y, classes), f.h, np.array(common.decode(path("images", f.name)))) for f in shown
        ]
        common.write_grid(args.out / "preview.png", rows)
    run.write(finished=True, rejected=rejected)


if __name__ == "__main__":
    common.launch(main)

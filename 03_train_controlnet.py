#!/usr/bin/env python
"""Step 3: train UDAControlNet by Eq. 2, on target images alone.

target images + prior (01) + sketches (02) → OUT/init/, OUT/final/, OUT/previews/<step>.png

    python 03_train_controlnet.py --target acdc=data/acdc --prior runs/prior_t --edges runs/edges_t \\
        --out runs/controlnet

init/ and final/ hold the control branch, RCF and the tuned decoder; the rest is read from --sd again. A preview's
columns: image, prior, sketch, and a sample from fixed noise. Judge by those, not by the loss, which stays flat while
control sets in.
"""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import AMOUNT, COUNT, Captioner, Conditions, Dataset, InputError, Size, UDAControlNet

CACHE = ".resized-views"  # hidden, so that it binds no --out to a run that stopped at a bad frame


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    p = common.parser(__doc__)
    add = p.add_argument
    add("--target", nargs="+", required=True, help="NAME[:SPLIT]=ROOT or plain folders, pooled; no label is read")
    add("--prior", type=Path, nargs="+", required=True, help="01's --out for each target, in the same order")
    add("--edges", type=Path, nargs="+", required=True, help="02's --out, likewise")
    add("--sd", default="stable-diffusion-v1-5/stable-diffusion-v1-5", help="hub id or folder (ours: ControlNet's)")
    add(
        "--captioner", default="Salesforce/blip-image-captioning-base", help="BLIP, by hub id or folder (variant: ours)"
    )
    add(
        "--subdomains",
        nargs="+",
        metavar="[FOLDER=]WORD",
        help="the prompts' weather: one WORD for all, or one for each folder or target; unset: the dataset's own",
    )
    add("--size", type=common.width_x_height, default="1344x768", help="of the resized view and the crop (paper)")
    common.training_flags(p, steps=20000, why="ours: the paper says only 160 hours", save_every=500)
    add("--batch", type=COUNT, default=4, help="views in one pass, resized and cropped in turn (paper)")
    add("--accumulate", type=COUNT, default=4, help="passes in one step, over all processes (paper)")
    add("--lr", type=AMOUNT, default=1e-5, help="of the control branch and RCF (paper)")
    add("--decoder-lr", type=AMOUNT, default=5e-6, help="of the UNet's decoder (paper)")
    add("--weight-decay", type=AMOUNT, default=0.01, help="(ControlNet)")
    add("--decay", type=common.SHARE, default=0, help="the rates fall to zero over this last share of the steps (ours)")
    add("--prompt-dropout", type=common.SHARE, default=0.01, help="(paper)")
    add(
        "--without",
        nargs="+",
        default=[],
        choices=["sketch", "rcf", "resized", "cropped", "label-prompt"],
        help="ablations, which 04 follows: without rcf is a plain sum, and without either view is single-scale",
    )
    add(
        "--init-epochs",
        type=AMOUNT,
        default=2,
        help="when init/ is saved; an epoch is both views of each image (paper)",
    )
    add(
        "--checkpointing",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="recompute activations to save memory (ControlNet)",
    )
    add("--preview-every", type=COUNT, default=500, help="steps between previews")
    add("--preview-steps", type=COUNT, default=common.DDIM_STEPS, help="DDIM steps of a preview")
    add("--preview-guidance", type=AMOUNT, default=common.GUIDANCE, help="guidance of a preview")
    args = p.parse_args(argv)
    if not len(args.target) == len(args.prior) == len(args.edges):
        p.error("each --target needs its own --prior and --edges")
    if {"resized", "cropped"} <= set(args.without):
        p.error("--without resized cropped leaves no view to train on")
    return args


# ------------------------------------------------------------------------------------------------ Multi-scale batches


class Frame(NamedTuple):
    data: Dataset
    conditions: Conditions
    name: str
    subdomain: str


class View(NamedTuple):
    subdomain: str
    cropped: bool
    x: np.ndarray  # image (H, W, 3)
    y: np.ndarray  # prior (H, W)
    h: np.ndarray  # sketch (H, W)
    seed: int  # of its time step and noise, in whichever pass or process it lands
    caption: str = ""  # this and the next are added by `describe`
    posterior: Tensor = torch.empty(0)  # the VAE's mean and log variance of z^0


def views(frame: Frame, size: Size, seed: int) -> tuple[View, View]:
    """The whole frame resized to `size`, and a random crop of that size at full resolution."""
    x, rng = frame.data.image(frame.name), np.random.default_rng(seed)
    y, h = frame.conditions.read(frame.name, x)

    def at(size: Size) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return common.resize_smooth(x, size), common.resize_label(y, size), common.resize_smooth(h, size)

    grow = max(1, size[0] / x.shape[1], size[1] / x.shape[0])  # a frame smaller than the crop is enlarged
    full = round(x.shape[1] * grow), round(x.shape[0] * grow)
    left, top = (rng.integers(n - side + 1) for n, side in zip(full, size, strict=True))
    whole = at(size)
    x, y, h = (array[top : top + size[1], left : left + size[0]] for array in at(full))
    seeds = rng.integers(2**62, size=2).tolist()
    return View(frame.subdomain, False, *whole, seeds[0]), View(frame.subdomain, True, x, y, h, seeds[1])


def subdomains(data: Dataset, flag: Sequence[str] | None) -> dict[str, str]:
    """The prompt word of each frame."""
    if not flag:
        return {name: data.subdomain(name) for name in data.names}
    if len(flag) == 1 and "=" not in flag[0]:
        return dict.fromkeys(data.names, flag[0])
    words, found = {item.partition("=")[0]: item.rpartition("=")[2] for item in flag}, {}
    for name in data.names:
        matches = [
            words[folder] for folder in (data.name, *name.split("/")[:-1], data.subdomain(name)) if folder in words
        ]
        if not matches:
            raise InputError(
                f"--subdomains has no word for {data.files[name]}; give FOLDER=WORD for one of its folders"
            )
        found[name] = matches[0]
    return found


def stack(batch: Sequence[View], field: str, device: torch.device) -> Tensor:
    return common.to_device(np.stack([getattr(view, field) for view in batch]), device)


@torch.no_grad()
def describe(net: UDAControlNet, captioner: Captioner, batch: Sequence[View], at_once: int) -> list[View]:
    """Adds what the frozen networks make of each image."""
    if not batch:
        return []
    pixels = (stack(batch, "x", net.vae.device).movedim(3, 1) / 127.5 - 1).to(net.vae.dtype)
    posteriors = [row for part in pixels.split(at_once) for row in net.vae.encode(part).latent_dist.parameters]
    captions = captioner([view.x for view in batch])
    return [v._replace(caption=c, posterior=p) for v, c, p in zip(batch, captions, posteriors, strict=True)]


class Resized:
    """A resized view never changes, so it is described once. That is kept in OUT/CACHE until the run ends."""

    def __init__(self, frames: Sequence[Frame], run: common.Run) -> None:
        self.frames, self.args = frames, run.args
        self.folder = run.out / CACHE / f"{common.seed_of(run.record['identity']):x}"

    def fill(self, net: UDAControlNet, captioner: Captioner) -> None:
        """This also finds bad files before training starts. The chunks are the same for any number of processes."""
        args, count = self.args, len(self.frames)
        chunks = common.mine([range(i, min(i + args.batch, count)) for i in range(0, count, args.batch)])
        chunks = [chunk for chunk in chunks if not all((self.folder / f"{i}.pt").exists() for i in chunk)]
        read = common.prefetch(lambda c: [views(self.frames[i], args.size, 0)[0] for i in c], chunks, args.workers)
        for chunk, batch in zip(common.progress(chunks, "resized views", len(chunks)), read, strict=True):
            for i, view in zip(chunk, describe(net, captioner, batch, args.batch), strict=True):
                net.prompt(view.subdomain, "", view.y)  # refuses class names that CLIP has no room for
                with common.atomic(self.folder / f"{i}.pt", sync=True) as partial:
                    torch.save({"caption": view.caption, "posterior": view.posterior.cpu().clone()}, partial)
        common.barrier()

    def views(self, i: int, seed: int) -> tuple[View, View]:
        whole, crop = views(self.frames[i], self.args.size, seed)
        with common.reading(file := self.folder / f"{i}.pt"):
            return whole._replace(**torch.load(file, weights_only=True)), crop


# ---------------------------------------------------------------------------------------------------------- The method


def diffusion_loss(net: UDAControlNet, batch: Sequence[View], prompts: Sequence[str]) -> Tensor:
    """Eq. 2."""
    device = net.unet.device
    rngs = [torch.Generator(device).manual_seed(view.seed) for view in batch]

    def normal(like: Tensor) -> Tensor:
        return torch.stack([torch.randn(like.shape[1:], generator=rng, device=device) for rng in rngs])

    mean, log_variance = torch.stack([v.posterior.to(device, non_blocking=True) for v in batch]).float().chunk(2, 1)
    std = (log_variance.clamp(-30, 20) / 2).exp()  # diffusers' bounds
    z_0 = (mean + std * normal(mean)) * net.vae.config.scaling_factor  # (B, 4, H/8, W/8)
    c_p, c_f = net.embed(prompts), net.rcf(stack(batch, "y", device), stack(batch, "h", device))
    T = net.scheduler.config.num_train_timesteps
    tau = torch.stack([torch.randint(T, (), generator=rng, device=device) for rng in rngs])
    epsilon = normal(z_0)
    z_tau = net.scheduler.add_noise(z_0, epsilon, tau)
    if net.scheduler.config.prediction_type == "v_prediction":
        epsilon = net.scheduler.get_velocity(z_0, epsilon, tau)
    return F.mse_loss(net(z_tau, tau, c_p, c_f), epsilon)


# ------------------------------------------------------------------------------------------------------------ The loop


def preview(net: UDAControlNet, batch: list[View], args: argparse.Namespace) -> list[list[np.ndarray]]:
    rows, prompts = [], [net.prompt(view.subdomain, view.caption, view.y) for view in batch]
    for seed, (view, prompt) in enumerate(zip(batch, prompts, strict=True)):
        y, h = (stack([view], field, net.unet.device) for field in "yh")
        sample = net.sample([prompt], y, h, [seed], args.preview_steps, args.preview_guidance)[0]
        rows.append([view.x, common.colourise(view.y, net.classes), view.h, sample.clamp(0, 255).byte().cpu().numpy()])
    common.write_text(args.out / "previews" / "prompts.txt", "\n".join(prompts))
    return rows


def train(run: common.Run, net: UDAControlNet, frames: Sequence[Frame], config: dict[str, Any], dtype: torch.dtype,
          scaler: torch.GradScaler) -> None:  # fmt: skip
    args, device = run.args, net.unet.device
    per_step, groups = args.batch * args.accumulate, [{"params": m.parameters()} for m in (net.control, net.decoder)]
    optimiser = torch.optim.AdamW(groups, weight_decay=args.weight_decay, fused=True)
    run.resume({"model": net.tuned, "optimiser": optimiser, "scaler": scaler})
    if run.start == args.steps:
        return
    captioner, resized = Captioner(args.captioner, device, dtype), Resized(frames, run)
    resized.fill(net, captioner)
    shown = [resized.views(i, 0)[0] for i in common.spread(range(len(frames)))]

    kinds = [k for k, kind in enumerate(("resized", "cropped")) if kind not in args.without]
    n = len(kinds)  # views of each frame

    def load(_: int, rng: np.random.Generator) -> list[View]:
        """This process's views of one step. Both views of a frame are in it, unless the count is odd."""
        count = per_step // n + 1
        picked, seeds = rng.choice(len(frames), count, count > len(frames)), rng.integers(2**62, size=count)
        wanted = common.mine(np.arange(per_step) + rng.integers(1 + per_step % n))
        pairs = {i: resized.views(picked[i], seeds[i]) for i in set(wanted // n)}
        return [pairs[v // n][kinds[v % n]] for v in wanted]

    init_step = min(max(round(args.init_epochs * n * len(frames) / per_step), 1), args.steps)
    for t, batch, rng in run.steps(load):
        # All crops are described before the passes, which then never wait for the host.
        crops = iter(describe(net, captioner, [view for view in batch if view.cropped], args.batch))
        batch = [next(crops) if view.cropped else view for view in batch]
        dropped = common.mine(rng.random(per_step)) < args.prompt_dropout
        prompts = [
            "" if drop else net.prompt(v.subdomain, v.caption, v.y) for v, drop in zip(batch, dropped, strict=True)
        ]
        for group, rate in zip(optimiser.param_groups, (args.lr, args.decoder_lr), strict=True):
            group["lr"] = rate * common.decay(t, args)
        total = torch.zeros((), device=device)
        for i in range(0, len(batch), args.batch):
            part = slice(i, i + args.batch)
            with common.autocast(device, dtype):
                loss = diffusion_loss(net, batch[part], prompts[part]) * len(batch[part]) / len(batch)
            scaler.scale(loss).backward()
            total += loss.detach()
        run.update(scaler, optimiser)
        run.log(t + 1, {"diffusion": total}, now=t + 1 == init_step)
        if t + 1 == init_step:
            common.save_model(args.out / "init", "UDAControlNet", config, net.tuned.state_dict())
        if run.due(t + 1, args.preview_every) and not common.RANK:
            with common.autocast(device, dtype):
                run.show(t + 1, f"previews/{t + 1:06}.png", preview(net, shown, args))
        if run.due(t + 1, args.save_every) or t + 1 == init_step:  # so that no resume rewrites init/
            run.save(t + 1)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    device, dtype, scaler = common.start_training(args)
    if args.batch * args.accumulate % common.WORLD:
        raise InputError(f"--batch × --accumulate is global, so it must be a multiple of the {common.WORLD} processes")
    targets = [Dataset(spec) for spec in args.target]
    conditions = [Conditions(*three) for three in zip(targets, args.prior, args.edges, strict=True)]
    if len({c.classes for c in conditions}) > 1:
        raise InputError("the --prior folders were made with different classes")
    frames = [Frame(data, c, name, word) for data, c in zip(targets, conditions, strict=True)
              for name, word in subdomains(data, args.subdomains).items()]  # fmt: skip
    words, classes = sorted({frame.subdomain for frame in frames}), conditions[0].classes
    common.say("sub-domains:", ", ".join(words))
    args.sd, args.captioner = common.model_name(args.sd), common.model_name(args.captioner)
    inputs = {flag: " + ".join(c.fingerprints[flag] for c in conditions) for flag in ("prior", "edges")}
    run = common.Run(args, targets, target=" + ".join(data.fingerprint() for data in targets), **inputs)

    net = common.place(UDAControlNet(args.sd, classes, args.without), device)
    net.check(args.size, args.preview_steps)
    net.pick_attention(args.size, dtype)
    for frozen in (net.vae, net.clip):
        torch.nn.Module.to(frozen, dtype)  # what is trained stays fp32
    if args.checkpointing:
        net.unet.enable_gradient_checkpointing()
        net.controlnet.enable_gradient_checkpointing()
    config = {"sd": args.sd, "captioner": args.captioner, "classes": classes, "size": args.size, "subdomains": words,
              "base": net.base, "without": args.without}  # fmt: skip
    train(run, net, frames, config, dtype, scaler)
    common.save_model(args.out / "final", "UDAControlNet", config, net.tuned.state_dict())
    common.say(f"{net.captions_cut} captions were shortened to fit CLIP")
    run.write(finished=True, subdomains=words)
    if not common.RANK:
        shutil.rmtree(args.out / CACHE, ignore_errors=True)


if __name__ == "__main__":
    common.launch(main)

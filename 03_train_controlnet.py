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
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import AMOUNT, COUNT, Conditions, Dataset, InputError, Size, UDAControlNet


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    p = common.parser(__doc__)
    add = p.add_argument
    add("--target", required=True, help="NAME[:SPLIT]=ROOT or a plain folder; its labels are never read")
    add("--prior", type=Path, required=True, help="01's --out for the target")
    add("--edges", type=Path, required=True, help="02's --out for the target")
    add("--sd", default="stable-diffusion-v1-5/stable-diffusion-v1-5", help="hub id or folder (ours: ControlNet's)")
    add(
        "--captioner", default="Salesforce/blip-image-captioning-base", help="BLIP, by hub id or folder (variant: ours)"
    )
    add(
        "--subdomains",
        nargs="+",
        metavar="[FOLDER=]WORD",
        help="the prompts' weather: one WORD for all images, or one for each folder; unset: the dataset's own",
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
    add("--preview-steps", type=COUNT, default=20, help="DDIM steps of a preview")
    add("--preview-guidance", type=AMOUNT, default=9, help="guidance of a preview")
    return p.parse_args(argv)


# ------------------------------------------------------------------------------------------------ Multi-scale batches


class View(NamedTuple):
    name: str
    cropped: bool
    x: np.ndarray  # image (H, W, 3)
    y: np.ndarray  # prior (H, W)
    h: np.ndarray  # sketch (H, W)
    seed: int  # of its time step and noise, in whichever pass or process it lands


def views(data: Dataset, conditions: Conditions, name: str, size: Size, seed: int) -> tuple[View, View]:
    """The whole frame resized to `size`, and a random crop of that size at full resolution."""
    x, rng = data.image(name), np.random.default_rng(seed)
    y, h = conditions.read(name, x)

    def at(size: Size) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return common.resize_smooth(x, size), common.resize_label(y, size), common.resize_smooth(h, size)

    grow = max(1, size[0] / x.shape[1], size[1] / x.shape[0])  # a frame smaller than the crop is enlarged
    full = round(x.shape[1] * grow), round(x.shape[0] * grow)
    left, top = (rng.integers(n - side + 1) for n, side in zip(full, size, strict=True))
    whole = at(size)
    x, y, h = (array[top : top + size[1], left : left + size[0]] for array in at(full))
    return View(name, False, *whole, int(rng.integers(2**62))), View(name, True, x, y, h, int(rng.integers(2**62)))


def subdomains(data: Dataset, flag: Sequence[str] | None) -> dict[str, str]:
    """The prompt word of each frame."""
    if not flag:
        return {name: data.subdomain(name) for name in data.names}
    if len(flag) == 1 and "=" not in flag[0]:
        return dict.fromkeys(data.names, flag[0])
    words, found = {item.partition("=")[0]: item.rpartition("=")[2] for item in flag}, {}
    for name in data.names:
        matches = [words[folder] for folder in (*name.split("/")[:-1], data.subdomain(name)) if folder in words]
        if not matches:
            raise InputError(
                f"--subdomains has no word for {data.files[name]}; give FOLDER=WORD for one of its folders"
            )
        found[name] = matches[0]
    return found


def stack(batch: Sequence[View], device: torch.device) -> list[Tensor]:
    return [common.to_device(np.stack([getattr(view, field) for view in batch]), device) for field in "xyh"]


# ---------------------------------------------------------------------------------------------------------- The method


def diffusion_loss(net: UDAControlNet, batch: Sequence[View], prompts: Sequence[str]) -> Tensor:
    """Eq. 2."""
    x, y, h = stack(batch, net.unet.device)  # (B, H, W, 3), (B, H, W), (B, H, W)
    rngs = [torch.Generator(x.device).manual_seed(view.seed) for view in batch]
    with torch.no_grad():
        pixels = (x.movedim(3, 1) / 127.5 - 1).to(net.vae.dtype)
        z_0 = net.vae.encode(pixels).latent_dist.sample(rngs).float() * net.vae.config.scaling_factor
        c_p = net.embed(prompts)
    T = net.scheduler.config.num_train_timesteps
    tau = torch.stack([torch.randint(T, (), generator=rng, device=x.device) for rng in rngs])
    epsilon = torch.stack([torch.randn(z_0.shape[1:], generator=rng, device=x.device) for rng in rngs])
    z_tau = net.scheduler.add_noise(z_0, epsilon, tau)
    if net.scheduler.config.prediction_type == "v_prediction":
        epsilon = net.scheduler.get_velocity(z_0, epsilon, tau)
    return F.mse_loss(net(z_tau, tau, c_p, net.rcf(y, h)), epsilon)


def preview(
    net: UDAControlNet, batch: list[View], prompts: list[str], args: argparse.Namespace
) -> list[list[np.ndarray]]:
    rows = []
    for seed, (view, prompt) in enumerate(zip(batch, prompts, strict=True)):
        _, y, h = stack([view], net.unet.device)
        sample = net.sample([prompt], y, h, [seed], args.preview_steps, args.preview_guidance)[0]
        rows.append([view.x, common.colourise(view.y, net.classes), view.h, sample.clamp(0, 255).byte().cpu().numpy()])
    common.write_text(args.out / "previews" / "prompts.txt", "\n".join(prompts))
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    device, dtype, scaler = common.start_training(args)
    data = Dataset(args.target)
    conditions, words = Conditions(data, args.prior, args.edges), subdomains(data, args.subdomains)
    args.sd, args.captioner = common.model_name(args.sd), common.model_name(args.captioner)
    config = {"sd": args.sd, "captioner": args.captioner, "classes": conditions.classes, "size": args.size,
              "subdomains": sorted(set(words.values()))}  # fmt: skip
    common.say("sub-domains:", ", ".join(config["subdomains"]))
    per_step = args.batch * args.accumulate
    if per_step % common.WORLD:
        raise InputError(f"--batch × --accumulate is global, so it must be a multiple of the {common.WORLD} processes")
    run = common.Run(args, [data], target=data.fingerprint(), **conditions.fingerprints)

    net = common.place(UDAControlNet(args.sd, conditions.classes), device)
    net.check(args.size, args.preview_steps)
    config["base"] = net.base
    for frozen in (net.vae, net.clip):
        torch.nn.Module.to(frozen, dtype)  # what is trained stays fp32
    if args.checkpointing:
        net.unet.enable_gradient_checkpointing()
        net.controlnet.enable_gradient_checkpointing()
    captioner = common.Captioner(args.captioner, device, dtype)
    rates = args.lr, args.decoder_lr
    groups = [{"params": net.control.parameters()}, {"params": net.decoder.parameters()}]
    optimiser = torch.optim.AdamW(groups, weight_decay=args.weight_decay, fused=True)
    run.resume({"model": net.tuned, "optimiser": optimiser, "scaler": scaler})

    # A resized view never changes, so it is captioned once. This pass also finds bad files before training starts.
    def resized(name: str) -> View:
        return views(data, conditions, name, args.size, 0)[0]

    whole_captions = {}
    wholes = iter(common.progress(common.prefetch(resized, data.names, args.workers), "captions", len(data.names)))
    while chunk := list(islice(wholes, per_step)):
        for view, caption in zip(chunk, captioner([view.x for view in chunk]), strict=True):
            whole_captions[view.name] = caption
            net.prompt(words[view.name], "", view.y)  # refuses class names that CLIP has no room for
    shown = [resized(name) for name in common.spread(data.names)]
    shown_prompts = [net.prompt(words[view.name], whole_captions[view.name], view.y) for view in shown]

    def load(_: int, rng: np.random.Generator) -> list[View]:
        """This process's views of one step. Both views of a frame are in it, unless the count is odd."""
        frames = per_step // 2 + 1
        picked, seeds = rng.choice(len(data.names), frames, frames > len(data.names)), rng.integers(2**62, size=frames)
        wanted = common.mine(np.arange(per_step) + rng.integers(1 + per_step % 2))
        pairs = {i: views(data, conditions, data.names[picked[i]], args.size, seeds[i]) for i in set(wanted // 2)}
        return [pairs[v // 2][v % 2] for v in wanted]

    init_step = min(max(round(args.init_epochs * 2 * len(data.names) / per_step), 1), args.steps)
    for t, batch, rng in run.steps(load):
        crops = [view.x for view in batch if view.cropped]
        crop_captions = iter(captioner(crops) if crops else ())  # before the passes, which then never wait for the host
        captions = [next(crop_captions) if view.cropped else whole_captions[view.name] for view in batch]
        prompts = [net.prompt(words[view.name], caption, view.y) for view, caption in zip(batch, captions, strict=True)]
        prompts = [
            "" if u < args.prompt_dropout else p
            for u, p in zip(common.mine(rng.random(per_step)), prompts, strict=True)
        ]
        for group, rate in zip(optimiser.param_groups, rates, strict=True):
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
                run.show(t + 1, f"previews/{t + 1:06}.png", preview(net, shown, shown_prompts, args))
        if run.due(t + 1, args.save_every) or t + 1 == init_step:  # so that no resume rewrites init/
            run.save(t + 1)
    common.save_model(args.out / "final", "UDAControlNet", config, net.tuned.state_dict())
    common.say(f"{net.captions_cut} captions were shortened to fit CLIP")
    run.write(finished=True, subdomains=config["subdomains"])


if __name__ == "__main__":
    common.launch(main)

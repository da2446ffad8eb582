#!/usr/bin/env python
"""Step 5: train MIC, and refine it on generated data with L^UDA = L^base + Eq. 5.

labelled source [+ target images] [+ folders from 04] → OUT/model/, OUT/preview.png

    S=cityscapes=data/cityscapes T=acdc=data/acdc
    python 05_refine_mic.py --source $S --out runs/source_only
    python 05_refine_mic.py --source $S --target $T --out runs/mic
    python 05_refine_mic.py --init runs/mic --source $S --target $T --pseudo-source runs/s2t \\
        --pseudo-target runs/t_final runs/t_init --out runs/controluda

The preview's columns: source, its label and prediction; target and its prediction; generated image and ŷ_s.
"""

import argparse
import copy
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import AMOUNT, COUNT, IGNORE, SHARE, Backbone, Crops, Dataset, Segmentor, mine, segmentation_loss, total

# ImageNet knows things, not stuff: MIC's ten classes, then their names in CamVid and among the 7.
THINGS = ("traffic light", "traffic sign", "person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle",
          "sign", "pedestrian", "bicyclist", "human", "vehicle")  # fmt: skip
CROP = 512  # without HRDA
# MIC's remaining constants.
FD_CELL_SHARE = 0.75  # of a feature cell, that one thing class must fill
JITTER_CHANCE, BLUR_CHANCE, LEAST_SIGMA = 0.8, 0.5, 0.15
DINOV2 = {"lr": common.DINOV2_LR, "fd_weight": 0}  # its own defaults. The feature distance hurts it (VFM-UDA)
TRUSTED, MARGIN = 0, 1  # regions of a target crop; its padding is IGNORE
Terms = dict[str, Tensor]
Batch = dict[str, tuple[np.ndarray, np.ndarray]]  # domain → images (B, H, W, 3), labels or regions (B, H, W)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    p = common.parser(__doc__)
    add = p.add_argument
    add("--source", required=True, help="labelled dataset: NAME[:SPLIT]=ROOT or a plain folder")
    add("--target", nargs="+", default=[], help="unlabelled datasets, pooled; without one there is no self-training")
    add("--pseudo-source", nargs="+", default=[], help="runs of 04 on the source, or of adas_mtdt.py, for Eq. 5")
    add("--pseudo-target", nargs="+", default=[], help="folders drawn from the target prior; they join the target")
    common.segmentor_flags(p, backbone=f"{common.MIT} (MIC)", crop=f"{CROP} (DAFormer)")
    add(
        "--setting",
        choices=["acdc", "gta"],
        default="acdc",
        help="MIC's two recipes. acdc masks source and target; gta masks jittered targets and distrusts their margins",
    )
    common.training_flags(p, steps=40000, why="MIC; for refinement, ours", save_every=1000)
    add("--batch", type=COUNT, default=2, help="images from each domain, over all processes (MIC)")
    add("--lr", type=AMOUNT, default=6e-5, help="of the backbone (paper; for DINOv2 see below)")
    add("--head-lr-factor", type=AMOUNT, default=10, help="(MIC)")
    add("--weight-decay", type=AMOUNT, default=0.01, help="(MIC)")
    add("--warmup", type=SHARE, default=1500 / 40000, help="share of the steps (MIC)")
    add("--rcs-temperature", type=AMOUNT, default=0.01, help="of rare class sampling; 0 draws uniformly (MIC)")
    add("--fd-weight", type=AMOUNT, default=0.005, help="of the ImageNet feature distance (MIC)")
    add("--fd-classes", nargs="+", help="class names; unset: MIC's thing classes, where the source has them")
    add("--alpha", type=SHARE, default=0.999, help="the teacher's momentum (MIC)")
    add("--tau", type=SHARE, default=0.968, help="confidence that counts towards the pseudo weight q (MIC)")
    add("--jitter", type=SHARE, default=0.2, help="strength of the colour jitter (MIC)")
    add("--mask-ratio", type=SHARE, default=0.7, help="(MIC)")
    add("--mask-blocks", type=COUNT, default=16, help="along a crop's side: 64 px at crop 1024 (MIC)")
    add(
        "--lambda",
        dest="lam",
        type=AMOUNT,
        default=0.968,
        help="Eq. 5 drops a label contradicted with this confidence; above 1 it drops none (ours: MIC's threshold)",
    )
    args = common.parse_for_backbone(p, argv, DINOV2)
    if args.pseudo_target and not args.target:
        p.error("--pseudo-target joins the target set, so it needs --target")
    return args


# ---------------------------------------------------------------------------------------------------------------- Data


class TargetCrops(Crops):
    """Comes with a map of regions in place of labels. In MIC's GTA setting, the target's margins are not trusted."""

    def __init__(self, datasets: Sequence[Dataset], args: argparse.Namespace) -> None:
        super().__init__(datasets, args, labels=False)
        self.margins = args.setting == "gta"

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        image, region = super().read(index)
        if self.margins:  # Cityscapes' rectification border and bonnet, given for 2048×1024
            h, w = region.shape
            top, bottom, side = round(30 * h / 1024), round(240 * h / 1024), round(30 * w / 2048)
            region[:] = MARGIN
            region[top : h - bottom, side : w - side] = TRUSTED
        return image, region


# -------------------------------------------------------------------------------------- Augmentation, on the device


def uniform(rng: np.random.Generator, like: Tensor, *shape: int) -> Tensor:
    """U(0, 1) of shape (B, *shape). Drawn for the global batch, so the number of processes does not matter."""
    return common.to_device(mine(rng.random((len(like) * common.WORLD, *shape), np.float32)), like.device)


def scale_saturation(x: Tensor, factor: Tensor) -> Tensor:
    """HSV saturation × factor, at most 1. Hue and value stay, so each channel moves away from the largest."""
    value = x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)
    return value - (value - x) * torch.minimum(factor, value / chroma.clamp(min=1e-8))


def shift_hue(x: Tensor, turns: Tensor) -> Tensor:
    (r, g, b), value = x.split(1, 1), x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)
    sixths = torch.where(value == r, g - b, torch.where(value == g, b - r + 2 * chroma, r - g + 4 * chroma))
    k = (sixths / chroma.clamp(min=1e-8) + 6 * turns + torch.arange(5, 0, -2, device=x.device).view(3, 1, 1)) % 6
    return value - chroma * torch.minimum(k, 4 - k).clamp(0, 1)


def jitter(x: Tensor, u: Tensor, order: Sequence[int]) -> Tensor:
    """kornia 0.5's ColorJitter, which is not torchvision's. x: RGB in 0..1; u: (4, B, 1, 1, 1) around 0."""
    changes = (torch.add, lambda x, u: x * (1 + u), lambda x, u: scale_saturation(x, 1 + u), shift_hue)
    for i in order:
        x = changes[i](x, u[i]).clamp(0, 1)
    return x


def blur(x: Tensor, sigma: Tensor) -> Tensor:
    """Gaussian, one σ ≤ 1.15 per image: 9 taps each way hold all but 1e-4 of MIC's 103×103 kernel."""
    taps = (-0.5 * (torch.arange(-4, 5, device=x.device).view(9, 1, 1, 1, 1) / sigma) ** 2).softmax(0)
    size, x = x.shape, F.pad(x, (4, 4, 4, 4), "reflect")
    for axis in (2, 3):
        summed = x.narrow(axis, 0, size[axis]) * taps[0]
        for i in range(1, 9):
            summed.addcmul_(x.narrow(axis, i, size[axis]), taps[i])
        x = summed
    return x


def augment(x: Tensor, strength: float, rng: np.random.Generator) -> Tensor:
    """x: RGB in 0..255. Both coins are tossed once for the batch; strengths are drawn per image."""
    u = uniform(rng, x, 5, 1, 1, 1).transpose(0, 1)
    if rng.random() < JITTER_CHANCE:
        x = jitter(x.contiguous() / 255, (2 * u[:4] - 1) * strength, rng.permutation(4).tolist()) * 255
    return blur(x, LEAST_SIGMA + u[4]) if rng.random() < BLUR_CHANCE else x


def class_mix_mask(y: Tensor, rng: np.random.Generator) -> Tensor:
    """(B, H, W) bool. Each image draws half, rounded up, of the values in the whole batch, void among them."""
    present = total(y.new_zeros(256).index_fill_(0, y.flatten(), 1)) > 0
    rank = (uniform(rng, y, 256) - 2 * present).argsort(1).argsort(1)  # present values first
    return (rank < (present.sum() + 1) // 2).gather(1, y.flatten(1)).view_as(y)


def mask_blocks(x: Tensor, blocks: int, ratio: float, rng: np.random.Generator) -> Tensor:
    kept = uniform(rng, x, 1, blocks, blocks) > ratio
    return x * F.interpolate(kept.float(), x.shape[2:])


# ---------------------------------------------------------------------------------------------------------- The method


def feature_distance(student: Tensor, imagenet: Tensor, y: Tensor, things: Tensor) -> Tensor:
    """Mean L2 distance over the cells that one thing class mostly fills; 0 if there are none."""
    n, _, h, w = student.shape
    cells = y.view(n, h, y.shape[1] // h, w, -1).transpose(2, 3).flatten(3)  # (B, h, w, pixels of a cell)
    pixels = cells.new_zeros(n, h, w, 256).scatter_add_(3, cells, cells.new_ones(()).expand_as(cells))
    mask = (pixels.index_select(3, things) >= FD_CELL_SHARE * cells.shape[3]).any(3)
    count = total(mask.sum()).clamp(min=1) / common.WORLD
    return ((student.float() - imagenet.float()).norm(dim=1) * mask).sum() / count


def pseudo_label(logits: Tensor, region: Tensor, tau: float) -> tuple[Tensor, Tensor, Tensor]:
    """The teacher's labels, their weights, and q: the share of confident pixels, one number for the batch."""
    confidence, y_hat = logits.softmax(1).max(1)
    q = total(((confidence >= tau) & (region != IGNORE)).sum()) / total((region != IGNORE).sum())
    return y_hat, q * (region == TRUSTED), q


def select_labels(logits: Tensor, y_s: Tensor, lam: float) -> Tensor:
    """ŷ_s of Eq. 5: a label stays unless M contradicts it with confidence λ or more, which means false generation."""
    confidence, y_pred = logits.detach().softmax(1).max(1)
    return torch.where((y_pred == y_s) | (confidence < lam), y_s, IGNORE)


@torch.no_grad()
def update_teacher(teacher: nn.Module, student: nn.Module, t: int, alpha: float) -> None:
    """Parameters only. At t = 0 this is a copy."""
    torch._foreach_lerp_([*teacher.parameters()], [*student.parameters()], 1 - min(1 - 1 / (t + 1), alpha))


def losses(
    args: argparse.Namespace, M: Segmentor, teacher: Segmentor | None, imagenet: Backbone | None, things: Tensor,
    batch: Batch, rng: np.random.Generator,
) -> Iterator[tuple[Terms, Terms]]:  # fmt: skip
    """One step, as (losses, statistics) for each pass. The caller back-propagates a pass before the next is built."""

    def tensors(domain: str) -> tuple[Tensor, Tensor]:
        x, y = (common.to_device(array, things.device) for array in batch[domain])
        return x.movedim(3, 1).float(), y.long()

    # Fresh pseudo labels, for real and generated target images alike. They come first, while no gradient takes memory.
    if teacher:
        x_t, region = tensors("target")
        y_t, w_t, q = pseudo_label(teacher(M.normalise(x_t)).logits, region, args.tau)

    # Source, with the feature distance in the same graph.
    x_s, y_s = tensors("source")
    prediction = M(x := M.normalise(x_s), M.corner(rng))
    terms = {"source": segmentation_loss(prediction, y_s)}
    if imagenet:
        terms["fd"] = args.fd_weight * feature_distance(prediction.features, imagenet(M.context(x))[-1], y_s, things)
    yield terms, {}

    # Eq. 5, on images drawn from source labels.
    if "s2t" in batch:
        x_s2t, y = tensors("s2t")
        prediction = M(M.normalise(x_s2t), M.corner(rng))
        y_hat_s = select_labels(prediction.logits, y, args.lam)
        yield {"s2t": segmentation_loss(prediction, y_hat_s)}, {"kept": common.kept_share(y_hat_s, y)}

    if teacher is None:
        return
    del prediction

    # ClassMix: half of the source's classes pasted on the target.
    pasted = class_mix_mask(y_s, rng)
    x = M.normalise(augment(torch.where(pasted[:, None], x_s, x_t), args.jitter, rng))
    y, w = torch.where(pasted, y_s, y_t), torch.where(pasted, 1, w_t)
    yield {"mix": segmentation_loss(M(x, M.corner(rng)), y, w)}, {"q": q}

    # Masked image consistency.
    if args.setting == "gta":
        x, y, w = augment(x_t, args.jitter, rng), y_t, w_t
    else:  # the first half of the global batch is source, the rest target
        n = sum(i < args.batch // 2 for i in mine(range(args.batch)))
        pairs = (x_s, x_t), (y_s, y_t), (torch.ones_like(w_t), w_t)
        x, y, w = (torch.cat([source[:n], target[n:]]) for source, target in pairs)
    x = mask_blocks(M.normalise(x), args.mask_blocks, args.mask_ratio, rng)
    yield {"masked": segmentation_loss(M(x, M.corner(rng)), y, w)}, {}


def make_teacher(M: Segmentor) -> Segmentor:
    """Dropout and drop-path are off, but BatchNorm is as in training: it takes the target batch's statistics."""
    teacher = copy.deepcopy(M).requires_grad_(False).train()
    for module in teacher.modules():
        if "Drop" in type(module).__name__:
            module.eval()
    return teacher


def make_optimiser(M: Segmentor, args: argparse.Namespace) -> torch.optim.AdamW:
    norms = {p for m in M.backbone.modules() if isinstance(m, nn.LayerNorm | nn.BatchNorm2d) for p in m.parameters()}
    return torch.optim.AdamW(M.parameter_groups(args, norms), args.lr, weight_decay=args.weight_decay, fused=True)


def schedule(t: int, steps: int, warmup: float) -> float:
    """Linear decay, times a linear warm-up from 1e-6."""
    return (1 - t / steps) * (1 - (1 - t / warmup) * (1 - 1e-6) if t < warmup else 1)


# ------------------------------------------------------------------------------------------------------------ The loop


def imagenet_things(args: argparse.Namespace, M: Segmentor) -> tuple[Backbone | None, list[int]]:
    """The frozen backbone of the feature distance, and the classes that it holds for."""
    config = M.config
    if unknown := set(args.fd_classes or ()) - set(config.classes):
        raise common.InputError(f"--fd-classes {sorted(unknown)} are not among {list(config.classes)}")
    things = [c for c, name in enumerate(config.classes) if name in (args.fd_classes or THINGS) and args.fd_weight]
    common.say("feature distance on:", ", ".join(config.classes[c] for c in things) or "no class (see --fd-classes)")
    if not things:
        return None, things
    if args.crop % 8:
        raise common.InputError(f"--crop {args.crop} must be a multiple of 8 for the feature distance")
    imagenet = Backbone.pretrained(config.pretrained) if args.init else copy.deepcopy(M.backbone)
    if imagenet.shape != config.backbone:
        raise common.InputError(f"{config.pretrained} is not the backbone of {args.init}; name its own with --backbone")
    return imagenet.dilate(config.stride).eval().requires_grad_(False), things


@torch.no_grad()
def preview(M: Segmentor, batch: Batch, lam: float) -> list[tuple[np.ndarray, ...]]:
    columns = []
    M.eval()
    for domain, (x, y) in batch.items():
        logits = M(M.normalise(x[:4])).logits.cpu()
        maps = {"source": [y, logits.argmax(1)], "target": [logits.argmax(1)],
                "s2t": [select_labels(logits, torch.from_numpy(y[:4]).long(), lam)]}[domain]  # fmt: skip
        columns += [x[:4], *(common.colourise(np.asarray(m[:4]), M.config.classes) for m in maps)]
    M.train()
    return list(zip(*columns, strict=True))


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    device, dtype, scaler = common.start_training(args)
    source, target = Dataset(args.source).keep_labelled(), [Dataset(spec) for spec in args.target]
    s2t = [Dataset(spec).keep_labelled() for spec in common.generated_folders(args.pseudo_source)]
    generated = [Dataset(spec) for spec in common.generated_folders(args.pseudo_target)]
    M = common.build_segmentor(args, source, common.MIT, "daformer", CROP)
    imagenet, thing_ids = imagenet_things(args, M)
    for data in (source, *s2t):
        data.expect(M.config.classes)
    run = common.Run(
        args, [source, *target, *s2t, *generated], init=common.model_digest(args.init),
        source=source.fingerprint(labels=True), pseudo_source=[data.fingerprint(labels=True) for data in s2t],
        target=[data.fingerprint() for data in target], pseudo_target=[data.fingerprint() for data in generated],
    )  # fmt: skip

    crops: dict[str, Crops] = {"source": common.RareClassCrops([source], args)}
    if target:
        crops["target"] = TargetCrops(target + generated, args)
    if s2t:
        crops["s2t"] = common.RareClassCrops(s2t, args)

    M, imagenet = common.place(M, device).train(), imagenet and common.place(imagenet, device)
    teacher, optimiser = make_teacher(M) if target else None, make_optimiser(M, args)
    things = torch.tensor(thing_ids, dtype=torch.long, device=device)
    run.resume({"model": M, "optimiser": optimiser, "scaler": scaler} | ({"teacher": teacher} if teacher else {}))

    for t, batch, rng in run.steps(lambda _, rng: {domain: c.batch(rng) for domain, c in crops.items()}):
        for group in optimiser.param_groups:
            group["lr"] = args.lr * group["factor"] * schedule(t, args.steps, args.warmup * args.steps)
        if teacher:
            update_teacher(teacher, M, t, args.alpha)
        logged: Terms = {}
        with common.autocast(device, dtype):  # one context, so the weights are cast once for all passes
            for terms, statistics in losses(args, M, teacher, imagenet, things, batch, rng):
                with torch.autocast(device.type, enabled=False):
                    scaler.scale(torch.stack([*terms.values()]).sum()).backward()
                logged |= terms | statistics
        run.update(scaler, optimiser)
        run.log(t + 1, logged)
        if run.due(t + 1, args.save_every):
            if not common.RANK:
                with common.autocast(device, dtype):
                    run.show(t + 1, "preview.png", preview(M, batch, args.lam))
            run.save(t + 1)
    M.save(args.out / "model")  # the last student: choosing a better one would take target labels
    run.write(finished=True)


if __name__ == "__main__":
    common.launch(main)

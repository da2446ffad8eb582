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
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import common
from common import AMOUNT, COUNT, IGNORE, SHARE, Backbone, Dataset, InputError, Prediction, Segmentor, segmentation_loss

# ImageNet knows things, not stuff: MIC's ten classes, then CamVid's names for them.
THINGS = ("traffic light", "traffic sign", "person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle",
          "sign", "pedestrian", "bicyclist")  # fmt: skip
TRUSTED, MARGIN = 0, 1  # regions of a target crop; its padding is IGNORE
Batch = dict[str, tuple[np.ndarray, np.ndarray]]  # domain → images (B, H, W, 3), labels or regions (B, H, W)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    p = common.parser(__doc__)
    add = p.add_argument
    add("--source", required=True, help="labelled dataset: NAME[:SPLIT]=ROOT or a plain folder")
    add("--target", help="unlabelled dataset; without it there is no self-training")
    add("--pseudo-source", nargs="+", default=[], help="folders drawn from source labels, for Eq. 5")
    add("--pseudo-target", nargs="+", default=[], help="folders drawn from the target prior; they join the target")
    add("--init", type=Path, help="segmentor to continue: a run folder or its model/")
    add("--backbone", help="ImageNet MiT or ResNet, by hub id or folder; unset: --init's, else nvidia/mit-b5 (MIC)")
    add("--hrda", action=argparse.BooleanOptionalAction, help="unset: as --init, else on for MiT alone")
    add("--head-width", type=COUNT, help="unset: as --init, else 256 (MIC)")
    add("--crop", type=COUNT, help="unset: --init's window, else 1024 with HRDA and 512 without (MIC)")
    add("--scale", type=common.number(float, 0.01), help="of each dataset's training size; unset: as --init, else 1")
    add("--setting", choices=["acdc", "gta"], default="acdc",
        help="MIC's two recipes. acdc masks source and target; gta masks jittered targets and distrusts their margins")
    add("--steps", type=COUNT, default=40000, help="MIC's; ours for refinement")
    add("--batch", type=COUNT, default=2, help="images from each domain (MIC)")
    add("--lr", type=AMOUNT, default=6e-5, help="of the backbone (paper)")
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
    add("--lambda", dest="lam", type=AMOUNT, default=0.968,
        help="Eq. 5 drops a label contradicted with this confidence; above 1 it drops none (ours: MIC's threshold)")
    add("--seed", type=int, default=0, help="of the head's weights, the data and the augmentation")
    add("--save-every", type=COUNT, default=1000, help="steps between checkpoints and previews")
    args = p.parse_args(argv)
    if args.pseudo_target and not args.target:
        p.error("--pseudo-target joins the target set, so it needs --target")
    return args


# ---------------------------------------------------------------------------------------------------------------- Data


class Crops:
    """Random crops and flips of datasets at their training size. This class draws targets, and reads no labels."""

    def __init__(self, datasets: Sequence[Dataset], crop: int, scale: float, margins: Sequence[int] = ()) -> None:
        self.frames = [(data, name) for data in datasets for name in data.names]
        self.crop, self.scale, self.margins = crop, scale, margins

    def box(self, image: np.ndarray, rng: np.random.Generator) -> tuple[slice, slice]:
        top, left = (rng.integers(max(side - self.crop, 0) + 1) for side in image.shape[:2])
        return slice(top, top + self.crop), slice(left, left + self.crop)

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        data, name = self.frames[rng.integers(len(self.frames))]
        image = data.image(name)
        image = common.resize(image, data.training_size(image, self.scale))
        h, w = image.shape[:2]
        top, bottom, side = (round(m * h / 1024) for m in self.margins or (0, 0, 0))  # given for 1024 rows
        region, box = np.full((h, w), MARGIN, np.uint8), self.box(image, rng)
        region[top : h - bottom, side : w - side] = TRUSTED
        return image[box], region[box]

    def batch(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        images = np.empty((size, self.crop, self.crop, 3), np.uint8)
        labels = np.full((size, self.crop, self.crop), IGNORE, np.uint8)
        for i in range(size):
            (image, label), flip = self.draw(rng), rng.choice([1, -1])
            h, w = label.shape
            images[i, h:] = images[i, :, w:] = np.round(common.MEAN)  # zero once normalised
            images[i, :h, :w], labels[i, :h, :w] = image[:, ::flip], label[:, ::flip]
        return images, labels


class RareClassCrops(Crops):
    """DAFormer's rare class sampling. Its pixel counts are for 2048×1024 frames and 1024² crops, and scale."""

    def __init__(self, datasets: Sequence[Dataset], crop: int, scale: float, temperature: float, workers: int) -> None:
        super().__init__(datasets, crop, scale)
        histograms = common.prefetch(lambda f: np.bincount(f[0].label(f[1]).ravel(), minlength=256), self.frames, workers)
        pixels = np.stack(list(tqdm(histograms, "class statistics", len(self.frames))))  # (frames, 256)
        self.holds = pixels[:, :IGNORE] > 3000 * pixels.sum(1, keepdims=True) / (2048 * 1024)
        self.classes = np.flatnonzero(self.holds.any(0))  # a class with no qualifying image is skipped
        if not len(self.classes):
            raise InputError(f"the labels of {datasets[0].spec} are void throughout")
        f = pixels.sum(0)[self.classes] / pixels[:, :IGNORE].sum()
        self.p = torch.from_numpy((1 - f) / temperature).softmax(0).numpy() if temperature else None

    def varied_box(self, label: np.ndarray, rng: np.random.Generator) -> tuple[tuple[slice, slice], np.ndarray]:
        """A box, redrawn until no class fills three quarters of it, and its pixels per class."""
        for _ in range(11):
            box = self.box(label, rng)
            pixels = np.bincount(label[box].ravel(), minlength=256)[:IGNORE]
            if pixels.max() < 0.75 * pixels.sum():
                break
        return box, pixels

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        c = rng.choice(self.classes, p=self.p)
        data, name = self.frames[rng.choice(len(self.frames) if self.p is None else np.flatnonzero(self.holds[:, c]))]
        image = data.image(name)
        size = data.training_size(image, self.scale)
        label = common.resize_label(data.label(name, image), size)
        for _ in range(11):
            box, pixels = self.varied_box(label, rng)
            if self.p is None or pixels[c] > 6000 * (self.crop / 1024) ** 2:
                break
        return common.resize(image, size)[box], label[box]


# -------------------------------------------------------------------------------------- Augmentation, on the device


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
        total = x.narrow(axis, 0, size[axis]) * taps[0]
        for i in range(1, 9):
            total.addcmul_(x.narrow(axis, i, size[axis]), taps[i])
        x = total
    return x


def augment(x: Tensor, strength: float, rng: np.random.Generator) -> Tensor:
    """x: RGB in 0..255. Both coins are tossed once for the batch; strengths are drawn per image."""
    u = torch.rand(5, len(x), 1, 1, 1, device=x.device)
    if rng.random() < 0.8:
        x = jitter(x.contiguous() / 255, (2 * u[:4] - 1) * strength, rng.permutation(4).tolist()) * 255
    return blur(x, 0.15 + u[4]) if rng.random() < 0.5 else x


def class_mix_mask(y: Tensor) -> Tensor:
    """(B, H, W) bool. Each image draws half, rounded up, of the values in the whole batch, void among them."""
    present = torch.zeros(256, dtype=torch.bool, device=y.device).index_fill_(0, y.flatten(), True)
    rank = (torch.rand(len(y), 256, device=y.device) - 2 * present).argsort(1).argsort(1)  # present values first
    return (rank < (present.sum() + 1) // 2).gather(1, y.flatten(1)).view_as(y)


def mask_blocks(x: Tensor, blocks: int, ratio: float) -> Tensor:
    kept = torch.rand(len(x), 1, blocks, blocks, device=x.device) > ratio
    return x * F.interpolate(kept.float(), x.shape[2:])


# ---------------------------------------------------------------------------------------------------------- The method


def feature_distance(student: Tensor, imagenet: Tensor, y: Tensor, things: Tensor) -> Tensor:
    """Mean L2 distance over the cells that one thing class fills to three quarters; 0 if there are none."""
    n, _, h, w = student.shape
    cells = y.view(n, h, y.shape[1] // h, w, -1).transpose(2, 3).flatten(3)  # (B, h, w, pixels of a cell)
    pixels = cells.new_zeros(n, h, w, 256).scatter_add_(3, cells, cells.new_ones(()).expand_as(cells))
    mask = (pixels.index_select(3, things) >= 0.75 * cells.shape[3]).any(3)
    return ((student.float() - imagenet.float()).norm(dim=1) * mask).sum() / mask.sum().clamp(min=1)


def pseudo_label(logits: Tensor, region: Tensor, tau: float) -> tuple[Tensor, Tensor, Tensor]:
    """The teacher's labels, their weights, and q: the share of confident pixels, one number for the batch."""
    confidence, y_hat = logits.softmax(1).max(1)
    q = ((confidence >= tau) & (region != IGNORE)).sum() / (region != IGNORE).sum()
    return y_hat, q * (region == TRUSTED), q


def select_labels(logits: Tensor, y_s: Tensor, lam: float) -> Tensor:
    """ŷ_s of Eq. 5: a label stays unless M contradicts it with confidence λ or more, which means false generation."""
    confidence, y_pred = logits.detach().softmax(1).max(1)
    return torch.where((y_pred == y_s) | (confidence < lam), y_s, IGNORE)


@torch.no_grad()
def update_teacher(teacher: nn.Module, student: nn.Module, t: int, alpha: float) -> None:
    """Parameters only. At t = 0 this is a copy."""
    torch._foreach_lerp_([*teacher.parameters()], [*student.parameters()], 1 - min(1 - 1 / (t + 1), alpha))


def losses(args: argparse.Namespace, M: Segmentor, teacher: Segmentor | None, imagenet: Backbone | None, things: Tensor,
           batch: Batch, rng: np.random.Generator) -> Iterator[tuple[dict[str, Tensor], dict[str, Tensor]]]:  # fmt: skip
    """One step, as (losses, statistics) for each pass. The caller back-propagates a pass before the next is built."""

    def tensors(domain: str) -> tuple[Tensor, Tensor]:
        x, y = (common.to_device(array, things.device) for array in batch[domain])
        return x.movedim(3, 1).float(), y.long()

    def student(x: Tensor) -> Prediction:
        top, left = 8 * rng.integers(args.crop // 16, size=2)  # HRDA's detail crop, one for the batch
        return M(x, (int(top), int(left)))

    # Source, with the feature distance in the same graph.
    x_s, y_s = tensors("source")
    prediction = student(x := M.normalise(x_s))
    terms = {"source": segmentation_loss(prediction, y_s)}
    if imagenet:
        terms["fd"] = args.fd_weight * feature_distance(prediction.features, imagenet(M.context(x))[-1], y_s, things)
    yield terms, {}

    # Eq. 5, on images drawn from source labels.
    if "s2t" in batch:
        x_s2t, y = tensors("s2t")
        prediction = student(M.normalise(x_s2t))
        y_hat_s = select_labels(prediction.logits, y, args.lam)
        kept = (y_hat_s != IGNORE).sum() / (y != IGNORE).sum().clamp(min=1)
        yield {"s2t": segmentation_loss(prediction, y_hat_s)}, {"kept": kept}

    if teacher is None:
        return
    del prediction
    # Fresh pseudo labels, for real and generated target images alike.
    x_t, region = tensors("target")
    y_t, w_t, q = pseudo_label(teacher(M.normalise(x_t)).logits, region, args.tau)

    # ClassMix: half of the source's classes pasted on the target.
    pasted = class_mix_mask(y_s)
    x = M.normalise(augment(torch.where(pasted[:, None], x_s, x_t), args.jitter, rng))
    yield {"mix": segmentation_loss(student(x), torch.where(pasted, y_s, y_t), torch.where(pasted, 1, w_t))}, {"q": q}

    # Masked image consistency.
    if args.setting == "gta":
        x, y, w = augment(x_t, args.jitter, rng), y_t, w_t
    else:
        n = len(x_s) // 2
        pairs = (x_s, x_t), (y_s, y_t), (torch.ones_like(w_t), w_t)
        x, y, w = (torch.cat([source[:n], target[: len(target) - n]]) for source, target in pairs)
    x = mask_blocks(M.normalise(x), args.mask_blocks, args.mask_ratio)
    yield {"masked": segmentation_loss(student(x), y, w)}, {}


def make_teacher(M: Segmentor) -> Segmentor:
    """Dropout and drop-path are off, but BatchNorm is as in training: it takes the target batch's statistics."""
    teacher = copy.deepcopy(M).requires_grad_(False).train()
    for module in teacher.modules():
        if "Drop" in type(module).__name__:
            module.eval()
    return teacher


def make_optimiser(M: Segmentor, args: argparse.Namespace) -> torch.optim.AdamW:
    norms = {p for m in M.backbone.modules() if isinstance(m, nn.LayerNorm | nn.BatchNorm2d) for p in m.parameters()}
    groups = [
        {"params": [p for p in M.backbone.parameters() if p not in norms], "factor": 1},
        {"params": [p for p in M.backbone.parameters() if p in norms], "factor": 1, "weight_decay": 0},
        {"params": [p for n, p in M.named_parameters() if not n.startswith("backbone.")], "factor": args.head_lr_factor},
    ]
    return torch.optim.AdamW(groups, args.lr, weight_decay=args.weight_decay, fused=True)


def schedule(t: int, steps: int, warmup: float) -> float:
    """Linear decay, times a linear warm-up from 1e-6."""
    return (1 - t / steps) * (1 - (1 - t / warmup) * (1 - 1e-6) if t < warmup else 1)


# ------------------------------------------------------------------------------------------------------------ The loop


def build(args: argparse.Namespace, source: Dataset) -> tuple[Segmentor, Backbone | None, list[int]]:
    """The student, the frozen ImageNet backbone and its classes. Fills in the flags left unset."""
    init = Segmentor.load(args.init) if args.init else None
    classes = init.config.classes if init else source.classes or common.CITYSCAPES
    if not source.classes:
        print(f"{source.spec} has no classes.txt, so its ids are read as: {', '.join(classes)}")
    if unknown := set(args.fd_classes or ()) - set(classes):
        raise InputError(f"--fd-classes {sorted(unknown)} are not among {list(classes)}")
    things = [c for c, name in enumerate(classes) if name in (args.fd_classes or THINGS) and args.fd_weight]
    print("feature distance on:", ", ".join(classes[c] for c in things) or "no class (see --fd-classes)")
    args.backbone = common.model_name(args.backbone or (init.config.pretrained if init else "nvidia/mit-b5"))
    if init:
        M, imagenet = init, Backbone.pretrained(args.backbone) if things else None
        if imagenet and imagenet.shape != M.config.backbone:
            raise InputError(f"{args.backbone} is not the backbone of {args.init}; name its own with --backbone")
        if args.hrda not in (None, M.config.hrda) or args.head_width not in (None, M.config.width):
            raise InputError(f"--hrda and --head-width cannot change the architecture of {args.init}")
    else:
        backbone, width = Backbone.pretrained(args.backbone), args.head_width or 256
        hrda = backbone.shape["type"] == "mit" if args.hrda is None else args.hrda
        config = common.SegmentorConfig(classes, backbone.shape, args.backbone, width, width, hrda, scale=1, window=0)
        M, imagenet = Segmentor(config, backbone), copy.deepcopy(backbone) if things else None
    args.hrda, args.head_width, args.scale = M.config.hrda, M.config.width, args.scale or M.config.scale
    args.crop, cell = args.crop or M.config.window or (1024 if args.hrda else 512), 64 if args.hrda else 32
    if args.crop % cell:
        raise InputError(f"--crop {args.crop} must be a multiple of {cell}, the backbone's coarsest cell")
    M.config = replace(M.config, pretrained=args.backbone, scale=args.scale, window=args.crop if args.hrda else 0)
    return M, imagenet, things


@torch.no_grad()
def preview(path: Path, M: Segmentor, batch: Batch, lam: float) -> None:
    columns = []
    M.eval()
    for domain, (x, y) in batch.items():
        logits = M(M.normalise(common.to_device(x[:4], M.mean.device).movedim(3, 1))).logits.cpu()
        maps = {"source": [y, logits.argmax(1)], "target": [logits.argmax(1)],
                "s2t": [select_labels(logits, torch.from_numpy(y[:4]).long(), lam)]}[domain]  # fmt: skip
        columns += [x[:4], *(common.colourise(np.asarray(m[:4]), M.config.classes) for m in maps)]
    M.train()
    common.write_grid(path, list(zip(*columns, strict=True)))


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    device, dtype = common.hardware(args.precision)
    torch.backends.cudnn.benchmark = True  # every crop has the same shape
    torch.manual_seed(args.seed)
    source, target = Dataset(args.source), [Dataset(args.target)] if args.target else []
    s2t, generated = [Dataset(s) for s in args.pseudo_source], [Dataset(s) for s in args.pseudo_target]
    M, imagenet, thing_ids = build(args, source)
    for data in (source, *s2t):
        data.expect(M.config.classes)
    run = common.Run(
        args, [source, *target, *s2t, *generated], source=source.fingerprint(labels=True),
        target=[d.fingerprint() for d in target], pseudo_source=[d.fingerprint(labels=True) for d in s2t],
        pseudo_target=[d.fingerprint() for d in generated],
        init=args.init and common.digest(common.model_folder(args.init, "model") / "model.safetensors"),
    )  # fmt: skip

    crops: dict[str, Crops] = {"source": RareClassCrops([source], args.crop, args.scale, args.rcs_temperature, args.workers)}
    if target:
        margins = (30, 240, 30) if args.setting == "gta" else ()  # Cityscapes' rectification border and bonnet
        crops["target"] = Crops(target + generated, args.crop, args.scale, margins)
    if s2t:
        crops["s2t"] = RareClassCrops(s2t, args.crop, args.scale, args.rcs_temperature, args.workers)

    M = common.place(M, device).train()
    teacher = make_teacher(M) if target else None
    imagenet = imagenet and common.place(imagenet, device).eval().requires_grad_(False)
    things = torch.tensor(thing_ids, dtype=torch.long, device=device)
    optimiser, scaler = make_optimiser(M, args), torch.GradScaler(device.type, enabled=dtype == torch.float16)
    parts = {"model": M, "optimiser": optimiser, "scaler": scaler} | ({"teacher": teacher} if teacher else {})
    run.resume(parts)

    for t, batch, rng in run.steps(lambda rng: {domain: c.batch(args.batch, rng) for domain, c in crops.items()}):
        for group in optimiser.param_groups:
            group["lr"] = args.lr * group["factor"] * schedule(t, args.steps, args.warmup * args.steps)
        if teacher:
            update_teacher(teacher, M, t, args.alpha)
        logged = {}
        with common.autocast(device, dtype):  # one context, so the weights are cast once for all passes
            for terms, statistics in losses(args, M, teacher, imagenet, things, batch, rng):
                with torch.autocast(device.type, enabled=False):
                    scaler.scale(torch.stack([*terms.values()]).sum()).backward()
                logged |= terms | statistics
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        run.log(t + 1, logged)
        if run.due(t + 1, args.save_every):
            run.save(t + 1, parts)
            with common.autocast(device, dtype):
                preview(args.out / "preview.png", M, batch, args.lam)
    M.save(args.out / "model")  # the last student: choosing a better one would take target labels
    run.write(finished=True)


if __name__ == "__main__":
    main()

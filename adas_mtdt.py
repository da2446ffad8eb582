#!/usr/bin/env python
"""ADAS, part 1 (Sec. 3.1): train one MTDT-Net for all targets, then translate the source to each of them.

labelled source + target images → OUT/model/, OUT/previews/<step>.png, and a plain folder OUT/<target's name>/ each

    python adas_mtdt.py --source gta5=data/gta5 --target cityscapes=data/cityscapes idd=data/idd --out runs/mtdt
    python adas_mtdt.py --model runs/mtdt --source synthia=data/synthia --out runs/mtdt_synthia    # translate only

A preview is laid out as Figure 1: source images along the top, one row for each target.
"""

import argparse
import copy
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import spectral_norm as SN

import common
from common import AMOUNT, COUNT, TAD, Dataset, InputError

C = 64  # channels of the image features F, of content and of style


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    p = common.parser(__doc__)
    add = p.add_argument
    add("--source", required=True, help="labelled dataset: NAME[:SPLIT]=ROOT or a plain folder")
    which = p.add_mutually_exclusive_group(required=True)
    which.add_argument("--target", nargs="+", help="unlabelled datasets, each with its own name")
    which.add_argument("--model", type=Path, help="an earlier run or its model/: translate with it, and do not train")
    add("--classes", type=int, choices=common.CLASS_SETS, help="Cityscapes' 19 or MTAF's 7; unset: the source's own")
    add(
        "--perceptual",
        default="timm/vgg19.tv_in1k",
        help="by hub id or folder, or random:vgg19. VGG19 is read at relu4_2 (paper), a ResNet or MiT at stride 8",
    )
    add("--crop", type=common.number(int, 32), default=768, help="a multiple of 2 (official code)")
    add("--scale", type=common.number(float, 0.01), help="of each dataset's training size; unset: --model's, else 1")
    common.training_flags(p, steps=12000, why="ours: as many images as the official code sees", save_every=1000)
    add("--batch", type=COUNT, default=1, help="images from each domain, over all processes (ours)")
    add("--lr", type=AMOUNT, default=1e-3, help="Adam's, for all networks (paper)")
    add("--betas", type=common.number(float, 0, 0.9999), nargs=2, default=[0.9, 0.999], help="(paper)")
    add("--weight-decay", type=AMOUNT, default=1e-5, help="(paper)")
    add("--decay", type=common.SHARE, default=0, help="the rate falls to zero over this last share of the steps (ours)")
    add("--gan", choices=["log", "hinge"], default="log", help="log is Eq. 9 (paper); the official code has hinge")
    add("--rec-weight", type=AMOUNT, default=1, help="of Eq. 8 (paper; the official code has 10)")
    add("--per-weight", type=AMOUNT, default=1, help="of Eq. 11 (paper)")
    args = p.parse_args(argv)
    if args.crop % 2:
        p.error("--crop must be a multiple of 2")
    return args


# ------------------------------------------------------------------------------------------------ Networks (Figure 4)


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, bias: bool = True) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=1, bias=bias)


class Residual(nn.Sequential):
    def __init__(self) -> None:
        first, second = (conv(32, 32, bias=False) for _ in range(2))
        super().__init__(first, nn.GroupNorm(4, 32), nn.ReLU(True), second, nn.GroupNorm(4, 32))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class TADBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.skip = SN(conv(C, C)), SN(conv(C, C)), SN(nn.Conv2d(C, C, 1, bias=False))
        self.tad1, self.tad2, self.tad_skip = TAD(C), TAD(C), TAD(C)

    def forward(self, x: Tensor, mu: Tensor, sigma: Tensor) -> Tensor:
        main = self.tad2(self.second(self.tad1(self.first(x), mu, sigma).relu_()), mu, sigma)
        return (main + self.tad_skip(self.skip(x), mu, sigma)).relu_()


class Statistics(nn.Module):
    """Algorithm 1, per channel: the mean and variance of every feature map that each target has given so far.

    The paper divides by n·H·W after n + 1 maps, and leaves both undefined after the first. This does neither.
    """

    n: Tensor
    mu: Tensor
    S: Tensor

    def __init__(self, targets: int) -> None:
        super().__init__()
        for name, shape in {"n": (), "mu": (targets, C), "S": (targets, C)}.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))  # n passes fp32's 2^24 in 120 steps

    @torch.no_grad()
    def update(self, maps: Tensor) -> None:
        """maps: (targets, B, C, H, W)."""
        variance, mean = (t.double() for t in torch.var_mean(maps.float(), (1, 3, 4), correction=0))
        m = maps[0, :, 0].numel()
        self.n += m * common.WORLD
        before = self.mu.clone()
        self.mu += common.total(m * (mean - before)) / self.n
        self.S += common.total(m * (variance + (mean - before) * (mean - self.mu)))  # Σ (F − μ_n)(F − μ_n+1)

    def forward(self) -> tuple[Tensor, Tensor]:
        return self.mu.float(), (self.S / self.n).sqrt().float()


class MTDTNet(common.ImageNetInput):
    """The group 𝒢 = {E, SE, DST, G, φ}. Images are (B, 3, H, W), normalised as for ImageNet."""

    def __init__(self, classes: int, targets: int) -> None:
        super().__init__()
        self.classes, self.targets, self.statistics = classes, targets, Statistics(targets)
        self.E = nn.Sequential(conv(3, 32, 4, 2), nn.GroupNorm(4, 32), nn.ReLU(True), Residual(), Residual(),
                               conv(32, C), nn.ReLU(True))  # fmt: skip
        self.SE = nn.Sequential(conv(3, 32, 4, 2), nn.ReLU(True), Residual(), Residual(),
                                conv(32, 2 * C), nn.ReLU(True))  # the heads for γ and β as one layer  # fmt: skip
        self.phi = nn.Conv2d(classes + 1, C, 1)  # on one-hot labels (ours), with a channel for void
        self.DST = nn.ModuleList([TADBlock(), TADBlock()])
        self.generator = nn.Sequential(SN(nn.ConvTranspose2d(C, 32, 3, 1, 1)), nn.ReLU(True), Residual(), Residual(),
                                       SN(nn.ConvTranspose2d(32, 3, 4, 2, 1)))  # fmt: skip

    def G(self, features: Tensor) -> Tensor:
        return ((self.generator(features).float().tanh() + 1) * 127.5 - self.mean) / self.std

    def transfer(self, I_S: Tensor, Y_S: Tensor) -> tuple[Tensor, Tensor]:
        """F'_S, and F_{S→T_k} for all N targets as (N·B, C, H/2, W/2)."""
        gamma, beta = self.SE(I_S).chunk(2, 1)  # Eq. 2
        one_hot = F.one_hot(Y_S[:, ::2, ::2].long().clamp(max=self.classes), self.classes + 1)
        C_S = self.phi(one_hot.movedim(3, 1).to(gamma.dtype))
        F_S = gamma * C_S + beta  # Eq. 3
        # Eq. 5, for γ and β and all targets in one batch.
        N, B = self.targets, len(I_S)
        mu, sigma = (t.repeat_interleave(B, 0).repeat(2, 1) for t in self.statistics())
        style = torch.cat([gamma] * N + [beta] * N)
        for block in self.DST:
            style = block(style, mu, sigma)
        gamma, beta = style.chunk(2)
        return F_S, gamma * torch.cat([C_S] * N) + beta  # Eq. 4

    @torch.no_grad()
    def translate(self, image: np.ndarray, label: np.ndarray) -> np.ndarray:
        """One frame of any size → (N, H, W, 3) uint8."""
        h, w = label.shape
        even = (0, max(h % 2, 4 - h)), (0, max(w % 2, 4 - w))
        I_S = self.normalise(np.pad(image, (*even, (0, 0)), "edge")[None])
        Y_S = common.to_device(np.pad(label, even, "edge")[None], I_S.device)
        rgb = self.G(self.transfer(I_S, Y_S)[1])[:, :, :h, :w] * self.std + self.mean
        if not rgb.isfinite().all():
            raise InputError("MTDT-Net's output is not finite; try --precision fp32")
        return rgb.round().clamp(0, 255).byte().movedim(1, 3).contiguous().cpu().numpy()


class Discriminator(nn.Module):
    """The group 𝒟: a shared trunk, a PatchGAN head and a domain head. Pooling (ours) frees it of the crop's size."""

    def __init__(self, targets: int) -> None:
        super().__init__()

        def down(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(SN(conv(inputs, outputs, 4, 2)), nn.LeakyReLU(0.2, True))

        self.shared = nn.Sequential(down(3, 64), down(64, 128))
        self.adv = nn.Sequential(down(128, 256), down(256, 512), SN(conv(512, 1)))
        self.cls = nn.Sequential(SN(nn.Linear(128, 500)), nn.ReLU(), SN(nn.Linear(500, targets)))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        x = self.shared(image)
        return self.adv(x).float(), self.cls(x.mean((2, 3))).float()


class Perceptual(nn.Module):
    """P_l of Eq. 11."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.net: nn.Module
        with common.reading(f"the perceptual network {name}"):
            if name == "random:vgg19" or common.architecture(name).get("architecture") == "vgg19":
                from torchvision.models.vgg import cfgs, make_layers

                self.net = make_layers(cfgs["E"])[:23]  # up to relu4_2
                if name != "random:vgg19":
                    weights = load_file(common.model_file(name, "model.safetensors"))
                    self.net.load_state_dict({key: weights[f"features.{key}"] for key in self.net.state_dict()})
            else:
                self.net = common.Backbone.pretrained(name)
        self.eval().requires_grad_(False)

    def forward(self, image: Tensor) -> Tensor:
        return (self.net(image, stages=2)[-1] if isinstance(self.net, common.Backbone) else self.net(image)).float()


# -------------------------------------------------------------------------------------------------------------- Losses


def losses(net: MTDTNet, D: Discriminator, P: Perceptual, I_S: Tensor, Y_S: Tensor, I_T: Tensor,
           args: argparse.Namespace) -> tuple[dict[str, Tensor], dict[str, Tensor]]:  # fmt: skip
    """The terms of L^𝒢 and of L^𝒟 (Eq. 7). I_T is (N·B, 3, H, W), target by target, so N × a mean is Σ_k."""
    N, B = net.targets, len(I_S)
    features = net.E(torch.cat([I_S, I_T]))  # Eq. 1
    net.statistics.update(features[B:].unflatten(0, (N, B)))
    images = net.G(torch.cat([features, *net.transfer(I_S, Y_S)]))
    I1_S, I1_T, I2_S, I_ST = images.split([B, N * B, B, N * B])  # I'_S, I'_T, I''_S, I_{S→T}
    rec = F.l1_loss(I1_S, I_S) + F.l1_loss(I2_S, I_S) + N * F.l1_loss(I1_T, I_T)  # Eq. 8

    (real, domain_real), (fake, domain_fake) = D(I_T), D(I_ST)
    if args.gan == "log":  # Eq. 9, with log(1 − D) where the paper prints 1 − log D
        adv_G = N * F.logsigmoid(-fake).mean()
        adv_D = -N * F.logsigmoid(real).mean() - adv_G
    else:
        adv_G, adv_D = -N * fake.mean(), N * ((1 - real).relu().mean() + (1 + fake).relu().mean())

    t = torch.arange(N * B, device=I_T.device) // B
    cls_D, cls_G = N * F.cross_entropy(domain_real, t), N * F.cross_entropy(domain_fake, t)  # Eq. 10
    per = N * F.mse_loss(P(I_ST), torch.cat([P(I_S)] * N))  # Eq. 11, as a mean over features (official code)
    L_G = {"rec": args.rec_weight * rec, "per": args.per_weight * per, "adv_G": adv_G, "cls_G": cls_G}
    return L_G, {"adv_D": adv_D, "cls_D": cls_D}


# ------------------------------------------------------------------------------------------- Training and translation


def preview(net: MTDTNet, source: Dataset, targets: Sequence[Dataset], scale: float) -> list[list[np.ndarray]]:
    frames = [source.scaled(name, scale) for name in common.spread(source.names)]
    translated = [net.translate(image, label) for image, label in frames]
    rows = [[np.zeros_like(frames[0][0]), *(image for image, _ in frames)]]
    return rows + [[data.image(data.names[0]), *(images[k] for images in translated)] for k, data in enumerate(targets)]


def train(args: argparse.Namespace, run: common.Run, net: MTDTNet, source: Dataset, targets: Sequence[Dataset],
          dtype: torch.dtype, scaler: torch.GradScaler) -> None:  # fmt: skip
    device = net.mean.device
    D, P = common.place(Discriminator(len(targets)), device), common.place(Perceptual(args.perceptual), device)
    crops = [common.Crops([data], args, labels=data is source) for data in (source, *targets)]
    groups = [*net.parameters()], [*D.parameters()]
    optimisers = [torch.optim.Adam(g, args.lr, args.betas, weight_decay=args.weight_decay, fused=True) for g in groups]
    run.resume({"model": net, "D": D, "optimiser": optimisers[0], "optimiser_D": optimisers[1], "scaler": scaler})
    for t, ((x_S, y_S), *x_T), _ in run.steps(lambda _, rng: [c.batch(rng) for c in crops]):
        I_S, I_T = net.normalise(x_S), net.normalise(np.concatenate([x for x, _ in x_T]))
        with common.autocast(device, dtype), parametrize.cached():  # one power iteration a step
            L_G, L_D = losses(net, D, P, I_S, common.to_device(y_S, device), I_T, args)
        # Both groups step from the same forward pass (ours), each on its own loss.
        scaler.scale(torch.stack([*L_D.values()]).sum()).backward(inputs=groups[1], retain_graph=True)
        scaler.scale(torch.stack([*L_G.values()]).sum()).backward(inputs=groups[0])
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = args.lr * common.decay(t, args)
        run.update(scaler, *optimisers)
        run.log(t + 1, L_G | L_D)
        if run.due(t + 1, args.save_every):
            if not common.RANK:
                with common.autocast(device, dtype):
                    run.show(t + 1, f"previews/{t + 1:06}.png", preview(net.eval(), source, targets, args.scale))
                net.train()
            run.save(t + 1)


def translate(
    args: argparse.Namespace, net: MTDTNet, source: Dataset, names: Sequence[str], dtype: torch.dtype
) -> None:
    """Writes the source as each target sees it, at the source's own size and with its labels."""
    model = common.model_digest(args.model or args.out / "model")
    torch.backends.cudnn.benchmark = False  # frames differ in size
    runs = []
    for name in names:
        own = copy.copy(args)
        own.out, record = args.out / name, args.out / name / "run.json"
        if not common.RANK and record.exists() and common.read_record(record)["identity"]["model"] != model:
            shutil.rmtree(own.out / "images", ignore_errors=True)  # --steps was raised since
            shutil.rmtree(own.out / "labels", ignore_errors=True)
            (own.out / "classes.txt").unlink(missing_ok=True)
        common.barrier()
        runs.append(common.Run(own, [], target=None, model=model, source=source.fingerprint(labels=True)))
        runs[-1].write(training_size=source.size, lacks=source.lacks)
    todo = [n for n in common.mine(source.names) if not all((r.out / "images" / f"{n}.png").exists() for r in runs)]

    def translations() -> Iterator[tuple[str, np.ndarray]]:
        frames = common.prefetch(lambda name: source.scaled(name, args.scale), todo, args.workers)
        with parametrize.cached():
            for name, frame in zip(todo, frames, strict=True):
                with common.autocast(net.mean.device, dtype):
                    images = net.translate(*frame)
                yield name, images

    def save(item: tuple[str, np.ndarray]) -> None:
        name, images = item
        label = source.label(name)
        for run, image in zip(runs, images, strict=True):
            common.write_png(run.out / "labels" / f"{name}.png", label)
            common.write_png(run.out / "images" / f"{name}.png", common.resize_smooth(image, label.shape[::-1]))

    for _ in common.progress(common.prefetch(save, translations(), args.workers), "translating", len(todo)):
        pass
    for run in runs:
        if not common.RANK:
            common.write_text(run.out / "classes.txt", "\n".join(source.classes))
        run.write(finished=True)
    if not common.RANK:
        rows = [[source.image(n), *(np.array(common.decode(r.out / "images" / f"{n}.png")) for r in runs)]
                for n in common.spread(source.names)]  # fmt: skip
        common.write_grid(args.out / "preview.png", rows)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    device, dtype, scaler = common.start_training(args)
    source, targets = Dataset(args.source).keep_labelled(), common.named_targets(args.target or [])
    if args.model:
        config, weights = common.load_model(args.model, "model", "MTDT-Net")
    else:
        config = {
            "classes": common.source_classes(source, args.classes),
            "targets": [*targets],
            "scale": args.scale or 1,
        }
    if taken := [n for n in config["targets"] if n in ("model", "previews", "tensorboard") or "." in n]:
        raise InputError(f"a target cannot be called '{taken[0]}', as its folder would be; rename it with NAME=FOLDER")
    args.scale = args.scale or config["scale"]
    if args.classes not in (None, len(config["classes"])):
        raise InputError(f"--classes is {len(config['classes'])} in {args.model}, and cannot change")
    source.expect(config["classes"])
    inputs = {"source": source.fingerprint(labels=True), "target": {k: d.fingerprint() for k, d in targets.items()}}
    run = common.Run(args, [source, *targets.values()], model=common.model_digest(args.model), **inputs)
    net = common.place(MTDTNet(len(config["classes"]), len(config["targets"])), device)
    if args.model:
        with common.reading(args.model):
            net.load_state_dict(weights)
        source.survey(args.workers, labels=True)
        run.write()
    else:
        train(args, run, net, source, [*targets.values()], dtype, scaler)
        common.save_model(args.out / "model", "MTDT-Net", config, net.state_dict())
        common.barrier()
    translate(args, net.eval(), source, config["targets"], dtype)
    run.write(finished=True, targets=config["targets"])


if __name__ == "__main__":
    common.launch(main)

"""A baseline for ADAS, whose code does not install with pip: a step of its MTDT-Net stage, and one of its BARS stage.

It shares nothing with our scripts, so that no change there can move it. It leaves out data loading, and the mixing and
the curriculum of the released recipe.
"""

import copy
from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.nn.utils import spectral_norm as SN

from tools.bench.sizes import CLASSES, TARGETS, Sizes


def conv(inputs: int, outputs: int, down: bool = False) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3 + down, 1 + down, 1)


class Residual(nn.Sequential):
    def __init__(self) -> None:
        first, second = (nn.Conv2d(32, 32, 3, padding=1, bias=False) for _ in range(2))
        super().__init__(first, nn.GroupNorm(4, 32), nn.ReLU(True), second, nn.GroupNorm(4, 32))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class TADBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(map(SN, (conv(64, 64), conv(64, 64), nn.Conv2d(64, 64, 1, bias=False))))
        self.fcs = nn.ModuleList(nn.Linear(64, 64) for _ in range(6 * TARGETS))

    def forward(self, x: Tensor, mu: Tensor, sigma: Tensor, k: int) -> Tensor:
        def layer(i: int, x: Tensor) -> Tensor:
            scale, bias = self.fcs[6 * k + i](sigma), self.fcs[6 * k + 3 + i](mu)
            return scale[:, None, None] * F.instance_norm(self.convs[i](x)) + bias[:, None, None]

        return F.relu(layer(1, F.relu(layer(0, x))) + layer(2, x))


class MTDTNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        relu, up = nn.ReLU(True), nn.ConvTranspose2d
        self.E = nn.Sequential(conv(3, 32, True), nn.GroupNorm(4, 32), relu, Residual(), Residual(), conv(32, 64), relu)
        self.SE = nn.Sequential(conv(3, 32, True), relu, Residual(), Residual())
        self.heads, self.phi = nn.ModuleList(nn.Sequential(conv(32, 64), relu) for _ in range(2)), nn.Conv2d(1, 64, 1)
        self.G = nn.Sequential(SN(up(64, 32, 3, 1, 1)), relu, Residual(), Residual(), SN(up(32, 3, 4, 2, 1)), nn.Tanh())
        self.DST = nn.ModuleList([TADBlock(), TADBlock()])

    def style(self, x: Tensor) -> list[Tensor]:
        x = self.SE(x)
        return [head(x) for head in self.heads]

    def draw(self, style: list[Tensor], y: Tensor) -> Tensor:
        return self.G(style[0] * self.phi(y[:, None, ::2, ::2].float()) + style[1])

    def translate(self, style: list[Tensor], y: Tensor, maps: Tensor) -> list[Tensor]:
        """Target by target. `maps` holds the statistics of each, as two whole feature maps."""
        images = []
        for k, (mean, squares) in enumerate(maps):
            moved, mu, sigma = style, mean.mean((1, 2)), squares.mean((1, 2)).sqrt()
            for block in self.DST:
                moved = [block(part, mu, sigma, k) for part in moved]
            images.append(self.draw(moved, y))
        return images


class Discriminator(nn.Module):
    """Sees an image as 16 tiles. Its domain head flattens each."""

    def __init__(self, crop: int) -> None:
        super().__init__()
        down = [nn.Sequential(SN(conv(a, b, True)), nn.LeakyReLU(0.2)) for a, b in pairwise((3, 64, 128, 256, 512))]
        self.trunk, self.patch = nn.Sequential(*down[:2]), nn.Sequential(*down[2:], SN(conv(512, 1)))
        self.domain = nn.Sequential(SN(nn.Linear(128 * (crop // 16) ** 2, 500)), nn.ReLU(), SN(nn.Linear(500, TARGETS)))

    def forward(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        x = self.trunk(x[0].unflatten(2, (4, -1)).unflatten(1, (4, -1)).permute(1, 3, 0, 2, 4).flatten(0, 1))
        return self.patch(x), F.cross_entropy(self.domain(x.flatten(1)), torch.full((16,), k, device=x.device))


def batch(crop: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A source image, its label, an image of each target, and the targets' statistics."""
    x, y = torch.randn(1 + TARGETS, 3, crop, crop), torch.randint(CLASSES, (1, crop, crop))
    maps = torch.rand(TARGETS, 2, 64, crop // 2, crop // 2)
    return x[:1].to(device), y.to(device), x[1:].to(device), maps.to(device)


def mtdt_steps(sizes: Sizes, device: torch.device, autocast: torch.autocast) -> Iterator[object]:
    net, D = MTDTNet().to(device), Discriminator(sizes.adas).to(device)
    P = torchvision.models.vgg19().features[:25].requires_grad_(False).to(device)
    adam_G, adam_D = (torch.optim.Adam(m.parameters(), 1e-3, (0.5, 0.999), weight_decay=1e-5) for m in (net, D))
    x_s, y, x_t, maps = batch(sizes.adas, device)
    for t in range(2, 10**6):
        with autocast:
            with torch.no_grad():
                for (mean, squares), x in zip(maps, x_t.split(1), strict=True):
                    feature, before = net.E(x)[0], mean.mean((1, 2), keepdim=True)
                    mean += (feature - mean) / t
                    squares += ((feature - before) * (feature - mean.mean((1, 2), keepdim=True))).abs()
                fakes = net.translate(net.style(x_s), y, maps)
            loss = x_s.new_zeros(())
            for k, fake in enumerate(fakes):
                for sign, (patch, domain) in ((-1, D(x_t[k : k + 1], k)), (1, D(fake, k))):
                    loss = loss + (F.relu(1 + sign * patch).mean() + domain) / TARGETS
        adam_D.zero_grad()
        loss.backward()
        adam_D.step()
        with autocast:
            style, content = net.style(x_s), P(x_s)
            loss = 10 * F.l1_loss(net.draw(style, y), x_s)
            for x in (x_s, *x_t.split(1)):
                loss = loss + 10 * F.l1_loss(net.G(net.E(x)), x)
            for k, fake in enumerate(net.translate(style, y, maps)):
                patch, domain = D(fake, k)
                loss = loss + (domain - patch.mean()) / TARGETS + F.mse_loss(P(fake), content)
        adam_G.zero_grad()
        adam_D.zero_grad()
        loss.backward()
        adam_G.step()
        yield loss.item()


class DeepLab(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        resnet = torchvision.models.resnet101(replace_stride_with_dilation=[False, True, True])
        self.backbone = nn.Sequential(*[*resnet.children()][:-2])
        for module in self.backbone.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.requires_grad_(False)
        convs = [nn.Conv2d(2048, 256, 1), *(nn.Conv2d(2048, 256, 3, 1, d, d) for d in (6, 12, 18, 24))]
        self.branches = nn.ModuleList(nn.Sequential(c, nn.GroupNorm(32, 256), nn.ReLU(True)) for c in convs)
        self.excite = nn.Sequential(nn.Linear(1280, 80), nn.ReLU(), nn.Linear(80, 1280), nn.Sigmoid())
        self.bottleneck = nn.Sequential(conv(1280, 256), nn.GroupNorm(32, 256), nn.Dropout2d(0.1))
        self.classify = nn.Conv2d(256, CLASSES, 1, bias=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.backbone(x)
        x = torch.cat([branch(x) for branch in self.branches], 1)
        features = self.bottleneck(x * self.excite(x.mean((2, 3)))[:, :, None, None])
        return features, self.classify(features)


def bars_steps(sizes: Sizes, device: torch.device, autocast: torch.autocast) -> Iterator[object]:
    """Translates online, runs the teacher twice, and trains on the source, its translations and the targets."""
    net, T = MTDTNet().to(device), DeepLab().to(device)
    teacher = copy.deepcopy(T).requires_grad_(False).eval()
    sgd = torch.optim.SGD(T.parameters(), 1e-4, 0.9, weight_decay=5e-4)
    x_s, y, x_t, maps = batch(sizes.adas, device)
    centroids = torch.randn(2, TARGETS, CLASSES, 256, device=device)

    def full(x: Tensor) -> Tensor:
        return F.interpolate(x, y.shape[1:], mode="bilinear", align_corners=True)

    while True:
        with autocast:
            with torch.no_grad():
                sides, labels = (torch.cat(net.translate(net.style(x_s), y, maps)), x_t), []
                for x, others in zip(sides, centroids.flip(0), strict=True):
                    features, logits = teacher(x)
                    predicted = full(logits).softmax(1).max(1).indices
                    distances = full((features[:, None] - others[..., None, None]).norm(dim=2))
                    q = (-distances).softmax(1).gather(1, predicted[:, None])[:, 0]
                    # Not a threshold, which random weights would never pass: half the pixels stay, as in training.
                    labels.append(predicted.masked_fill((distances.argmin(1) != predicted) & (q < q.mean()), 255))
                for x, label, own in zip(sides, labels, centroids, strict=True):
                    for features, cells, centroid in zip(teacher(x)[0], label[:, ::8, ::8], own, strict=True):
                        rows, members = features.permute(1, 2, 0)[cells != 255], F.one_hot(cells[cells != 255], CLASSES)
                        centroid.lerp_((rows[:, None] * members[..., None].float()).sum(0) / (len(rows) + 1), 0.01)
            loss = F.cross_entropy(full(T(torch.cat([x_s, sides[0]]))[1]), torch.cat([y, labels[0]]), ignore_index=255)
            loss = loss + 0.1 * F.cross_entropy(full(T(x_t)[1]), labels[1], ignore_index=255)
        sgd.zero_grad()
        loss.backward()
        sgd.step()
        yield loss.item()

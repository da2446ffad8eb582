"""What two or more scripts need: datasets, the segmentor, losses, UDAControlNet with its RCF, and run folders.

transformers, diffusers and torchvision are imported where they are used: each takes seconds to load.
"""

import argparse
import ctypes
import hashlib
import json
import math
import os
import platform
import re
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import tqdm

A = TypeVar("A")
B = TypeVar("B")
Module = TypeVar("Module", bound=nn.Module)
Size = tuple[int, int]  # width, height
FORMAT = 1  # of models, checkpoints and stage folders
IGNORE = 255


class InputError(SystemExit):
    """Ends a script with one line on stderr and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__("error: " + " ".join(message.splitlines()))


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Names the file or model behind whatever a library raises while loading it."""
    try:
        yield
    except Exception as error:
        raise InputError(f"cannot read {what}: {type(error).__name__}: {str(error)[:300]}") from error


# ------------------------------------------------------------------------------------------------------------ Datasets

CITYSCAPES = ("road", "sidewalk", "building", "wall", "fence", "pole", "traffic light", "traffic sign", "vegetation",
              "terrain", "sky", "person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle")  # fmt: skip
CAMVID = ("sky", "building", "pole", "road", "pavement", "tree", "sign", "fence", "car", "pedestrian", "bicyclist")
COLOURS = dict(zip(CITYSCAPES, ["804080", "f423e8", "464646", "66669c", "be9999", "999999", "faaa1e", "dcdc00",
                                "6b8e23", "98fb98", "4682b4", "dc143c", "ff0000", "00008e", "000046", "003c64",
                                "005064", "0000e6", "770b20"], strict=True))  # fmt: skip
COLOURS |= {"pavement": "f423e8", "tree": "6b8e23", "sign": "dcdc00", "pedestrian": "dc143c", "bicyclist": "ff0000"}
MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # ImageNet's, in RGB


@dataclass(frozen=True)
class Layout:
    """A dataset as downloaded. A frame's name is its path below `images`, without the extension."""

    images: str
    pattern: str
    labels: str
    endings: tuple[str, str]  # of an image's name, and of its label's
    size: Size  # frames are scaled to fit this for training
    classes: tuple[str, ...] = CITYSCAPES
    raw_ids: Sequence[int] = range(19)  # the id of each class in the label files
    void_ids: Sequence[int] = (IGNORE,)  # the other ids that may occur
    subdomains: dict[str, str] = field(default_factory=dict)  # how a name starts → prompt word
    splits: dict[str, tuple[str, str]] = field(default_factory=dict)  # extra split → folder, pattern


LABEL_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
DATASETS = {
    "cityscapes": Layout("leftImg8bit/{split}", "*/*_leftImg8bit.png", "gtFine/{split}",
                         ("_leftImg8bit", "_gtFine_labelIds"), (2048, 1024), raw_ids=LABEL_IDS, void_ids=range(34)),
    "acdc": Layout("rgb_anon", "*/{split}/*/*_rgb_anon.png", "gt", ("_rgb_anon", "_gt_labelTrainIds"), (1920, 1080),
                   subdomains={"fog": "foggy", "night": "night", "rain": "rainy", "snow": "snowy"}),
    "darkzurich": Layout("rgb_anon/{split}", "night/*/*_rgb_anon.png", "gt/{split}",
                         ("_rgb_anon", "_gt_labelTrainIds"), (1920, 1080), subdomains={"night": "night"}),
    "camvid": Layout("{split}", "*", "{split}annot", ("", ""), (480, 360), CAMVID, range(11), (11,),
                     subdomains={"0001TP": "dusk", "": "day"},
                     splits={"day": ("train", "00[01]6*"), "dusk": ("train", "0001TP*"),
                             "day-test": ("test", "Seq05VD*"), "dusk-test": ("test", "0001TP*")}),
}  # fmt: skip


class Dataset:
    """`NAME[:SPLIT]=ROOT` or a plain folder. No label file is touched until `label` is called."""

    def __init__(self, spec: str) -> None:
        named = None if os.path.isdir(spec) else re.fullmatch(r"([^/:=]+)(?::([^/=]+))?=(.+)", spec)
        self.name, split, path = named.groups() if named else (Path(spec).resolve().name, None, spec)
        self.spec, self.split, root = spec, split or "train", Path(path).expanduser()
        if not root.is_dir():
            raise InputError(f"{root} is not a folder")
        self.layout = row = DATASETS.get(self.name.lower())
        if row:
            folder, pattern = row.splits.get(self.split, (self.split, row.pattern.format(split=self.split)))
            self.folder, self.labels = root / row.images.format(split=folder), root / row.labels.format(split=folder)
            if not named and not self.folder.is_dir():  # a plain folder that happens to have a dataset's name
                self.layout = row = None
        self.size: Size | None = row.size if row else None
        self.classes: tuple[str, ...] = row.classes if row else ()
        if not row:
            if (root / self.split / "images").is_dir() or self.split != "train":
                root = root / self.split
            self.folder = root / "images" if (root / "images").is_dir() else root
            self.labels, pattern, self.classes = root / "labels", "**/*", read_classes(root)
            self.size = finished_run(root).get("training_size")  # generated data keeps its origin's scale
        self.files: dict[str, Path] = {}
        for file in sorted(self.folder.glob(pattern)):
            parts = file.relative_to(self.folder).parts
            if file.suffix.lower() in (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp") and not any(
                part.startswith(".") or part == "labels" for part in parts
            ):
                name = "/".join((*parts[:-1], file.stem))
                if self.files.setdefault(name, file) != file:
                    raise InputError(f"{file} and {self.files[name]} have the same name; keep one")
        self.names = list(self.files)
        if not self.names:
            raise InputError(f"no images for {spec}: nothing matches {self.folder / pattern}")

    def expect(self, classes: Sequence[str]) -> None:
        """Labels without a classes.txt are read as `classes`; any others must be in just those."""
        if self.classes and self.classes != tuple(classes):
            raise InputError(f"{self.spec} has the classes {list(self.classes)}, but this run has {list(classes)}")
        self.classes = tuple(classes)

    def subdomain(self, name: str) -> str:
        if self.layout:
            return next((word for start, word in self.layout.subdomains.items() if name.startswith(start)), self.name)
        return name.split("/")[0] if "/" in name else self.name

    def training_size(self, image: np.ndarray, scale: float = 1.0) -> Size:
        h, w = image.shape[:2]
        scale *= min(self.size[0] / w, self.size[1] / h) if self.size else 1
        return max(round(w * scale), 1), max(round(h * scale), 1)

    def image(self, name: str) -> np.ndarray:
        """(H, W, 3) uint8 RGB, upright as a viewer shows it."""
        with reading(self.files[name]):
            image = cv2.imdecode(np.fromfile(self.files[name], np.uint8), cv2.IMREAD_COLOR_RGB)
        if image is None:
            raise InputError(f"{self.files[name]} is damaged, or not an image")
        return image

    def label_file(self, name: str) -> Path:
        old, new = self.layout.endings if self.layout else ("", "")
        return self.labels / f"{name.removesuffix(old)}{new}.png"

    def label(self, name: str, image: np.ndarray | None = None) -> np.ndarray:
        """(H, W) uint8 class ids, 255 for void; checked against the size of `image`."""
        raw, void = (self.layout.raw_ids, self.layout.void_ids) if self.layout else (range(len(self.classes)), [IGNORE])
        return read_map(self.label_file(name), image, raw, void)

    def fingerprint(self, labels: bool = False) -> str:
        files = [*self.files.values(), *(map(self.label_file, self.names) if labels else ())]
        with reading(self.spec):
            return f"{len(self.names)} frames {seed_of(self.names, self.size, [f.stat().st_size for f in files]):x}"


class Conditions:
    """The prior (from 01) and the sketches (from 02) of one dataset."""

    def __init__(self, data: Dataset, prior: Path, edges: Path) -> None:
        self.prior, self.edges, self.classes = prior / "labels", edges / "edges", read_classes(prior)
        self.fingerprints = {}
        for flag, folder, script in (("prior", self.prior, "01_prior.py"), ("edges", self.edges, "02_hed.py")):
            made = finished_run(folder.parent).get("identity", {})
            self.fingerprints[flag] = f"{seed_of(made):x}"
            for name in data.names:
                if not (folder / f"{name}.png").is_file():
                    raise InputError(f"{folder / name}.png is missing: run {script} on {data.spec}")
        if not self.classes:
            raise InputError(f"{prior / 'classes.txt'} is missing: --prior takes the --out of 01_prior.py")

    def read(self, name: str, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        prior = read_map(self.prior / f"{name}.png", image, range(len(self.classes)))
        return prior, read_map(self.edges / f"{name}.png", image, range(256))


def read_map(path: Path, image: np.ndarray | None, ids: Sequence[int], void: Sequence[int] = ()) -> np.ndarray:
    """A one-channel PNG with `ids[c]` turned into c and `void` into 255. Any other value is an error."""
    with reading(path), Image.open(path) as file:  # Pillow keeps a palette's indices; OpenCV would give its colours
        raw = np.asarray(file)
    if raw.ndim != 2:
        raise InputError(f"{path} has {raw.shape[2]} channels; it must hold one id per pixel, not colours")
    if image is not None and raw.shape != image.shape[:2]:
        raise InputError(f"{path} is {raw.shape[1]}x{raw.shape[0]}, but its image is {image.shape[1]}x{image.shape[0]}")
    table = np.full(2**16, -1, np.int16)
    table[list(void)], table[list(ids)] = IGNORE, range(len(ids))
    mapped = table.take(raw)
    if mapped.min() < 0:
        raise InputError(f"{path} holds ids outside its {len(ids)} classes: {np.unique(raw[mapped < 0])[:8].tolist()}")
    return mapped.astype(np.uint8)


def read_classes(folder: Path) -> tuple[str, ...]:
    path = folder / "classes.txt"
    with reading(path):
        lines = path.read_text("utf-8-sig").strip().splitlines() if path.exists() else []
    names = tuple(line.strip() for line in lines)
    if not all(names) or len(set(names)) < len(names) or len(names) > IGNORE:
        raise InputError(f"{path} must hold at most 255 different names, one a line, with no blank line between")
    return names


def resize(array: np.ndarray, size: Size, how: int = cv2.INTER_LINEAR) -> np.ndarray:
    return array if array.shape[1::-1] == tuple(size) else cv2.resize(array, size, interpolation=how)


def resize_label(label: np.ndarray, size: Size) -> np.ndarray:
    return resize(label, size, cv2.INTER_NEAREST_EXACT)  # plain INTER_NEAREST is half a pixel off the image


def resize_smooth(array: np.ndarray, size: Size) -> np.ndarray:
    return resize(array, size, cv2.INTER_AREA if size[0] < array.shape[1] else cv2.INTER_CUBIC)


def colourise(label: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    palette = np.zeros((256, 3), np.uint8)
    palette[: len(classes)] = [list(bytes.fromhex(COLOURS.get(c, f"{seed_of(c) % 2**24:06x}"))) for c in classes]
    return palette[label]


def prefetch(load: Callable[[A], B], items: Iterable[A], workers: int) -> Iterator[B]:
    """`map`, in order, a few items ahead. Threads suffice: decoding and resizing release the GIL."""
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[B]] = deque()
        for item in items:
            pending.append(pool.submit(load, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def to_device(array: np.ndarray | Sequence[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


# ------------------------------------------------------------------------------------------------------- The segmentor

MIT_B5 = {"type": "mit", "hidden_sizes": [64, 128, 320, 512], "depths": [3, 6, 40, 3], "mlp_ratios": [4, 4, 4, 4],
          "num_attention_heads": [1, 2, 5, 8], "sr_ratios": [8, 4, 2, 1]}  # fmt: skip


class Backbone(nn.Module):
    """MiT from transformers or a ResNet from torchvision: image → features at strides 4, 8, 16 and 32."""

    def __init__(self, shape: dict[str, Any]) -> None:
        super().__init__()
        self.shape = shape
        self.net: Any
        if shape["type"] == "mit":
            from transformers import SegformerConfig, SegformerModel

            sizes = {key: value for key, value in shape.items() if key != "type"}
            self.net, self.widths = SegformerModel(SegformerConfig(**sizes, drop_path_rate=0.1)), shape["hidden_sizes"]
            for name, module in self.net.named_modules():
                if re.search(r"layernorm_|stages\.\d\.layer_norm", name):
                    module.eps = 1e-6  # as MIC; transformers has 1e-5 throughout
        else:
            from torchvision.models import get_model

            self.net = get_model(shape["type"])
            self.widths = [self.net.fc.in_features // k for k in (8, 4, 2, 1)]
            del self.net.fc

    @classmethod
    def pretrained(cls, name: str) -> "Backbone":
        """By hub id or folder, strictly; `random:mit-b5` or `random:resnet18` asks for random weights."""
        with reading(f"the backbone {name}"):
            if name.startswith("random:"):
                return cls(MIT_B5 if name == "random:mit-b5" else {"type": name.removeprefix("random:")})
            config = json.loads(model_file(name, "config.json").read_text())
            if config.get("model_type") == "segformer":
                from transformers import SegformerModel

                backbone = cls({"type": "mit"} | {key: config[key] for key in MIT_B5 if key != "type"})
                weights = load_strictly(SegformerModel, name).state_dict()
            elif re.fullmatch(r"resnet\d+", config.get("architecture", "")):
                backbone = cls({"type": config["architecture"]})
                weights = {k: v for k, v in load_file(model_file(name, "model.safetensors")).items() if k[:3] != "fc."}
            else:
                raise ValueError("it is neither a transformers MiT nor a timm ResNet")
            backbone.net.load_state_dict(weights)
            return backbone

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        if os.environ.get("FREEZE") and self.shape["type"] != "mit":
            self.net.eval()
        return self

    def forward(self, x: Tensor) -> list[Tensor]:
        net, features, x = self.net, [], x.contiguous(memory_format=torch.channels_last)
        if self.shape["type"] == "mit":
            for stage in net.stages:  # not stage(x), which copies its output out of channels-last
                x, h, w = stage.patch_embeddings(x)
                for block in stage.blocks:
                    x = block(x, h, w)
                features.append(x := stage.layer_norm(x).unflatten(1, (h, w)).permute(0, 3, 1, 2))
        else:
            x = net.maxpool(net.relu(net.bn1(net.conv1(x))))
            for layer in (net.layer1, net.layer2, net.layer3, net.layer4):
                features.append(x := layer(x))
        return features


def upsample(x: Tensor, size: Sequence[int]) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # autocast would widen whole feature maps to fp32
        return x if x.shape[-2:] == tuple(size) else F.interpolate(x, tuple(size), mode="bilinear")


class DilatedDepthwise(nn.Conv2d):
    """On a CPU this runs as an undilated 3×3 on each of the d² interleaved grids, which has a far faster kernel."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            return super().forward(x)
        (n, c, h, w), d = x.shape, self.dilation[0]
        x = F.pad(x.movedim(1, 3), (0, 0, 0, -w % d, 0, -h % d)).unflatten(2, (-1, d)).unflatten(1, (-1, d))
        grids = x.permute(0, 2, 4, 1, 3, 5).flatten(0, 2).movedim(3, 1)  # (B·d·d, C, H/d, W/d)
        x = F.conv2d(grids, self.weight, padding=1, groups=c).movedim(1, 3).unflatten(0, (n, d, d))
        return x.permute(0, 3, 1, 4, 2, 5).flatten(3, 4).flatten(1, 2)[:, :h, :w].contiguous().movedim(3, 1)


def conv_bn_relu(inputs: int, outputs: int, kernel: int = 1, dilation: int = 1, groups: int = 1) -> nn.Module:
    kind = DilatedDepthwise if groups > 1 else nn.Conv2d
    conv = kind(inputs, outputs, kernel, 1, dilation * (kernel // 2), dilation, groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), relu=nn.ReLU(inplace=True)))


class ASPP(nn.Module):
    """DAFormer's context-aware fusion: a 1×1 branch and three dilated, depthwise-separable ones."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.aspp_modules = nn.ModuleList([conv_bn_relu(inputs, width)])
        for dilation in (6, 12, 18):
            depthwise, pointwise = conv_bn_relu(inputs, inputs, 3, dilation, inputs), conv_bn_relu(inputs, width)
            self.aspp_modules.append(nn.Sequential(OrderedDict(depthwise_conv=depthwise, pointwise_conv=pointwise)))
        self.bottleneck = conv_bn_relu(4 * width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.bottleneck(torch.cat([branch(x) for branch in self.aspp_modules], 1))


class DAFormerHead(nn.Module):
    """Features → fp32 logits at stride 4. Without `aspp` it is HRDA's scale attention."""

    def __init__(self, widths: Sequence[int], embed: int, width: int, classes: int, aspp: bool) -> None:
        super().__init__()
        self.embed_layers = nn.ModuleList(nn.Linear(inputs, embed) for inputs in widths)
        self.fuse_layer = ASPP(4 * embed, width) if aspp else conv_bn_relu(4 * embed, width)
        self.dropout, self.conv_seg = nn.Dropout2d(0.1), nn.Conv2d(width, classes, 1)
        nn.init.normal_(self.conv_seg.weight, std=0.01)
        nn.init.zeros_(self.conv_seg.get_parameter("bias"))

    def forward(self, features: list[Tensor]) -> Tensor:
        embedded = [embed(f.movedim(1, 3)).movedim(3, 1) for embed, f in zip(self.embed_layers, features, strict=True)]
        x = torch.cat([upsample(e, features[0].shape[2:]) for e in embedded], 1)
        return self.conv_seg(self.dropout(self.fuse_layer(x))).float().contiguous()


@dataclass
class SegmentorConfig:
    classes: Sequence[str]
    backbone: dict[str, Any]
    pretrained: str  # where the backbone's ImageNet weights are, for the feature distance
    embed: int
    width: int
    hrda: bool
    scale: float  # of a dataset's training size
    window: int  # of sliding-window inference; 0 takes the image whole


class Prediction(NamedTuple):
    logits: Tensor  # (B, K, H, W)
    features: Tensor  # the backbone's last stage; with HRDA, of the context crop
    detail: Tensor | None = None  # HRDA's logits in `box` alone, at full resolution
    box: tuple[slice, ...] = ()


class Segmentor(nn.Module):
    """DAFormer, or HRDA around it. Images are normalised by `normalise`."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: SegmentorConfig, backbone: Backbone | None = None) -> None:
        super().__init__()
        self.config, self.backbone = config, backbone or Backbone(config.backbone)
        sizes = self.backbone.widths, config.embed, config.width, len(config.classes)
        self.head = DAFormerHead(*sizes, aspp=True)
        if config.hrda:
            self.scale_attention = DAFormerHead(*sizes, aspp=False)
        self.register_buffer("mean", torch.tensor(MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(STD).view(3, 1, 1), persistent=False)

    def normalise(self, rgb: Tensor) -> Tensor:
        """(B, 3, H, W) in 0..255 → the network's input."""
        return (rgb - self.mean) / self.std

    def context(self, x: Tensor) -> Tensor:
        return upsample(x, (x.shape[2] // 2, x.shape[3] // 2)) if self.config.hrda else x

    def forward(self, x: Tensor, corner: tuple[int, int] | None = None) -> Prediction:
        """HRDA sees one detail crop at `corner` (top, left) in training, and sliding ones without it."""
        size, features = x.shape[2:], self.backbone(self.context(x))
        context = self.head(features)  # stride 8 with HRDA
        if not self.config.hrda:
            return Prediction(upsample(context, size), features[-1])
        side, quarter, a = self.config.window // 2, (size[0] // 4, size[1] // 4), self.scale_attention(features).sigmoid()
        if corner is None:
            placed = slide(lambda crops: self.head(self.backbone(crops)), x, side, batch=9, stride=4)
            detail, box = None, ()
        else:
            top, left = corner
            box = (slice(None), slice(top, top + side), slice(left, left + side))
            detail = self.head(self.backbone(x[:, :, box[1], box[2]]))
            pad = (left, size[1] - side - left, top, size[0] - side - top)
            placed, detail = F.pad(detail, [p // 4 for p in pad]), upsample(detail, (side, side))
            a = a * F.pad(a.new_ones(side // 8, side // 8), [p // 8 for p in pad])
        fused = upsample((1 - a) * context, quarter) + upsample(a, quarter) * placed
        return Prediction(upsample(fused, size), features[-1], detail, box)

    def save(self, folder: Path) -> None:
        save_model(folder, "segmentor", asdict(self.config), self.state_dict())

    @classmethod
    def load(cls, path: Path) -> "Segmentor":
        """From a run folder or its model/."""
        config, weights = load_model(path, "model", "segmentor")
        with reading(path):
            model = cls(SegmentorConfig(**config))
            model.load_state_dict(weights)
        return model


def slide(predict: Callable[[Tensor], Tensor], x: Tensor, window: int, batch: int, stride: int = 1) -> Tensor:
    """Mean logits over half-overlapping windows, `batch` at a time. `stride` is that of `predict`'s output."""
    h, w = min(window, x.shape[2]), min(window, x.shape[3])
    tops, lefts = ([*range(0, n - side, window // 2), n - side] for n, side in zip(x.shape[2:], (h, w), strict=True))
    corners = list(product(tops, lefts))
    count = x.new_zeros(x.shape[2] // stride, x.shape[3] // stride)
    for start in range(0, len(corners), batch):
        chunk = corners[start : start + batch]
        logits = predict(torch.cat([x[:, :, top : top + h, left : left + w] for top, left in chunk]))
        if start == 0:
            total = logits.new_zeros(len(x), logits.shape[1], *count.shape)
        for (top, left), part in zip(chunk, logits.split(len(x)), strict=True):
            rows, columns = slice(top // stride, (top + h) // stride), slice(left // stride, (left + w) // stride)
            total[:, :, rows, columns] += part
            count[rows, columns] += 1
    return total.div_(count)


# -------------------------------------------------------------------------------------------------------------- Losses


def cross_entropy(logits: Tensor, label: Tensor, weight: Tensor | None = None) -> Tensor:
    """Mean over all pixels, void included, as MIC has it. So a crop with nothing to learn from gives 0, not NaN."""
    loss = F.cross_entropy(logits, label, ignore_index=IGNORE, reduction="none")
    return (loss if weight is None else loss * weight).mean()


def segmentation_loss(prediction: Prediction, label: Tensor, weight: Tensor | None = None) -> Tensor:
    loss, box = cross_entropy(prediction.logits, label, weight), prediction.box
    if prediction.detail is None:
        return loss
    return 0.9 * loss + 0.1 * cross_entropy(prediction.detail, label[box], None if weight is None else weight[box])


# ----------------------------------------------------------------------------------------------- RCF and UDAControlNet


class RCF(nn.Module):
    """Residual condition fusion: label and sketch → the control branch's input, at the latent's size."""

    def __init__(self, classes: int, channels: int, factor: int) -> None:
        from diffusers.models.controlnets.controlnet import ControlNetConditioningEmbedding as HintEncoder

        super().__init__()
        self.classes, widths = classes, (16, 32, 96, 256)[: factor.bit_length()]  # each width after the first halves
        self.E_seg, self.E_str = HintEncoder(channels, classes, widths), HintEncoder(channels, 1, widths)
        for encoder in (self.E_seg, self.E_str):
            # Ours: under torch's default the condition shrinks threefold a layer. The last layer stays zero.
            for conv in (encoder.conv_in, *encoder.blocks):
                nn.init.kaiming_normal_(conv.get_parameter("weight"))
        # Ours: the paper does not describe A. This is a gate in 0..1 for each position and channel.
        gate = nn.Conv2d(channels, channels // 4, 3, padding=1), nn.SiLU(), nn.Conv2d(channels // 4, channels, 1)
        self.A, self.K = nn.Sequential(*gate, nn.Sigmoid()), nn.Conv2d(channels, channels, 1)
        nn.init.zeros_(self.K.get_parameter("bias"))  # so that c_f starts at zero, like ControlNet's hint

    def fuse(self, c_seg: Tensor, c_str: Tensor) -> Tensor:
        return c_seg + self.K(c_str * (1 + self.A(c_str)) + c_seg)  # Eq. 1

    def forward(self, y: Tensor, h: Tensor) -> Tensor:
        """y: class ids, h: sketch in 0..255, both (B, H, W) uint8."""
        dtype = self.K.weight.dtype
        one_hot = y.new_zeros(*y.shape, self.classes, dtype=dtype).scatter_(3, y[..., None].long(), 1).movedim(3, 1)
        return self.fuse(self.E_seg(one_hot), self.E_str(h[:, None].to(dtype) / 255))


class UDAControlNet(nn.Module):
    """Stable Diffusion with a control branch φ, fed by RCF, and an unlocked decoder θ."""

    def __init__(self, sd: str, classes: Sequence[str]) -> None:
        from diffusers import AutoencoderKL, ControlNetModel, DDIMScheduler, UNet2DConditionModel
        from transformers import CLIPTextModel, CLIPTokenizer

        super().__init__()
        with reading(f"the diffusion model {sd}"):
            self.scheduler: Any = DDIMScheduler.from_pretrained(sd, subfolder="scheduler", clip_sample=False)
            self.tokenizer: Any = CLIPTokenizer.from_pretrained(sd, subfolder="tokenizer")
            self.clip = load_strictly(CLIPTextModel, sd, subfolder="text_encoder", dtype=torch.float32)
            self.vae = load_strictly(AutoencoderKL, sd, subfolder="vae")
            self.unet = load_strictly(UNet2DConditionModel, sd, subfolder="unet")
        if self.scheduler.config.prediction_type not in ("epsilon", "v_prediction"):
            raise InputError(f"{sd} predicts '{self.scheduler.config.prediction_type}', not noise or velocity")
        self.classes, self.captions_cut = classes, 0
        self.factor = 2 ** (len(self.vae.config.block_out_channels) - 1)  # pixels per latent cell
        self.grid = self.factor * 2 ** (len(self.unet.config.block_out_channels) - 1)
        self.rcf = RCF(len(classes), self.unet.config.block_out_channels[0], self.factor)
        self.controlnet: Any = ControlNetModel.from_unet(self.unet)
        self.controlnet.controlnet_cond_embedding = nn.Identity()  # RCF runs outside, once for all denoising steps
        # What 03 trains and saves. The rest is read from `sd` again.
        self.control = nn.ModuleDict({"controlnet": self.controlnet, "rcf": self.rcf})
        self.decoder = nn.ModuleDict({k: getattr(self.unet, k) for k in ("up_blocks", "conv_norm_out", "conv_out")})
        self.tuned = nn.ModuleDict({"control": self.control, "decoder": self.decoder})
        self.requires_grad_(False)
        self.tuned.requires_grad_(True)

    def check_size(self, size: Size) -> None:
        if size[0] % self.grid or size[1] % self.grid:
            raise InputError(f"--size {size[0]}x{size[1]}: this diffusion model needs multiples of {self.grid}")

    def prompt(self, subdomain: str, caption: str, label: np.ndarray) -> str:
        """'{Sub-domain} + BLIP prompt + {Label guidance}'. Where CLIP would drop the classes, the caption gives way."""
        counts = np.bincount(label.ravel(), minlength=len(self.classes))
        names, words = [name for name, count in zip(self.classes, counts, strict=False) if count], caption.split()
        for kept in range(len(words), -1, -1):
            text = ", ".join(part for part in (subdomain, " ".join(words[:kept]), *names) if part)
            if len(self.tokenizer(text, verbose=False).input_ids) <= self.clip.config.max_position_embeddings:
                self.captions_cut += kept < len(words)
                return text
        raise InputError(f"even without a caption this prompt is too long for CLIP; shorten the class names: {text}")

    def embed(self, prompts: Sequence[str]) -> Tensor:
        ids = self.tokenizer(prompts, padding="max_length", max_length=self.clip.config.max_position_embeddings)
        return self.clip(to_device(ids.input_ids, self.clip.device))[0].to(self.unet.dtype)

    def forward(self, z: Tensor, tau: Tensor, c_p: Tensor, c_f: Tensor) -> Tensor:
        """ε_{φ,θ}(z^τ, τ, c^p, c^f) of Eq. 2."""
        z = z.to(self.unet.dtype, memory_format=torch.channels_last)
        down, mid = self.controlnet(z, tau, c_p, c_f, return_dict=False)
        return self.unet(z, tau, c_p, down_block_additional_residuals=down, mid_block_additional_residual=mid)[0].float()

    @torch.no_grad()
    def sample(self, prompts: list[str], y: Tensor, h: Tensor, seeds: list[int], steps: int, guidance: float) -> Tensor:
        """Eq. 3 and 4: (B, H, W, 3) in about 0..255, unclamped so that the caller sees what is not finite."""
        shape = (self.unet.config.in_channels, y.shape[1] // self.factor, y.shape[2] // self.factor)
        z = torch.stack([torch.randn(shape, generator=torch.Generator().manual_seed(s)) for s in seeds]).to(y.device)
        branches = 1 if guidance == 1 else 2  # the empty prompt keeps the label and the sketch
        c_p, c_f = self.embed([""] * len(y) * (branches - 1) + prompts), torch.cat([self.rcf(y, h)] * branches)
        self.scheduler.set_timesteps(steps)
        for tau, on_device in zip(self.scheduler.timesteps, self.scheduler.timesteps.to(y.device), strict=True):
            epsilon = self(torch.cat([z] * branches), on_device, c_p, c_f).chunk(branches)
            z = self.scheduler.step(epsilon[0].lerp(epsilon[-1], guidance), tau, z).prev_sample
        z = (z / self.vae.config.scaling_factor).to(self.vae.dtype, memory_format=torch.channels_last)
        return (self.vae.decode(z).sample.float().movedim(1, 3) + 1) * 127.5


class Captioner:
    """BLIP, frozen and greedy."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import BlipForConditionalGeneration, BlipProcessor

        with reading(f"the captioner {name}"):
            self.processor: Any = BlipProcessor.from_pretrained(name)
            self.blip = load_strictly(BlipForConditionalGeneration, name).to(device, dtype)

    def __call__(self, images: Sequence[np.ndarray]) -> list[str]:
        tensors = [to_device(image, self.blip.device).movedim(2, 0) for image in images]
        pixels = self.processor.image_processor(tensors, input_data_format="channels_first", return_tensors="pt")
        ids = self.blip.generate(pixels.pixel_values.to(self.blip.dtype), max_new_tokens=20, do_sample=False)
        return self.processor.batch_decode(ids, skip_special_tokens=True)


# --------------------------------------------------------------------------------------------------------- Run folders


def seed_of(*keys: object) -> int:
    """The same number in every process, unlike hash()."""
    return int.from_bytes(hashlib.sha256(json.dumps(keys).encode()).digest()[:7])


def digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a name to write to. `path` is then whole or untouched, so a file that exists is a finished one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    yield partial
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text + "\n", "utf-8")


def write_png(path: Path, array: np.ndarray) -> None:
    with atomic(path) as partial:
        partial.write_bytes(cv2.imencode(".png", array[..., ::-1] if array.ndim == 3 else array)[1].tobytes())


def spread(items: Sequence[A], count: int = 4) -> Sequence[A]:
    """A few items from all over, for a preview."""
    return items[:: max(len(items) // count, 1)][:count]


def write_grid(path: Path, rows: Sequence[Sequence[np.ndarray]]) -> None:
    """Images or grey maps side by side, all at the first one's aspect ratio."""
    size = (384, max(round(384 * rows[0][0].shape[0] / rows[0][0].shape[1]), 1))
    tiles = [[resize_smooth(t if t.ndim == 3 else np.dstack([t] * 3), size) for t in row] for row in rows]
    write_png(path, np.vstack([np.hstack(row) for row in tiles]))


def read_record(path: Path) -> dict[str, Any]:
    with reading(path):
        record = json.loads(path.read_text("utf-8"))
        if record.pop("format") > FORMAT:
            raise InputError(f"{path} was written by a newer release; this one reads format {FORMAT}")
        return record


def finished_run(folder: Path) -> dict[str, Any]:
    """What the script that wrote `folder` recorded; nothing for a folder made by hand."""
    record = read_record(folder / "run.json") if (folder / "run.json").exists() else {}
    if not record.get("finished", True):
        raise InputError(f"{folder} is unfinished: run its command again to complete it")
    return record


def model_file(name: str, file: str) -> Path:
    """`name` is a hub id, a folder, or the file itself."""
    path = Path(name)
    return path / file if path.is_dir() else path if path.exists() else Path(hf_hub_download(name, file))


def model_name(name: str) -> str:
    """A hub id as it is, a local path in a form that holds from any folder."""
    return str(Path(name).resolve()) if os.path.exists(name) else name


def load_strictly(cls: Any, name: str, **options: Any) -> Any:
    """`from_pretrained` alone would fill missing tensors with random numbers."""
    model, report = cls.from_pretrained(name, output_loading_info=True, **options)
    if report["missing_keys"]:
        raise ValueError(f"{len(report['missing_keys'])} tensors are missing, for one {min(report['missing_keys'])}")
    return model


def save_model(folder: Path, kind: str, config: dict[str, Any], weights: dict[str, Any]) -> None:
    with atomic(folder / "model.safetensors") as partial:
        save_file({name: tensor.detach().contiguous() for name, tensor in weights.items()}, partial)
    write_text(folder / "model.json", json.dumps({"format": FORMAT, "kind": kind, **config}, indent=1))


def model_folder(path: Path, inside: str) -> Path:
    """`path` is a model's own folder, or a finished run with the model `inside`."""
    return path / inside if finished_run(path) else path


def load_model(path: Path, inside: str, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    folder = model_folder(path, inside)
    if not (folder / "model.json").is_file() or (config := read_record(folder / "model.json")).pop("kind", "") != kind:
        raise InputError(f"{path} holds no {kind}")
    with reading(folder / "model.safetensors"):
        return config, load_file(folder / "model.safetensors")


def number(kind: Callable[[str], Any], low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type with bounds."""

    def bounded(text: str) -> Any:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low} and {high}")
        return kind(text)

    bounded.__name__ = kind.__name__  # for argparse's message
    return bounded


COUNT, AMOUNT, SHARE = number(int, 1), number(float, 0), number(float, 0, 1)


def width_x_height(text: str) -> Size:
    width, height = map(COUNT, text.lower().split("x"))
    return width, height


def parser(doc: str | None) -> argparse.ArgumentParser:
    """The flags of every script."""

    class Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter): ...

    p = argparse.ArgumentParser(description=doc, formatter_class=Help, allow_abbrev=False)
    p.add_argument("--out", type=Path, required=True, help="run folder; the same command continues in it")
    p.add_argument("--precision", choices=["auto", "fp32", "bf16", "fp16"], default="auto",
                   help="auto: bf16 where the hardware has it, else fp16 on a GPU and fp32 on a CPU")  # fmt: skip
    p.add_argument("--workers", type=COUNT, default=min(os.cpu_count() or 1, 8), help="threads that read and write")
    return p


def hardware(precision: str) -> tuple[torch.device, torch.dtype]:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("several processes are not supported yet: start the script with python, not torchrun")
    cuda = torch.cuda.is_available()
    if not cuda and platform.libc_ver()[0] == "glibc":
        # Keep freed tensors' memory (M_MMAP_MAX, M_TRIM_THRESHOLD). Faulting it in anew costs a quarter of a step.
        ctypes.CDLL(None).mallopt(-4, 0)
        ctypes.CDLL(None).mallopt(-1, -1)
    if precision == "auto" and cuda:
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    elif precision == "auto":
        precision = "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    return torch.device("cuda" if cuda else "cpu"), dtype


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def place(model: Module, device: torch.device) -> Module:
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


class Run:
    """A script's --out. `inputs` replace the flags that name them with fingerprints, so paths may change."""

    FREE = ("out", "workers", "steps", "save_every", "preview_every", "checkpointing")  # may differ on a rerun

    def __init__(self, args: argparse.Namespace, data: Iterable[Dataset], /, **inputs: object) -> None:
        self.args, self.out = args, args.out
        for dataset in data:
            if self.out.resolve().is_relative_to(dataset.folder.resolve()):
                raise InputError(f"--out {self.out} lies among the images of {dataset.spec}")
        identity = {key: value for key, value in (vars(args) | inputs).items() if key not in self.FREE}
        record = {"format": FORMAT, "finished": False, "settings": vars(args), "identity": identity}
        self.record = json.loads(json.dumps(record, default=str))
        with reading(self.out):
            held = {name for name in os.listdir(self.out) if name[0] != "."} if self.out.exists() else set()
        if held and "run.json" not in held:
            raise InputError(f"--out {self.out} holds other files; name a new or empty folder")
        if held - {"run.json", "log.jsonl"}:  # a run that failed before its first result binds nothing
            old, new = read_record(self.out / "run.json")["identity"], self.record["identity"]
            if odd := [f"--{k.replace('_', '-')} was {old.get(k)}, is {new.get(k)}" for k in new | old
                       if old.get(k) != new.get(k)]:  # fmt: skip
                raise InputError(f"{self.out} holds a run with other settings or inputs: {'; '.join(odd[:4])}")
        self.sums: dict[str, Tensor] = {}
        self.start = self.logged = 0

    def write(self, **facts: object) -> None:
        self.record |= facts
        write_text(self.out / "run.json", json.dumps(self.record, indent=1))

    def resume(self, parts: dict[str, Any]) -> None:
        """Loads the last checkpoint, if there is one, into anything that has a state_dict."""
        if (path := self.out / "checkpoint.pt").exists():
            with reading(path):
                state = torch.load(path, "cpu", weights_only=True)
                self.start = self.logged = state["step"]
                for name, part in parts.items():
                    part.load_state_dict(state[name])
        if self.start > self.args.steps:
            raise InputError(f"{self.out} is already at step {self.start}, past --steps {self.args.steps}")

    def steps(self, load: Callable[[np.random.Generator], A]) -> Iterator[tuple[int, A, np.random.Generator]]:
        """Each step with its batch. All chance comes from (seed, step), so a resumed run repeats an unbroken one."""
        self.write()
        seed, steps = self.args.seed, range(self.start, self.args.steps)
        batches = prefetch(lambda t: load(np.random.default_rng(seed_of(seed, "data", t))), steps, self.args.workers)
        self.bar = tqdm(steps, self.out.name, self.args.steps, initial=self.start, unit="step", mininterval=1)
        for t, batch in zip(self.bar, batches, strict=True):
            torch.manual_seed(seed_of(seed, "torch", t))
            yield t, batch, np.random.default_rng(seed_of(seed, "step", t))

    def due(self, done: int, every: int) -> bool:
        return done % every == 0 or done == self.args.steps

    def log(self, done: int, terms: dict[str, Tensor], now: bool = False) -> None:
        """Sums on the device, and waits for it only every 50 steps and before anything is saved."""
        for name, value in terms.items():
            self.sums[name] = self.sums.get(name, 0) + value.detach()
        if self.sums and (now or self.due(done, 50)):
            means = {name: total.item() / (done - self.logged) for name, total in self.sums.items()}
            if bad := [name for name, mean in means.items() if not math.isfinite(mean)]:
                raise InputError(f"'{bad[0]}' is not finite by step {done}; the last checkpoint is kept. "
                                 "Try a lower learning rate or another --precision")  # fmt: skip
            self.bar.set_postfix(means, refresh=False)
            with (self.out / "log.jsonl").open("a") as file:
                print(json.dumps({"step": done, **means}), file=file)
            self.sums, self.logged = {}, done

    def save(self, done: int, parts: dict[str, Any]) -> None:
        self.log(done, {}, now=True)
        with atomic(self.out / "checkpoint.pt") as partial:
            torch.save({"format": FORMAT, "step": done} | {k: part.state_dict() for k, part in parts.items()}, partial)

"""What two or more scripts need: datasets, the segmentor, losses, RCF and TAD, run folders and processes.

transformers, diffusers, torchvision and TensorBoard are imported where they are used: each takes seconds to load.
"""

import argparse
import ctypes
import glob
import hashlib
import json
import math
import os
import platform
import re
import subprocess
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from functools import cache, cached_property
from importlib import metadata
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageOps
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import tqdm

A = TypeVar("A")
B = TypeVar("B")
Module = TypeVar("Module", bound=nn.Module)
Size = tuple[int, int]  # width, height
FORMAT = 1  # of models, checkpoints and stage folders
IGNORE = 255
MAX_PIXELS = 80_000_000  # in one image or mask
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # set by torchrun
Image.MAX_IMAGE_PIXELS = None  # `decode` has the lower limit, and the clearer message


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
SEVEN = ("flat", "construction", "object", "nature", "sky", "human", "vehicle")
CLASS_SETS = {19: CITYSCAPES, 7: SEVEN}
CAMVID = ("sky", "building", "pole", "road", "pavement", "tree", "sign", "fence", "car", "pedestrian", "bicyclist")
COLOURS = dict(zip(CITYSCAPES, ["804080", "f423e8", "464646", "66669c", "be9999", "999999", "faaa1e", "dcdc00",
                                "6b8e23", "98fb98", "4682b4", "dc143c", "ff0000", "00008e", "000046", "003c64",
                                "005064", "0000e6", "770b20"], strict=True))  # fmt: skip
COLOURS |= {"pavement": "f423e8", "tree": "6b8e23", "sign": "dcdc00", "pedestrian": "dc143c", "bicyclist": "ff0000",
            "flat": "804080", "construction": "464646", "object": "dcdc00", "nature": "6b8e23", "human": "dc143c",
            "vehicle": "00008e"}  # fmt: skip
MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # ImageNet's, in RGB


@dataclass(frozen=True)
class Layout:
    """A dataset as downloaded. A frame's name is its path below the image folder, without the extension."""

    places: Sequence[str]  # "image folder | pattern | label folder | label ending"; the first that is there serves
    size: Size  # frames are scaled to fit this for training
    ids: dict[tuple[str, ...], str]  # class set → the raw ids of each class, as in "7,8 11-13"
    void: Sequence[int]  # other ids that may occur; any further one is an error
    splits: Sequence[str] = ("train", "val", "test")  # NAME, or NAME=FOLDER, or NAME=FOLDER/PATTERN
    subdomains: dict[str, str] = field(default_factory=dict)  # how a name starts → prompt word
    broken: Sequence[str] = ()  # frames that are skipped
    lacks: Sequence[str] = ()  # classes that a model trained on it is not scored on
    channel: int | None = None  # OpenCV's index of the channel with the ids, if there are several


# The 7-class tables are MTAF's. They cannot be derived from the 19 classes.
LABEL_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
RAW_19 = " ".join(map(str, LABEL_IDS))
TRAIN_IDS = {CITYSCAPES: " ".join(map(str, range(19))), SEVEN: "0,1 2-4 5-7 8,9 10 11,12 13-18"}
IDD_NAMES = ("road,parking,drivable fallback,sidewalk,rail track,non-drivable fallback,person,animal,rider,motorcycle,"
             "bicycle,autorickshaw,car,truck,bus,caravan,trailer,train,vehicle fallback,curb,wall,fence,guard rail,"
             "billboard,traffic sign,traffic light,pole,polegroup,obs-str-bar-fallback,building,bridge,tunnel,"
             "vegetation,sky,fallback background,unlabeled,ego vehicle,rectification border,out of roi,license plate"
             ).split(",")  # fmt: skip
DATASETS = {
    "cityscapes": Layout(
        ["leftImg8bit/{split} | */*_leftImg8bit.* | gtFine/{split} | _gtFine_labelIds.png"], (2048, 1024),
        {CITYSCAPES: RAW_19, SEVEN: "7,8 11-13 17,19,20 21,22 23 24,25 26-33"}, range(34)),
    "acdc": Layout(
        ["rgb_anon | */{split}/*/*_rgb_anon.* | gt | _gt_labelTrainIds.png",
         "rgb_anon | {split}/**/*_rgb_anon.* | gt | _gt_labelTrainIds.png"], (1920, 1080), TRAIN_IDS, [IGNORE],
        subdomains={"fog": "foggy", "night": "night", "rain": "rainy", "snow": "snowy", "": "adverse weather"}),
    "darkzurich": Layout(
        ["rgb_anon/{split} | night/*/*_rgb_anon.* | gt/{split} | _gt_labelTrainIds.png"], (1920, 1080),
        TRAIN_IDS, [IGNORE], subdomains={"": "night"}),
    "nighttimedriving": Layout(
        ["leftImg8bit/test | night/*_leftImg8bit.* | gtCoarse_daytime_trainvaltest/test | _gtCoarse_labelTrainIds.png"],
        (1920, 1080), TRAIN_IDS, [IGNORE], ["test"], {"": "night"}),
    "bdd100k": Layout(
        ["images/10k/{split} | * | labels/sem_seg/masks/{split} | .png",
         "seg/images/{split} | * | seg/labels/{split} | _train_id.png"], (1280, 720), TRAIN_IDS, [IGNORE]),
    "gta5": Layout(
        ["images | * | labels | .png"], (2560, 1440),
        {CITYSCAPES: RAW_19, SEVEN: "7,8,22 11-13 17,19,20 21 23 24,25 26-28,31-33"}, range(35), ["train"],
        broken=[str(number) for number in (15188, 17705, *range(20801, 20861))]),
    "synthia": Layout(
        ["RGB | * | GT/LABELS | .png"], (2560, 1520),
        {CITYSCAPES: "3 4 2 21 5 7 15 9 6 16 1 10 17 8 18 19 20 12 11",
         SEVEN: "3,4,16 2,5,21 7,9,15 6 1 10,17 8,11,12,18-20"}, range(23), ["train"],
        lacks=("terrain", "truck", "train"), channel=2),
    "idd": Layout(
        ["leftImg8bit/{split} | */*_leftImg8bit.* | gtFine/{split} | _gtFine_polygons.json"], (1920, 1080),
        {CITYSCAPES: "0 3 29 20 21 26 25 24 32 5 33 6 8 12 13 14 17 9 10",
         SEVEN: "0,2,3 19-21,29 23-26 32 33 6,8 9-18"}, range(40)),
    "mapillary": Layout(
        [f"{s}/images | * | {s}/{v}labels | .png" for s in ("{folder}", "{split}") for v in ("v1.2/", "")],
        (2048, 1536),
        {CITYSCAPES: "13,24,41 2,15 17 6 3 45,47 48 50 30 29 27 19 20-22 55 61 54 58 57 52",
         SEVEN: "7-15,23,24,29 2-6,16-18 43-50 30 27 19-22 52-62"}, range(66),
        ["train=training", "val=validation", "test=testing"]),
    "camvid": Layout(
        ["{folder} | * | {folder}annot | .png"], (480, 360), {CAMVID: "0 1 2 3 4 5 6 7 8 9 10"}, [11],
        ["train", "val", "test", "day=train/00[01]6*", "dusk=train/0001TP*", "day-test=test/Seq05VD*",
         "dusk-test=test/0001TP*"], {"0001TP": "dusk", "": "day"}),
}  # fmt: skip
for _alias, _name in {"gta": "gta5", "bdd": "bdd100k", "dark_zurich": "darkzurich"}.items():
    DATASETS[_alias] = DATASETS[_name]  # read as a plain folder, their raw ids would pass for class ids


def find_images(folders: Sequence[Path], pattern: str) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for folder in folders:
        for found in glob.iglob(pattern, root_dir=folder, recursive=True):  # follows links, and skips hidden files
            file, parts = folder / found, found.split(os.sep)
            if file.suffix.lower() in (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp") and not any(
                part.lower() in ("labels", "__macosx") for part in parts
            ):
                name = "/".join((*parts[:-1], file.stem))
                if files.setdefault(name, file) != file:
                    raise InputError(f"{file} and {files[name]} have the same name; keep one")
    return dict(sorted(files.items()))


class Dataset:
    """`NAME[:SPLIT]=ROOT` or a plain folder. Only `label`, and methods given labels=True, open a label file."""

    name: str

    def __init__(self, spec: str) -> None:
        named = None if os.path.isdir(spec) else re.fullmatch(r"([^/:=]+)(?::([^/=]+))?=(.+)", spec)
        self.name, split, path = named.groups() if named else (Path(spec).resolve().name, None, spec)
        self.spec, self.split, root = spec, split or "train", Path(path).expanduser()
        if not root.is_dir():
            raise InputError(f"{root} is not a folder")
        self.files: dict[str, Path] = {}
        self.layout = DATASETS.get(self.name.lower())
        if (root / "classes.txt").exists() and (root / "images").is_dir():
            self.layout = None  # a plain folder that bears a dataset's name, as a translation does
        if self.layout:
            looked = self.list_download(root, self.layout)
        if not self.layout or not (self.files or named):
            looked = self.list_plain(root)
        elif not named and root / "images" in self.folders:
            raise InputError(f"{root} could be the {self.name} download or a plain folder, whose label ids differ: "
                             f"write {self.name}={root} for the first, or any other NAME= for the second")  # fmt: skip
        self.names = list(self.files)
        if not self.names:
            raise InputError(f"no images for {spec}: nothing matches {looked}")

    def list_download(self, root: Path, row: Layout) -> str:
        splits = {entry.partition("=")[0]: entry.rpartition("=")[2] for entry in row.splits}
        if self.split not in splits:
            raise InputError(f"{self.name} has no split '{self.split}'; write {self.name}:SPLIT=ROOT with {[*splits]}")
        folder, _, subset = splits[self.split].partition("/")
        places = [place.format(split=self.split, folder=folder).split(" | ") for place in row.places]

        def find(part: str) -> list[Path]:  # in the root, or in folders named after the zips
            return next(filter(None, (sorted(root.glob(top + part)) for top in ("", "[!_.]*/", "*/bdd100k/"))), [])

        for images, pattern, labels, ending in sorted(places, key=lambda place: not find(place[2])):
            self.folders, self.labels = find(images), find(labels) or [root / labels]
            self.endings = pattern.removesuffix(".*").rpartition("*")[2], ending
            if files := find_images(self.folders, subset or pattern):
                break
        self.files = {name: file for name, file in files.items() if name not in row.broken}
        if len(files) > len(self.files):
            say(f"{self.spec}: skipped {len(files) - len(self.files)} frames known to be broken")
        self.classes, self.lacks = next(iter(row.ids)), row.lacks
        self.size: Size | None = row.size
        return str(root / places[0][0] / (subset or places[0][1]))

    def list_plain(self, root: Path) -> str:
        shared = read_classes(root)
        if self.split != "train" or (root / "train").is_dir() and not (root / "images").is_dir():
            root = root / self.split  # so that a test split beside it never reaches training
        made = finished_run(root)  # generated data keeps the scale of the dataset that it came from
        if "targets" in made:
            raise InputError(f"{root} holds a folder for each of {made['targets']}; name one of those")
        self.layout, self.size, self.lacks = None, made.get("training_size"), made.get("lacks", ())
        self.folders = [root / "images" if (root / "images").is_dir() else root]
        self.labels, self.endings, self.classes = [root / "labels"], ("", ".png"), read_classes(root) or shared
        self.files = find_images(self.folders, "**/*")
        return str(self.folders[0] / "**/*")

    def offers(self, classes: Sequence[str]) -> bool:
        return tuple(classes) in self.layout.ids if self.layout else self.classes in ((), tuple(classes))

    def expect(self, classes: Sequence[str]) -> None:
        """Reads labels as `classes` from now on. A plain folder without a classes.txt is taken at its word."""
        if not self.offers(classes):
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
        """(H, W, 3) uint8 RGB."""
        file = decode(self.files[name])
        if file.mode in ("I", "F"):
            raise InputError(f"{self.files[name]} has 32-bit pixels, whose range is unknown; save it with 8 or 16 bits")
        if file.mode.startswith("I;16"):  # Pillow would clip these at 255
            file = Image.fromarray((np.asarray(file) >> 8).astype(np.uint8))
        return np.array(file if file.mode == "RGB" else file.convert("RGB"))

    def label_file(self, name: str) -> Path:
        stem, ending = name.removesuffix(self.endings[0]), self.endings[1]
        paths = [folder / (stem + e) for folder in self.labels for e in (ending, ending.upper())]
        return next((path for path in paths if path.exists()), paths[0])

    def label(self, name: str, image: np.ndarray | None = None) -> np.ndarray:
        """(H, W) uint8 class ids, 255 for void; checked against the size of `image`."""
        path, row = self.label_file(name), self.layout
        if not row:
            return read_map(path, image, len(self.classes), void=True)
        with reading(path):
            if path.suffix == ".json":
                raw = draw_polygons(json.loads(path.read_bytes()))
            elif row.channel is not None:  # three channels of 16 bits, which Pillow would cut to 8
                decode(path)  # for its checks
                raw = np.asarray(cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED))[:, :, row.channel]
            else:
                raw = np.asarray(decode(path))
        return map_ids(raw, id_table(row.ids[self.classes], tuple(row.void)), path, image)

    def scaled(self, name: str, scale: float, labels: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """A frame at its training size. Without `labels`, none is read, and the map is 0."""
        image = self.image(name)
        size = self.training_size(image, scale)
        label = resize_label(self.label(name, image), size) if labels else np.zeros(size[::-1], np.uint8)
        return resize(image, size), label

    def keep_labelled(self) -> "Dataset":
        """Drops BDD100K's few frames without a mask, as any download's. In a plain folder a gap is an error."""
        missing = {name for name in self.names if not self.label_file(name).exists()}
        if missing and (
            not self.layout or len(missing) > 0.01 * len(self.names) + 1 or len(missing) == len(self.names)
        ):
            raise InputError(f"{self.label_file(min(missing))} is missing ({len(missing)} of {len(self.names)} labels)")
        if missing:
            say(f"{self.spec}: skipped {len(missing)} frames without a label")
            self.names = [name for name in self.names if name not in missing]
        return self

    @cached_property
    def stamps(self) -> dict[str, str]:
        return {name: stamp(path) for name, path in self.files.items()}

    @cached_property
    def label_stamps(self) -> list[str]:
        return [stamp(self.label_file(name)) for name in self.names]

    def fingerprint(self, labels: bool = False) -> str:
        """Tells whether the files have changed, wherever they have been moved."""
        return f"{len(self.files)} frames {seed_of(self.stamps, self.label_stamps if labels else []):x}"

    def survey(self, workers: int, labels: bool) -> np.ndarray:
        """Reads every file once, so that a bad one stops the run before it starts. With labels, counts each frame's
        pixels: (frames, 256). The result is cached outside the dataset, until a file changes."""

        def count(name: str) -> np.ndarray:
            image = self.image(name)
            return np.bincount(self.label(name, image).ravel(), minlength=256) if labels else np.zeros(0, np.int64)

        paths = [*self.files.values(), *(map(self.label_file, self.names) if labels else ())]
        with reading(self.spec):
            changes = [(os.path.abspath(p), (s := p.stat()).st_size, s.st_ctime_ns) for p in paths]
        key = seed_of(FORMAT, changes, self.classes, self.layout and self.layout.ids[self.classes])
        known = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "controluda", f"{key:x}.npy")
        try:
            pixels = np.load(known)
        except (OSError, ValueError, EOFError):
            pixels = np.stack(
                [*progress(prefetch(count, self.names, workers), f"checking {self.name}", len(self.names))]
            )
            with suppress(InputError), atomic(known, tag=os.getpid()) as partial, partial.open("wb") as file:
                np.save(file, pixels)  # a read-only home only costs time
        if labels and not pixels[:, :IGNORE].any():
            raise InputError(f"the labels of {self.spec} are void throughout")
        if labels and not pixels[:, 1:IGNORE].any():
            say(f"warning: the labels of {self.spec} hold only 0 and 255, and 255 means 'ignore', not a class")
        return pixels


def source_classes(source: Dataset, flag: int | None) -> tuple[str, ...]:
    classes = CLASS_SETS[flag] if flag else source.classes or CITYSCAPES
    if not source.classes:
        say(f"{source.spec} has no classes.txt, so its ids are read as: {', '.join(classes)}")
    return classes


def named_targets(specs: Sequence[str]) -> dict[str, Dataset]:
    """Sorted by name, so that their order on the command line changes nothing."""
    targets = {data.name: data for data in map(Dataset, specs)}
    if len(targets) < len(specs):
        raise InputError(f"two of {list(specs)} have the same name; tell them apart with NAME=FOLDER")
    return dict(sorted(targets.items()))


def generated_folders(specs: Sequence[str]) -> list[str]:
    """A run of adas_mtdt.py stands for the folders of all its targets."""
    folders = []
    for spec in specs:
        folders += [str(Path(spec, name)) for name in finished_run(Path(spec)).get("targets", ())] or [spec]
    return folders


class Conditions:
    """The prior (from 01) and the sketches (from 02) of one dataset."""

    def __init__(self, data: Dataset, prior: Path, edges: Path) -> None:
        self.prior, self.edges, self.classes = prior / "labels", edges / "edges", read_classes(prior)
        self.fingerprints, images = {}, data.fingerprint()
        for flag, folder, script in (("prior", self.prior, "01_prior.py"), ("edges", self.edges, "02_hed.py")):
            made = finished_run(folder.parent).get("identity", {})
            for name in data.names:
                if not (folder / f"{name}.png").is_file():
                    raise InputError(f"{folder / name}.png is missing: run {script} on {data.spec}")
            if made.get("data", images) != images:
                raise InputError(f"{folder.parent} was made from other images: run {script} on {data.spec}")
            self.fingerprints[flag] = f"{seed_of([stamp(folder / f'{name}.png') for name in data.names]):x}"
        if not self.classes:
            raise InputError(f"{prior / 'classes.txt'} is missing: --prior takes the --out of 01_prior.py")

    def read(self, name: str, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        prior = read_map(self.prior / f"{name}.png", image, len(self.classes))
        return prior, read_map(self.edges / f"{name}.png", image, 256)


def decode(path: Path) -> Image.Image:
    """The one reader of images and masks: upright as a viewer shows them, with a palette's indices kept."""
    with reading(path), Image.open(path) as file:
        if file.width * file.height > MAX_PIXELS:
            raise InputError(f"{path} is {file.width}x{file.height}, past the limit of {MAX_PIXELS:,} pixels")
        ImageOps.exif_transpose(file, in_place=True)
        return file


def draw_polygons(annotation: dict[str, Any]) -> np.ndarray:
    """IDD ships no masks. This paints its polygons in order, as the dataset's own tool does."""
    size = annotation["imgWidth"], annotation["imgHeight"]
    if math.prod(size) > MAX_PIXELS:
        raise ValueError(f"its size is past the limit of {MAX_PIXELS:,} pixels")
    canvas = Image.new("L", size, IDD_NAMES.index("unlabeled"))
    for thing in annotation["objects"]:
        name = thing["label"] if thing["label"] in IDD_NAMES else thing["label"].removesuffix("group")
        if name in IDD_NAMES and not thing.get("deleted") and len(thing["polygon"]) >= 3:
            ImageDraw.Draw(canvas).polygon([tuple(point) for point in thing["polygon"]], IDD_NAMES.index(name))
    return np.asarray(canvas)


def read_map(path: Path, image: np.ndarray | None, count: int, void: bool = False) -> np.ndarray:
    """A one-channel PNG of values below `count`, or 255 if `void`."""
    table = id_table(" ".join(map(str, range(count))), (IGNORE,) if void else ())
    return map_ids(np.asarray(decode(path)), table, path, image)


@cache
def id_table(ids: str, void: tuple[int, ...]) -> np.ndarray:
    """Raw id → class, 255 for void, and −1 for an id that must not occur. `ids` is as in `Layout`."""
    table = np.full(2**16, -1, np.int16)
    table[list(void)] = IGNORE
    for c, group in enumerate(ids.split()):
        for span in group.split(","):
            table[int(span.split("-")[0]) : int(span.split("-")[-1]) + 1] = c
    return table


def map_ids(raw: np.ndarray, table: np.ndarray, path: Path, image: np.ndarray | None) -> np.ndarray:
    if raw.ndim != 2:
        raise InputError(f"{path} has {raw.shape[2]} channels; a mask holds one class id per pixel, not colours")
    if image is not None and raw.shape != image.shape[:2]:
        raise InputError(f"{path} is {raw.shape[1]}x{raw.shape[0]}, but its image is {image.shape[1]}x{image.shape[0]}")
    mapped = cv2.LUT(raw, table[:256]) if raw.dtype == np.uint8 else table.take(raw.astype(np.intp), mode="clip")
    if mapped.min() < 0:
        raise InputError(f"{path} holds ids outside the class list: {np.unique(raw[mapped < 0])[:8].tolist()}")
    return mapped.astype(np.uint8)


def read_classes(folder: Path) -> tuple[str, ...]:
    if not (path := folder / "classes.txt").exists():
        return ()
    with reading(path):
        lines = path.read_text("utf-8-sig").strip().splitlines()
    names = tuple(line.strip() for line in lines)
    if not names or not all(names) or len(set(names)) < len(names) or len(names) > IGNORE:
        raise InputError(f"{path} must hold 1 to 255 different names, one a line, with no blank line between")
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


class Crops:
    """Random crops and flips of datasets at their training size, padded where a frame is smaller.

    Without `labels`, no label is read: the map that comes with a crop is 0, and 255 on the padding.
    """

    def __init__(self, datasets: Sequence[Dataset], args: argparse.Namespace, labels: bool) -> None:
        self.frames = [(data, name) for data in datasets for name in data.names]
        self.pixels = np.concatenate([data.survey(args.workers, labels) for data in datasets])
        self.crop, self.scale, self.count, self.labels = args.crop, args.scale, args.batch, labels
        if args.batch % WORLD:
            raise InputError(f"--batch {args.batch} is global, so it must be a multiple of the {WORLD} processes")

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        data, name = self.frames[index]
        return data.scaled(name, self.scale, self.labels)

    def box(self, label: np.ndarray, rng: np.random.Generator) -> tuple[slice, slice]:
        top, left = (rng.integers(max(side - self.crop, 0) + 1) for side in label.shape)
        return slice(top, top + self.crop), slice(left, left + self.crop)

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        image, label = self.read(int(rng.integers(len(self.frames))))
        box = self.box(label, rng)
        return image[box], label[box]

    def batch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """This process's part of a global batch: images (B, H, W, 3) and maps (B, H, W), uint8."""
        images = np.empty((self.count // WORLD, self.crop, self.crop, 3), np.uint8)
        labels = np.full(images.shape[:3], IGNORE, np.uint8)
        for i, own in enumerate(mine(rng.spawn(self.count))):
            image, label = self.draw(own)
            if own.random() < 0.5:
                image, label = cv2.flip(image, 1), cv2.flip(label, 1)
            h, w = label.shape
            images[i, h:] = images[i, :, w:] = np.round(MEAN)  # zero once normalised
            images[i, :h, :w], labels[i, :h, :w] = image, label
        return images, labels


RCS_IN_FRAME, RCS_IN_CROP = 3000 / (2048 * 1024), 6000 / 1024**2  # shares that the drawn class must pass
MOST_OF_ONE_CLASS, TRIES = 0.75, 11  # in a source crop, which is drawn again up to so often


class RareClassCrops(Crops):
    """DAFormer's rare class sampling, with MIC's constants."""

    def __init__(self, datasets: Sequence[Dataset], args: argparse.Namespace) -> None:
        super().__init__(datasets, args, labels=True)
        pixels = self.pixels[:, :IGNORE]
        self.holds = pixels > RCS_IN_FRAME * self.pixels.sum(1, keepdims=True)  # (frames, classes)
        self.classes, self.p = np.flatnonzero(self.holds.any(0)), None  # a class with no qualifying image is skipped
        if args.rcs_temperature and len(self.classes):
            f = pixels.sum(0)[self.classes] / pixels.sum()
            self.p = torch.from_numpy((1 - f) / args.rcs_temperature).softmax(0).numpy()

    def varied_box(self, label: np.ndarray, rng: np.random.Generator) -> tuple[tuple[slice, slice], np.ndarray]:
        """A box, redrawn until no class fills most of it, and its pixels per class."""
        for _ in range(TRIES):
            box = self.box(label, rng)
            pixels = np.bincount(label[box].ravel(), minlength=256)[:IGNORE]
            if pixels.max() < MOST_OF_ONE_CLASS * pixels.sum():
                break
        return box, pixels

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        c = None if self.p is None else rng.choice(self.classes, p=self.p)
        image, label = self.read(rng.choice(len(self.frames) if c is None else np.flatnonzero(self.holds[:, c])))
        for _ in range(TRIES):
            box, pixels = self.varied_box(label, rng)
            if c is None or pixels[c] > RCS_IN_CROP * self.crop**2:
                break
        return image[box], label[box]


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

MIT = "nvidia/mit-b5"
MIT_B5 = {"type": "mit", "hidden_sizes": [64, 128, 320, 512], "depths": [3, 6, 40, 3], "mlp_ratios": [4, 4, 4, 4],
          "num_attention_heads": [1, 2, 5, 8], "sr_ratios": [8, 4, 2, 1]}  # fmt: skip
VIT_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "mlp_ratio", "use_swiglu_ffn", "patch_size",
             "image_size", "num_register_tokens")  # fmt: skip
HEAD_WIDTH, HRDA_CROP, DETAIL_WEIGHT = 256, 1024, 0.1  # the official code's
DINOV2_LR = 2e-5  # ours
PLAIN_ATTENTION = 4096  # tokens; past that, whole attention matrices take too much memory


def attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, *__: Any, **___: Any) -> tuple[Tensor, None]:
    """For transformers: (B, heads, N, D) → (B, N, heads, D). On a CPU, the fused kernel is the slow one in bf16."""
    if q.is_cuda or v.dtype != torch.bfloat16 or k.shape[2] > PLAIN_ATTENTION:
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2), None
    return ((q @ (k * k.shape[3] ** -0.5).mT).softmax(3) @ v).transpose(1, 2), None


def transformer(kind: str, **sizes: Any) -> Any:
    from transformers import AttentionInterface, AutoConfig, AutoModel

    AttentionInterface.register("plain", attention)
    return AutoModel.from_config(AutoConfig.for_model(kind, **sizes), attn_implementation="plain")


class Backbone(nn.Module):
    """Image → four feature maps, the first at stride 4. `shape` is all that it takes to build one again."""

    net: Any
    widths: Sequence[int]
    cell = 32  # a training crop is a multiple of this

    def __init__(self, shape: dict[str, Any]) -> None:
        super().__init__()
        self.shape, self.sizes = shape, {key: value for key, value in shape.items() if key != "type"}

    @staticmethod
    def build(shape: dict[str, Any]) -> "Backbone":
        return (MiT if shape["type"] == "mit" else DINOv2 if "dinov2" in shape["type"] else ResNet)(shape)

    @staticmethod
    def pretrained(name: str) -> "Backbone":
        """By hub id or folder, strictly; `random:mit-b5` or `random:resnet18` asks for random weights."""
        with reading(f"the backbone {name}"):
            if name.startswith("random:"):
                return Backbone.build(MIT_B5 if name == "random:mit-b5" else {"type": name.removeprefix("random:")})
            config = architecture(name)
            if (kind := config.get("model_type")) in ("segformer", "dinov2", "dinov2_with_registers"):
                from transformers import AutoModel

                shape = {key: config[key] for key in (MIT_B5 if kind == "segformer" else VIT_SIZES) if key in config}
                backbone = Backbone.build({"type": kind.replace("segformer", "mit")} | shape)
                weights = load_strictly(AutoModel, name).state_dict()
            elif re.fullmatch(r"resnet\d+", config.get("architecture", "")):
                backbone = ResNet({"type": config["architecture"]})
                weights = {k: v for k, v in load_file(model_file(name, "model.safetensors")).items() if k[:3] != "fc."}
            else:
                raise ValueError("it is neither a transformers MiT or DINOv2, nor a timm ResNet")
            backbone.net.load_state_dict(weights)
            return backbone

    def dilate(self, stride: int) -> "Backbone":
        return self

    def depths(self) -> dict[Tensor, int]:
        """For --layer-decay and --tuned-blocks: how many blocks lie above a parameter."""
        return {}


class MiT(Backbone):
    def __init__(self, shape: dict[str, Any]) -> None:
        super().__init__(shape)
        self.net, self.widths = transformer("segformer", **self.sizes, drop_path_rate=0.1), shape["hidden_sizes"]
        for name, module in self.net.named_modules():
            if re.search(r"layernorm_|stages\.\d\.layer_norm", name):
                module.eps = 1e-6  # as MIC; transformers has 1e-5 throughout

    def forward(self, x: Tensor, stages: int = 4) -> list[Tensor]:
        features, x = [], x.contiguous(memory_format=torch.channels_last)
        for stage in self.net.stages[:stages]:  # not stage(x), which copies its output out of channels-last
            x, h, w = stage.patch_embeddings(x)
            for block in stage.blocks:
                x = block(x, h, w)
            features.append(x := stage.layer_norm(x).unflatten(1, (h, w)).movedim(3, 1))
        return features


class ResNet(Backbone):
    def __init__(self, shape: dict[str, Any]) -> None:
        from torchvision.models import get_model

        super().__init__(shape)
        self.net = get_model(shape["type"])
        self.widths = [self.net.fc.in_features // k for k in (8, 4, 2, 1)]
        del self.net.fc

    def dilate(self, stride: int) -> "Backbone":
        """Keeps the last stages at `stride`, with dilation in place of their downsampling."""
        for layer, reached in ((self.net.layer3, 16), (self.net.layer4, 32)):
            for conv in layer.modules():
                if isinstance(conv, nn.Conv2d) and reached > stride:
                    conv.stride = (1, 1)
                    if conv.kernel_size == (3, 3):
                        conv.dilation = conv.padding = (reached // stride, reached // stride)
        return self

    def forward(self, x: Tensor, stages: int = 4) -> list[Tensor]:
        net = self.net
        x = net.maxpool(net.relu(net.bn1(net.conv1(x.contiguous(memory_format=torch.channels_last)))))
        return [x := layer(x) for layer in (net.layer1, net.layer2, net.layer3, net.layer4)[:stages]]


class DINOv2(Backbone):
    """The tokens after each quarter of the blocks, resampled to strides 4, 8, 8 and 8."""

    cell = 1  # it pads for itself

    def __init__(self, shape: dict[str, Any]) -> None:
        super().__init__(shape)
        self.net = transformer(shape["type"], **self.sizes)
        self.widths = [self.net.config.hidden_size] * 4

    def depths(self) -> dict[Tensor, int]:
        layers = [self.net.embeddings, *self.net.encoder.layer]
        return {p: above for above, layer in enumerate(reversed(layers)) for p in layer.parameters()}

    def forward(self, x: Tensor, stages: int = 4) -> list[Tensor]:
        (H, W), patch, blocks, features = x.shape[2:], self.net.config.patch_size, self.net.encoder.layer, []
        h, w = math.ceil(H / patch), math.ceil(W / patch)
        x = self.net.embeddings(F.pad(x, (0, w * patch - W, 0, h * patch - H)))  # or it would drop the last rows
        for i, stride in enumerate((4, 8, 8, 8)[:stages]):
            for block in blocks[i * len(blocks) // 4 : (i + 1) * len(blocks) // 4]:
                x = block(x)
            tokens = self.net.layernorm(x[:, -h * w :]).unflatten(1, (h, w)).movedim(3, 1)  # no class or register token
            rows, columns = math.ceil(H / stride), math.ceil(W / stride)
            zoom = rows * patch / H + 1e-9, columns * patch / W + 1e-9  # so that the cut falls where the padding starts
            features.append(F.interpolate(tokens, scale_factor=zoom, mode="bilinear")[:, :, :rows, :columns])
        return features


def upsample(x: Tensor, size: Sequence[int]) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # autocast would widen whole feature maps to fp32
        return x if x.shape[-2:] == tuple(size) else F.interpolate(x, tuple(size), mode="bilinear")


class DilatedDepthwise(nn.Conv2d):
    """A CPU is fast only without dilation. So it reads d pixels as one with d·C channels, and d rows as one."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            return super().forward(x)
        (n, c, h, w), d = x.shape, self.dilation[0]
        x = F.pad(x.movedim(1, 3), (0, 0, 0, d, 0, -h % d))  # d zeros keep a row's end from the next one's start
        folded = x.reshape(n, -1, w + d, d * c).movedim(3, 1)
        folded = F.conv2d(folded, self.weight.repeat(d, 1, 1, 1), padding=1, groups=d * c)
        return F.pad(folded.movedim(1, 3).reshape(x.shape), (0, 0, 0, -d, 0, h - x.shape[1])).movedim(3, 1)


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


class Head(nn.Module):
    """Backbone features → `decode` → the second-last layer → `classify` → fp32 logits."""

    def __init__(self, width: int, classes: int, bias: bool) -> None:
        super().__init__()
        self.dropout, self.conv_seg = nn.Dropout2d(0.1), nn.Conv2d(width, classes, 1, bias=bias)
        nn.init.normal_(self.conv_seg.weight, std=0.01)
        if self.conv_seg.bias is not None:
            nn.init.zeros_(self.conv_seg.bias)

    def decode(self, features: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def classify(self, x: Tensor) -> Tensor:
        return self.conv_seg(self.dropout(x)).float().contiguous()

    def forward(self, features: list[Tensor]) -> Tensor:
        return self.classify(self.decode(features))


class DAFormerHead(Head):
    """All four stages, fused at stride 4. Without `aspp` it is HRDA's scale attention."""

    def __init__(self, widths: Sequence[int], embed: int, width: int, classes: int, aspp: bool) -> None:
        super().__init__(width, classes, bias=True)
        self.embed_layers = nn.ModuleList(nn.Linear(inputs, embed) for inputs in widths)
        self.fuse_layer = ASPP(4 * embed, width) if aspp else conv_bn_relu(4 * embed, width)

    def decode(self, features: list[Tensor]) -> Tensor:
        embedded = [embed(f.movedim(1, 3)).movedim(3, 1) for embed, f in zip(self.embed_layers, features, strict=True)]
        return self.fuse_layer(torch.cat([upsample(e, features[0].shape[2:]) for e in embedded], 1))


class DeepLabHead(Head):
    """DeepLabv2 as ADAS has it from ProDA: five concatenated branches, squeeze-excitation and a bottleneck."""

    def __init__(self, inputs: int, width: int, classes: int) -> None:
        super().__init__(width, classes, bias=False)
        groups, joined = math.gcd(32, width), 5 * width
        convs = [nn.Conv2d(inputs, width, 1), *(nn.Conv2d(inputs, width, 3, 1, d, d) for d in (6, 12, 18, 24))]
        self.branches = nn.ModuleList(nn.Sequential(conv, nn.GroupNorm(groups, width), nn.ReLU(True)) for conv in convs)
        self.excite = nn.Sequential(nn.Linear(joined, joined // 16), nn.ReLU(), nn.Linear(joined // 16, joined))
        self.bottleneck = nn.Sequential(nn.Conv2d(joined, width, 3, padding=1), nn.GroupNorm(groups, width))

    def decode(self, features: list[Tensor]) -> Tensor:
        x = torch.cat([branch(features[-1]) for branch in self.branches], 1)
        return self.bottleneck(x * self.excite(x.mean((2, 3))).sigmoid()[:, :, None, None])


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
    head: str = "daformer"
    stride: int = 32  # of the backbone's last stage
    lacks: Sequence[str] = ()  # classes that its source does not have, left out of the mIoU
    crop: int = 0  # of its training, which --init continues
    frozen_bn: bool = False  # likewise


class Prediction(NamedTuple):
    logits: Tensor  # (B, K, H, W)
    features: Tensor  # the backbone's last stage; with HRDA, of the context crop
    decoded: Tensor  # the classifier's input, likewise
    detail: Tensor | None = None  # HRDA's logits in `box` alone, at full resolution
    box: tuple[slice, ...] = ()


class ImageNetInput(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(STD).view(3, 1, 1), persistent=False)

    def normalise(self, rgb: Tensor | np.ndarray) -> Tensor:
        """The network's input, from 0..255: a tensor (B, 3, H, W), or an array (B, H, W, 3) as it was read."""
        x = rgb if isinstance(rgb, Tensor) else to_device(rgb, self.mean.device).movedim(3, 1)
        return (x - self.mean) / self.std


class Segmentor(ImageNetInput):
    """DeepLabv2, DAFormer, or HRDA around that."""

    def __init__(self, config: SegmentorConfig, backbone: Backbone | None = None) -> None:
        super().__init__()
        self.config, self.backbone = config, (backbone or Backbone.build(config.backbone)).dilate(config.stride)
        sizes = self.backbone.widths, config.embed, config.width, len(config.classes)
        deeplab = config.head == "deeplab"
        self.head = DeepLabHead(self.backbone.widths[-1], *sizes[2:]) if deeplab else DAFormerHead(*sizes, aspp=True)
        if config.hrda:
            self.scale_attention = DAFormerHead(*sizes, aspp=False)

    def train(self, mode: bool = True) -> "Segmentor":
        super().train(mode)
        if self.config.frozen_bn and isinstance(self.backbone, ResNet):
            self.backbone.eval()  # nothing else in a ResNet depends on the mode
        return self

    def context(self, x: Tensor) -> Tensor:
        return upsample(x, (x.shape[2] // 2, x.shape[3] // 2)) if self.config.hrda else x

    def details(self, crops: Sequence[Tensor]) -> Sequence[Tensor]:
        """HRDA's logits of each detail crop, at stride 4, from one batch."""
        return self.head(self.backbone(torch.cat([*crops]))).chunk(len(crops))

    def forward(self, x: Tensor, corner: tuple[int, int] | None = None, details: Sequence[Tensor] = ()) -> Prediction:
        """HRDA sees one detail crop at `corner` (top, left) in training, and sliding ones without it. A caller that
        has their `details` already can pass them."""
        if not self.config.hrda:
            decoded = self.head.decode(features := self.backbone(x))
            return Prediction(upsample(self.head.classify(decoded), x.shape[2:]), features[-1], decoded)
        if corner:
            return self.with_one_detail(x, *corner)
        crops = windows(x, self.config.window // 2)
        placed = blend(crops, details or self.details([*crops.values()]), stride=4)
        return self.fuse(self.backbone(self.context(x)), placed, 1, x.shape[2:])

    def with_one_detail(self, x: Tensor, top: int, left: int) -> Prediction:
        (H, W), side = x.shape[2:], self.config.window // 2
        rows, columns = slice(top, top + side), slice(left, left + side)
        scales = [self.context(x), x[:, :, rows, columns]]
        if isinstance(self.backbone, ResNet):  # in one batch, BatchNorm would mix the two scales
            features, close_up = map(self.backbone, scales)
        else:
            both = self.backbone(torch.cat(scales))
            features, close_up = zip(*(f.chunk(2) for f in both), strict=True)
        detail, pad = self.head(close_up), (left, W - side - left, top, H - side - top)
        placed = F.pad(detail, [p // 4 for p in pad])
        inside = F.pad(detail.new_ones(side // 8, side // 8), [p // 8 for p in pad])
        fused = self.fuse(features, placed, inside, (H, W))
        return fused._replace(detail=upsample(detail, (side, side)), box=(slice(None), rows, columns))

    def fuse(self, features: list[Tensor], placed: Tensor, inside: Tensor | int, size: Sequence[int]) -> Prediction:
        """HRDA's scale attention a weighs the context's logits (stride 8) against the details' (stride 4)."""
        context = self.head.classify(decoded := self.head.decode(features))
        a, quarter = self.scale_attention(features).sigmoid() * inside, placed.shape[2:]
        fused = upsample((1 - a) * context, quarter) + upsample(a, quarter) * placed
        return Prediction(upsample(fused, size), features[-1], decoded)

    def parameter_groups(self, args: argparse.Namespace, undecayed: Iterable[Tensor] = ()) -> list[dict[str, Any]]:
        """Each with the `factor` of its learning rate."""
        groups: dict[tuple[object, ...], dict[str, Any]] = {}
        depths, undecayed = self.backbone.depths(), set(undecayed)
        for name, p in self.named_parameters():
            head = not name.startswith("backbone.")
            factor = args.head_lr_factor if head else args.layer_decay ** depths.get(p, 0)
            options = {"factor": factor} | ({"weight_decay": 0} if p in undecayed else {})
            groups.setdefault((head, *options.values()), {"params": [], **options})["params"].append(p)
        return [*groups.values()]

    def corner(self, rng: np.random.Generator) -> tuple[int, int]:
        """Of HRDA's detail crop in training: one for the whole batch, on the context's grid."""
        top, left = 8 * rng.integers(max(self.config.window // 16, 1), size=2)
        return int(top), int(left)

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


def segmentor_flags(p: argparse.ArgumentParser, backbone: str, crop: str) -> None:
    """Flags of both segmentor trainers. Those left unset are taken from --init."""
    add, switch = p.add_argument, argparse.BooleanOptionalAction
    add("--init", type=Path, help="segmentor to continue: a run folder or its model/")
    add("--backbone", help=f"MiT, ResNet or DINOv2, by hub id or folder, or random:resnet18; unset: {backbone}")
    add("--layer-decay", type=SHARE, default=0.9, help="of DINOv2's rate, block by block from the top (VFM-UDA++)")
    add("--tuned-blocks", type=COUNT, help="train only DINOv2's top blocks, which is faster (ours); unset: all of it")
    add("--head", choices=["daformer", "deeplab"], help="unset: the paper's on a ResNet, else daformer")
    add("--head-width", type=number(int, 4), help=f"unset: {HEAD_WIDTH} (official code)")
    add("--class-bias", action="store_true", help="a new daformer head starts at the source's class shares (ours)")
    add("--stride", type=int, choices=[8, 16, 32], help="of a ResNet's last stage; unset: 8 for deeplab, else 32")
    add("--hrda", action=switch, help="unset: on for MiT alone")
    add("--freeze-bn", action=switch, help="a ResNet keeps ImageNet's BatchNorm statistics (ours); unset: off")
    add("--classes", type=int, choices=CLASS_SETS, help="Cityscapes' 19 or MTAF's 7; unset: the source's own")
    add("--crop", type=COUNT, help=f"unset: {HRDA_CROP} with HRDA, else {crop}")
    add("--scale", type=number(float, 0.01), help="of each dataset's training size; unset: 1")


def parse_for_backbone(p: argparse.ArgumentParser, argv: Sequence[str] | None, dinov2: dict[str, Any]) -> Any:
    """`dinov2` replaces the paper's defaults when --backbone or --init is one."""
    p.epilog = "With DINOv2 the defaults are: " + " ".join(f"--{k.replace('_', '-')} {v}" for k, v in dinov2.items())
    args = p.parse_args(argv)
    with reading(args.init or f"the backbone {args.backbone}"):
        if args.init:
            kind = model_config(args.init, "model", "segmentor")["backbone"]["type"]
        else:
            kind = architecture(args.backbone).get("model_type", "") if args.backbone else ""
    p.set_defaults(**dinov2 if "dinov2" in kind else {})
    return p.parse_args(argv)


def build_segmentor(args: argparse.Namespace, source: Dataset, pretrained: str, head: str, crop: int) -> Segmentor:
    """From `segmentor_flags`, which it fills in. The other arguments are the calling paper's defaults."""
    if args.init:
        model = Segmentor.load(args.init)
        config = model.config
        fixed = {"head": config.head, "head_width": config.width, "stride": config.stride, "hrda": config.hrda}
        for flag, value in (fixed | {"classes": len(config.classes)}).items():
            if getattr(args, flag) not in (None, value):
                raise InputError(f"--{flag.replace('_', '-')} is {value} in {args.init}, and cannot change")
        config.pretrained = model_name(args.backbone or config.pretrained)
        config.lacks = [name for name in config.lacks if name in source.lacks]
    else:
        name, classes = model_name(args.backbone or pretrained), source_classes(source, args.classes)
        backbone, width = Backbone.pretrained(name), args.head_width or HEAD_WIDTH
        resnet = isinstance(backbone, ResNet)
        head = args.head or (head if resnet else "daformer")
        hrda = isinstance(backbone, MiT) and head == "daformer" if args.hrda is None else args.hrda
        stride = args.stride or (8 if head == "deeplab" and resnet else 32)
        if (hrda and head != "daformer") or (args.stride not in (None, 32) and not resnet):
            raise InputError("HRDA needs --head daformer, and --stride needs a ResNet")
        lacks = [name for name in source.lacks if name in classes]
        config = SegmentorConfig(classes, backbone.shape, name, embed=width, width=width, hrda=hrda, scale=1, window=0,
                                 head=head, stride=stride, lacks=lacks)  # fmt: skip
        model = Segmentor(config, backbone)
    if args.class_bias:
        # From zero, a rare class's weights turn negative in place of its bias, which a short run never mends.
        if args.init or (bias := model.head.conv_seg.bias) is None:
            raise InputError("--class-bias is for a new daformer head, so not for --init or deeplab")
        source.expect(config.classes)
        pixels = source.survey(args.workers, labels=True).sum(0)[: len(bias)]
        bias.data[:] = torch.from_numpy(pixels / pixels.mean()).clamp(min=1e-3).log()
    args.scale = config.scale = args.scale or config.scale
    args.crop = config.crop = args.crop or config.crop or (HRDA_CROP if config.hrda else crop)
    if args.crop % (cell := 64 if config.hrda else model.backbone.cell):
        raise InputError(f"--crop {args.crop} must be a multiple of {cell}, the backbone's coarsest cell")
    sliding = config.hrda or isinstance(model.backbone, DINOv2)  # which has learnt the positions of one crop
    config.window = max(args.crop, 64) if sliding else 0
    if args.tuned_blocks:
        if not (depths := model.backbone.depths()):
            raise InputError("--tuned-blocks needs a DINOv2")
        for p, above in depths.items():
            p.requires_grad_(above < args.tuned_blocks)
    config.frozen_bn = config.frozen_bn if args.freeze_bn is None else args.freeze_bn
    return model


def windows(x: Tensor, side: int) -> dict[tuple[int, int], Tensor]:
    """Half-overlapping views of x by their (top, left). The last of each row and column is moved back to the edge."""
    tops, lefts = ([*range(0, n - side, side // 2), max(n - side, 0)] for n in x.shape[2:])
    return {(top, left): x[:, :, top : top + side, left : left + side] for top, left in product(tops, lefts)}


def blend(crops: dict[tuple[int, int], Tensor], logits: Iterable[Tensor], stride: int = 1) -> Tensor:
    """The mean of the `logits` of those `windows`, which are at `stride`."""
    last = max(crops)
    size = [(start + side) // stride for start, side in zip(last, crops[last].shape[2:], strict=True)]
    for i, (corner, part) in enumerate(zip(crops, logits, strict=True)):
        if i == 0:
            total, count = part.new_zeros(*part.shape[:2], *size), part.new_zeros(size)
        rows, columns = (slice(at // stride, at // stride + n) for at, n in zip(corner, part.shape[2:], strict=True))
        total[:, :, rows, columns] += part
        count[rows, columns] += 1
    return total.div_(count)


# -------------------------------------------------------------------------------------------------------------- Losses


def cross_entropy(logits: Tensor, label: Tensor, weight: Tensor | None = None) -> Tensor:
    """Mean over all pixels, void included, as MIC has it. So a crop with nothing to learn from gives 0, not NaN."""
    loss = F.cross_entropy(logits, label, ignore_index=IGNORE, reduction="none")
    return (loss if weight is None else loss * weight).mean()


def kept_share(selected: Tensor, labels: Tensor) -> Tensor:
    """How many of the labelled pixels a filter has left."""
    return (selected != IGNORE).sum() / (labels != IGNORE).sum().clamp(min=1)


def segmentation_loss(prediction: Prediction, label: Tensor, weight: Tensor | None = None) -> Tensor:
    loss, box = cross_entropy(prediction.logits, label, weight), prediction.box
    if prediction.detail is None:
        return loss
    detail = cross_entropy(prediction.detail, label[box], None if weight is None else weight[box])
    return (1 - DETAIL_WEIGHT) * loss + DETAIL_WEIGHT * detail


# ------------------------------------------------------------------------------------------ TAD, RCF and UDAControlNet


class TAD(nn.Module):
    """Target-adaptive denormalisation. One pair of layers serves all targets."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc_sigma, self.fc_mu = nn.Linear(channels, channels), nn.Linear(channels, channels)

    def forward(self, f: Tensor, mu: Tensor, sigma: Tensor) -> Tensor:
        """f: (B, C, H, W); mu, sigma: (B, C), of the target that each row is bound for."""
        scale, bias = self.fc_sigma(sigma).float(), self.fc_mu(mu).float()
        # Eq. 6: scale · InstanceNorm(f) + bias. Batch norm of one image is just that, with a channels-last kernel.
        rows = zip(f.split(1), scale, bias, strict=True)
        return torch.cat([F.batch_norm(row, None, None, a, b, training=True) for row, a, b in rows])


DDIM_STEPS, GUIDANCE = 20, 9  # ours: those of ControlNet's demo


class RCF(nn.Module):
    """Residual condition fusion: label and sketch → the control branch's input, at the latent's size."""

    def __init__(self, classes: int, channels: int, factor: int, without: Sequence[str] = ()) -> None:
        from diffusers.models.controlnets.controlnet import ControlNetConditioningEmbedding as HintEncoder

        super().__init__()
        self.classes, self.without = classes, without
        widths = (16, 32, 96, 256)[: factor.bit_length()]  # each width after the first halves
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
        c_seg = self.E_seg(one_hot)
        if "sketch" in self.without:
            return c_seg
        c_str = self.E_str(h[:, None].to(dtype) / 255)
        return c_seg + c_str if "rcf" in self.without else self.fuse(c_seg, c_str)


class UDAControlNet(nn.Module):
    """Stable Diffusion with a control branch φ, fed by RCF, and an unlocked decoder θ. `without` is 03's flag."""

    def __init__(self, sd: str, classes: Sequence[str], without: Sequence[str] = ()) -> None:
        from diffusers import AutoencoderKL, ControlNetModel, DDIMScheduler, UNet2DConditionModel
        from transformers import CLIPTextModel, CLIPTokenizer

        super().__init__()
        with reading(f"the diffusion model {sd}"):
            self.scheduler: Any = DDIMScheduler.from_pretrained(sd, subfolder="scheduler", clip_sample=False)
            self.tokenizer: Any = CLIPTokenizer.from_pretrained(sd, subfolder="tokenizer")
            self.clip = load_strictly(CLIPTextModel, sd, subfolder="text_encoder", dtype=torch.float32)
            self.vae = load_strictly(AutoencoderKL, sd, subfolder="vae", low_cpu_mem_usage=False)  # needs no accelerate
            self.unet = load_strictly(UNet2DConditionModel, sd, subfolder="unet", low_cpu_mem_usage=False)
        if self.scheduler.config.prediction_type not in ("epsilon", "v_prediction"):
            raise InputError(f"{sd} predicts '{self.scheduler.config.prediction_type}', not noise or velocity")
        self.classes, self.without, self.captions_cut = classes, without, 0
        self.factor = 2 ** (len(self.vae.config.block_out_channels) - 1)  # pixels per latent cell
        self.grid = self.factor * 2 ** (len(self.unet.config.block_out_channels) - 1)
        # Tells this base from another of the same shape, to which the tuned weights would not belong.
        self.base = f"{seed_of(self.unet.conv_in.bias.tolist(), self.vae.decoder.conv_in.bias.tolist()):x}"
        self.rcf = RCF(len(classes), self.unet.config.block_out_channels[0], self.factor, without)
        self.controlnet: Any = ControlNetModel.from_unet(self.unet)
        self.controlnet.controlnet_cond_embedding = nn.Identity()  # RCF runs outside, once for all denoising steps
        # What 03 trains and saves. The rest is read from `sd` again.
        self.control = nn.ModuleDict({"controlnet": self.controlnet, "rcf": self.rcf})
        self.decoder = nn.ModuleDict({k: getattr(self.unet, k) for k in ("up_blocks", "conv_norm_out", "conv_out")})
        self.tuned = nn.ModuleDict({"control": self.control, "decoder": self.decoder})
        self.requires_grad_(False)
        self.tuned.requires_grad_(True)

    def pick_attention(self, size: Size, dtype: torch.dtype) -> None:
        """As `attention` does."""
        small = math.prod(size) <= PLAIN_ATTENTION * self.factor**2
        if small and self.unet.device.type == "cpu" and dtype == torch.bfloat16:
            self.unet.set_default_attn_processor()
            self.controlnet.set_default_attn_processor()

    def check(self, size: Size, ddim_steps: int) -> None:
        if ddim_steps >= self.scheduler.config.num_train_timesteps:
            raise InputError(f"{ddim_steps} DDIM steps must be fewer than the diffusion model's own time steps")
        if size[0] % self.grid or size[1] % self.grid:
            raise InputError(f"--size {size[0]}x{size[1]}: this diffusion model needs multiples of {self.grid}")

    def prompt(self, subdomain: str, caption: str, label: np.ndarray) -> str:
        """'{Sub-domain} + BLIP prompt + {Label guidance}'. Where CLIP would drop the classes, the caption gives way."""
        counts = np.bincount(label.ravel(), minlength=len(self.classes))
        guided, words = () if "label-prompt" in self.without else self.classes, caption.split()
        names = [name for name, count in zip(guided, counts, strict=False) if count]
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
        epsilon = self.unet(z, tau, c_p, down_block_additional_residuals=down, mid_block_additional_residual=mid)
        return epsilon.sample.float()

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


# ------------------------------------------------------------------------------------------- Run folders and processes


def seed_of(*keys: object) -> int:
    """The same number in every process, unlike hash()."""
    return int.from_bytes(hashlib.sha256(json.dumps(keys).encode()).digest()[:7])


def stamp(path: Path) -> str:
    """Of a file's size and last bytes, where a PNG has its checksum: quick enough for every frame of a dataset."""
    with reading(path), path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 4096, 0))
        return hashlib.sha256(size.to_bytes(8) + file.read()).hexdigest()[:12]


def digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


@contextmanager
def atomic(path: Path, sync: bool = False, tag: object = "") -> Iterator[Path]:
    """Yields a name to write to. `path` is then whole or untouched; with `sync`, even after a power cut."""
    partial = path.with_name(f".{path.name}.partial{tag}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        if sync:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except Exception as error:  # torch and safetensors have their own types for a full disk
        with suppress(OSError):
            partial.unlink()
        raise InputError(f"cannot write {path}: {error}") from error


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text + "\n", "utf-8")


def write_png(path: Path, array: np.ndarray) -> None:
    with atomic(path) as partial:
        partial.write_bytes(cv2.imencode(".png", array[..., ::-1] if array.ndim == 3 else array)[1].tobytes())


def spread(items: Sequence[A], count: int = 4) -> Sequence[A]:
    """A few items from all over, for a preview."""
    return items[:: max(len(items) // count, 1)][:count]


def write_grid(path: Path, rows: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Images or grey maps side by side, all at the first one's aspect ratio."""
    size = (384, max(round(384 * rows[0][0].shape[0] / rows[0][0].shape[1]), 1))
    tiles = [[resize_smooth(t if t.ndim == 3 else np.dstack([t] * 3), size) for t in row] for row in rows]
    write_png(path, grid := np.vstack([np.hstack(row) for row in tiles]))
    return grid


def readable(record: dict[str, Any], path: Path) -> dict[str, Any]:
    """`record` without its format number, if this release knows that format."""
    if record.pop("format") > FORMAT:
        raise InputError(f"{path} was written by a newer release; this one reads format {FORMAT}")
    return record


def read_record(path: Path) -> dict[str, Any]:
    with reading(path):
        return readable(json.loads(path.read_text("utf-8")), path)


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


def architecture(name: str) -> dict[str, Any]:
    return {} if name.startswith("random:") else json.loads(model_file(name, "config.json").read_bytes())


def model_name(name: str) -> str:
    """A hub id as it is, a local path in a form that holds from any folder."""
    return str(Path(name).resolve()) if os.path.exists(name) else name


def load_strictly(cls: Any, name: str, **options: Any) -> Any:
    """`from_pretrained` alone would fill missing tensors with random numbers."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    model, report = cls.from_pretrained(name, output_loading_info=True, **options)
    if report["missing_keys"]:
        raise ValueError(f"{len(report['missing_keys'])} tensors are missing, for one {min(report['missing_keys'])}")
    return model


def save_model(folder: Path, kind: str, config: dict[str, Any], weights: dict[str, Any]) -> None:
    if RANK:
        return
    with atomic(folder / "model.safetensors", sync=True) as partial:
        save_file({name: tensor.detach().contiguous() for name, tensor in weights.items()}, partial)
    write_text(folder / "model.json", json.dumps({"format": FORMAT, "kind": kind, **config}, indent=1))


def model_folder(path: Path, inside: str) -> Path:
    """`path` is a model's own folder, or a finished run with the model `inside`."""
    return path / inside if finished_run(path) else path


def model_digest(path: Path | None, inside: str = "model") -> str | None:
    return digest(path if path.is_file() else model_folder(path, inside) / "model.safetensors") if path else None


def model_config(path: Path, inside: str, kind: str) -> dict[str, Any]:
    file = model_folder(path, inside) / "model.json"
    if not file.is_file() or (config := read_record(file)).pop("kind", "") != kind:
        raise InputError(f"{path} holds no {kind}")
    return config


def load_model(path: Path, inside: str, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = model_config(path, inside, kind)
    with reading(file := model_folder(path, inside) / "model.safetensors"):
        return config, load_file(file)


def number(kind: Callable[[str], Any], low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type with bounds."""

    def bounded(text: str) -> Any:
        if not (low <= kind(text) <= high and math.isfinite(kind(text))):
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
    """Picks the device, and joins the other processes under torchrun."""
    cuda = torch.cuda.is_available()
    if cuda:
        if (local := int(os.environ.get("LOCAL_RANK", 0))) >= torch.cuda.device_count():
            raise InputError(f"there are more processes than this machine's {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(local)
    if WORLD > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if cuda else "gloo", timeout=timedelta(hours=24))  # shards end far apart
    if not cuda and platform.libc_ver()[0] == "glibc":
        # Keep freed tensors' memory (M_MMAP_MAX, M_TRIM_THRESHOLD). Faulting it in anew slows every step.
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


def mine(items: Any) -> Any:
    """This process's part of a global batch or list."""
    return items[RANK * len(items) // WORLD : (RANK + 1) * len(items) // WORLD]


def total(tensor: Tensor) -> Tensor:
    """The sum over all processes, in place."""
    if WORLD > 1:
        dist.all_reduce(tensor)
    return tensor


def average(tensors: Sequence[Tensor]) -> None:
    """Each one's mean over all processes, in place. Buckets mean few messages, and no second copy of them all."""
    for i in range(0, len(tensors), 64):
        bucket = tensors[i : i + 64]
        mean = total(torch.cat([t.flatten() for t in bucket])).div_(WORLD)
        for t, part in zip(bucket, mean.split([t.numel() for t in bucket]), strict=True):
            t.copy_(part.view(t.shape))


def barrier() -> None:
    if WORLD > 1:
        dist.barrier()


def launch(main: Callable[[], None]) -> None:
    """Leaves the process group only after success: after an error that could block, and hide it from torchrun."""
    main()
    if dist.is_initialized():
        dist.destroy_process_group()


def say(*words: object) -> None:
    if not RANK:
        print(*words, flush=True)


def progress(items: Iterable[A], title: str, count: int, start: int = 0) -> "tqdm[A]":
    return tqdm(items, title, count, initial=start, mininterval=1, disable=RANK > 0)


def provenance() -> dict[str, Any]:
    """What it takes to repeat a run. The commit is the checkout's, or the one that pip installed from git."""
    packages = ("torch", "torchvision", "diffusers", "transformers", "numpy", "pillow")
    versions, here, commit = {name: metadata.version(name) for name in packages}, Path(__file__).parent, None
    with suppress(OSError, KeyError, metadata.PackageNotFoundError):
        if (here / ".git").exists():
            describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            commit = subprocess.run(describe, cwd=here, capture_output=True, text=True).stdout.strip()
        else:
            installed = metadata.distribution("controluda")
            versions["controluda"] = installed.version
            commit = json.loads(installed.read_text("direct_url.json") or "{}")["vcs_info"]["commit_id"]
    return {"command": sys.argv, "processes": WORLD, "python": platform.python_version(), **versions, "commit": commit}


class Run:
    """A script's --out. `inputs` replace the flags that name them with fingerprints, so paths may change."""

    FREE = ("out", "workers", "steps", "save_every", "preview_every", "checkpointing")  # may differ on a rerun
    # What runs of 0.1.0 did, which lack these flags. Never edit a value.
    ADDED: dict[str, object] = {"layer_decay": 0.9, "solver": "ddim", "repeats": 1, "without": [], "class_bias": False}

    def __init__(self, args: argparse.Namespace, data: Sequence[Dataset], each: str = "", /, **inputs: object) -> None:
        """`each` is the subfolder, if any, that gets one PNG for each frame of --data."""
        self.args, self.out = args, args.out
        for dataset in data:
            if any(self.out.resolve().is_relative_to(folder.resolve()) for folder in dataset.folders + dataset.labels):
                raise InputError(f"--out {self.out} lies among the files of {dataset.spec}")
        identity = {key: value for key, value in (vars(args) | inputs).items() if key not in self.FREE}
        self.record = json.loads(json.dumps({"settings": vars(args), "identity": identity}, default=str))
        self.record["frames"] = data[0].stamps if each else {}
        with reading(self.out):
            held = {name for name in os.listdir(self.out) if name[0] != "."} if self.out.exists() else set()
        if held and "run.json" not in held:
            raise InputError(f"--out {self.out} holds other files; name a new or empty folder")
        if held - {"run.json", "log.jsonl", "tensorboard"}:  # a run that failed before its first result binds nothing
            before = read_record(self.out / "run.json")
            new = self.record["identity"]
            old = {key: value for key, value in self.ADDED.items() if key in new} | before.get("identity", {})
            done = {n: s for n, s in before.get("frames", {}).items() if (self.out / each / f"{n}.png").exists()}
            if each and not before.get("finished") and done.items() <= data[0].stamps.items():
                old["data"] = new["data"]  # a frame that stopped the run may be mended or removed
            if odd := [f"--{k.replace('_', '-')} was {old.get(k)}, is {new.get(k)}" for k in new | old
                       if old.get(k) != new.get(k)]:  # fmt: skip
                raise InputError(f"{self.out} holds a run with other settings or inputs: {'; '.join(odd[:4])}")
            self.record = before | self.record
        self.record["starts"] = [*self.record.get("starts", ()), provenance()]
        self.sums: dict[str, Tensor] = {}
        self.start = self.logged = 0

    def write(self, finished: bool = False, **facts: object) -> None:
        """All processes call this, and it waits for them."""
        self.record |= {"format": FORMAT, "finished": finished, **facts}
        self.record["starts"][-1]["peak_gpu_gib"] = torch.cuda.max_memory_allocated() / 2**30
        barrier()
        if not RANK:
            write_text(self.out / "run.json", json.dumps(self.record, indent=1))
        barrier()

    def resume(self, parts: dict[str, Any]) -> None:
        """`parts` are what a checkpoint holds: anything with a state_dict. Loads the last one, if there is one."""
        self.parts = parts
        if (path := self.out / "checkpoint.pt").exists():
            with reading(path):
                state = readable(torch.load(path, "cpu", weights_only=True), path)
                self.start = self.logged = state["step"]
                for name, part in parts.items():
                    if state[name]:  # a run that began on a card with bf16 has no scaler state
                        part.load_state_dict(state[name])
        elif self.record.get("finished"):
            raise InputError(f"{self.out} has finished and its checkpoint is gone, so this would start it anew and "
                             "overwrite its results; skip this command, or use another --out")  # fmt: skip
        if self.start > self.args.steps:
            raise InputError(f"{self.out} is already at step {self.start}, past --steps {self.args.steps}")

    def steps(self, load: Callable[[int, np.random.Generator], A]) -> Iterator[tuple[int, A, np.random.Generator]]:
        """Each step with its batch. All chance comes from (seed, step), so a resumed run repeats an unbroken one.
        The generator is the same in all processes; torch's own, which only dropout uses, is not."""
        from torch.utils.tensorboard import SummaryWriter

        self.write()
        if not RANK:
            self.board = SummaryWriter(self.out / "tensorboard", purge_step=self.start + 1)
            log = self.out / "log.jsonl"
            lines = log.read_text().splitlines() if log.exists() else []
            self.history = [line for line in lines if json.loads(line)["step"] <= self.start]  # the rest is repeated
        seed, steps = self.args.seed, range(self.start, self.args.steps)
        batches = prefetch(lambda t: load(t, np.random.default_rng(seed_of(seed, "data", t))), steps, self.args.workers)
        self.bar = progress(steps, self.out.name, self.args.steps, self.start)
        for t, batch in zip(self.bar, batches, strict=True):
            torch.manual_seed(seed_of(seed, "torch", t, RANK))
            yield t, batch, np.random.default_rng(seed_of(seed, "step", t))
        if not RANK:
            self.board.close()

    def update(self, scaler: torch.GradScaler, *optimisers: torch.optim.Optimizer) -> None:
        """One step of each optimiser, on the gradients' mean over all processes."""
        for optimiser in optimisers:
            if WORLD > 1:
                average([p.grad for group in optimiser.param_groups for p in group["params"] if p.grad is not None])
            scaler.step(optimiser)
            optimiser.zero_grad()
        scaler.update()
        first = optimisers[0].param_groups[0]
        self.lr = first["lr"] / (first.get("factor") or 1)  # the schedule's, before any layer decay

    def due(self, done: int, every: int) -> bool:
        return done % every == 0 or done == self.args.steps

    def log(self, done: int, terms: dict[str, Tensor], now: bool = False) -> None:
        """Sums on the device, and waits for it only every 50 steps, before a checkpoint, or `now`."""
        for name, value in terms.items():
            self.sums[name] = self.sums.get(name, 0) + value.detach().float()
        if not (now or self.due(done, 50) or self.due(done, self.args.save_every)):
            return
        values = total(torch.stack([*self.sums.values()])) / (WORLD * (done - self.logged))
        means, self.sums, self.logged = dict(zip(self.sums, values.tolist(), strict=True)), {}, done
        if bad := [name for name, mean in means.items() if not math.isfinite(mean)]:
            raise InputError(f"the term '{bad[0]}' is not finite by step {done}; any earlier checkpoint is kept. "
                             "Try a lower learning rate or another --precision, in a new --out")  # fmt: skip
        if not RANK:
            self.bar.set_postfix(means, refresh=False)
            self.history.append(json.dumps({"step": done, "lr": self.lr, **means}))
            write_text(self.out / "log.jsonl", "\n".join(self.history))
            for name, value in (means | {"lr": self.lr}).items():
                self.board.add_scalar(name, value, done)

    def show(self, done: int, file: str, rows: Sequence[Sequence[np.ndarray]]) -> None:
        self.board.add_image("preview", write_grid(self.out / file, rows), done, dataformats="HWC")

    def save(self, done: int) -> None:
        if not torch.stack([p.isfinite().all() for p in self.parts["model"].parameters()]).all():
            raise InputError(f"the weights are not finite at step {done}; any earlier checkpoint is kept")
        if not RANK:
            state = {"format": FORMAT, "step": done} | {name: part.state_dict() for name, part in self.parts.items()}
            with atomic(self.out / "checkpoint.pt", sync=True) as partial:
                torch.save(state, partial)


def training_flags(p: argparse.ArgumentParser, steps: int, why: str, save_every: int) -> None:
    p.add_argument("--steps", type=COUNT, default=steps, help=f"optimiser steps ({why})")
    p.add_argument(
        "--seed", type=number(int, 0, 2**63), default=0, help="of new weights, the data and all other chance"
    )
    p.add_argument("--save-every", type=COUNT, default=save_every, help="steps between checkpoints")


def start_training(args: argparse.Namespace) -> tuple[torch.device, torch.dtype, torch.GradScaler]:
    device, dtype = hardware(args.precision)
    torch.backends.cudnn.benchmark = True  # every batch has the same shape
    torch.manual_seed(args.seed)  # so all processes build the same weights
    return device, dtype, torch.GradScaler(device.type, enabled=dtype == torch.float16)


def decay(t: int, args: argparse.Namespace) -> float:
    """1, then linearly down to zero over the last `--decay` share of the steps."""
    return min(1, (args.steps - t) / max(args.decay * args.steps, 1))

#!/usr/bin/env python
"""Step 1: the prior Ỹ = M(X), and its score where there is ground truth.

segmentor + images → OUT/labels/<name>.png, OUT/classes.txt, OUT/preview.png [, OUT/metrics.json] [, OUT/model/]

    python 01_prior.py --model runs/mic --data acdc=data/acdc --out runs/prior_t
    python 01_prior.py --model mic_acdc.pth --data acdc:val=data/acdc --out runs/val

OUT/labels/ always holds the prediction. Given one of MIC's released .pth files, OUT/model/ holds it in our format, for
05's --init. The test split of Cityscapes, ACDC or Dark Zurich also gives OUT/submission.zip for its server.
On a CPU, `--precision auto` means fp32 here, so that a score does not depend on the processor.
"""

import argparse
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import IGNORE, Dataset, InputError, Segmentor


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    p = common.parser(__doc__)
    add = p.add_argument
    add("--model", type=Path, required=True, help="a run folder, its model/, or a .pth of MIC, HRDA or DAFormer")
    add("--data", required=True, help="NAME[:SPLIT]=ROOT or a plain folder")
    add(
        "--window",
        type=common.number(int, 0),
        help="sliding window, twice the stride and HRDA's detail crop; 0 is the whole image; unset: the model's",
    )
    add("--scale", type=common.number(float, 0.01), help="of the dataset's training size; unset: the model's")
    add("--batch", type=common.COUNT, default=2, help="windows in one pass")
    add("--colour", action="store_true", help="also write every prediction in colour, to OUT/colour/")
    add("--synthia", action="store_true", help="the .pth was trained on SYNTHIA: take the mean over its 16 classes")
    return p.parse_args(argv)


# ------------------------------------------------------------------------------------------ MIC's released checkpoints

RENAMES = (  # MIC's names → ours, applied in order
    (r"^backbone\.patch_embed(\d)\.", r"backbone.\1.patch_embeddings."),
    (r"^backbone\.norm(\d)\.", r"backbone.\1.layer_norm."),
    (r"^backbone\.block(\d)\.", r"backbone.\1.blocks."),
    (r"^backbone\.(\d)\.", lambda match: f"backbone.net.stages.{int(match[1]) - 1}."),
    (r"\.norm1\.", ".layernorm_before."),
    (r"\.norm2\.", ".layernorm_after."),
    (r"\.attn\.sr\.", ".attention.sequence_reduction.sequence_reduction."),
    (r"\.attn\.norm\.", ".attention.sequence_reduction.layer_norm."),
    (r"\.attn\.proj\.", ".attention.o_proj."),
    (r"\.attn\.(q|kv)\.", r".attention.\1_proj."),
    (r"\.norm\.", ".layer_norm."),
    (r"^decode_head\.(?=head\.|scale_attention\.)", ""),  # HRDA
    (r"^decode_head\.", "head."),  # DAFormer
    (r"(embed_layers\.\d)\.proj\.", r"\1."),
)


def convert(checkpoint: dict[str, Any]) -> Segmentor:
    """The student of a training or a published checkpoint, loaded strictly. Its sizes come from the tensors."""
    weights = {}
    for key, tensor in checkpoint.get("state_dict", checkpoint).items():
        key = key.removeprefix("module.")
        if key.startswith(("ema_model.", "imnet_model.")):
            continue
        key = key.removeprefix("model.")
        for old, new in RENAMES:
            key = re.sub(old, new, key)
        if ".kv_proj." in key:
            weights[key.replace(".kv_", ".k_")], weights[key.replace(".kv_", ".v_")] = tensor.chunk(2)
        else:
            weights[key] = tensor
    stages = [f"backbone.net.stages.{i}.blocks." for i in range(4)]
    mlps = [weights[f"{stage}0.mlp.fc1.weight"].shape for stage in stages]
    backbone = common.MIT_B5 | {
        "hidden_sizes": [width for _, width in mlps],
        "mlp_ratios": [hidden // width for hidden, width in mlps],
        "depths": [sum(k.startswith(stage) and k.endswith("fc1.weight") for k in weights) for stage in stages],
    }
    count, width = weights["head.conv_seg.weight"].shape[:2]
    classes = checkpoint.get("meta", {}).get("CLASSES") or common.CITYSCAPES
    if len(classes) != count:
        raise ValueError(f"it predicts {count} classes and does not name them")
    embed, hrda = len(weights["head.embed_layers.0.weight"]), "scale_attention.conv_seg.weight" in weights
    window = common.HRDA_CROP if hrda else 0
    model = Segmentor(common.SegmentorConfig(classes, backbone, common.MIT, embed, width, hrda, scale=1, window=window))
    model.load_state_dict(weights)
    return model


# ---------------------------------------------------------------------------------------------- Prediction and scores


def window_logits(model: Segmentor, crops: dict[tuple[int, int], Tensor], batch: int) -> Iterator[Tensor]:
    """Of each sliding window, `batch` at a time. Under HRDA, a detail crop that two windows share is computed once."""
    known: dict[tuple[int, int], Tensor] = {}  # by the detail crop's corner in the whole image

    def details(top: int, left: int) -> list[Tensor]:
        inner = common.windows(crops[top, left], model.config.window // 2)
        inner = {(top + down, left + right): crop for (down, right), crop in inner.items()}
        if new := {corner: crop for corner, crop in inner.items() if corner not in known}:
            known.update(zip(new, model.details([*new.values()]), strict=True))
        return [known[corner] for corner in inner]

    for start in range(0, len(crops), batch):
        chunk = [*crops][start : start + batch]
        of_each = [details(*corner) for corner in chunk if model.config.hrda]
        x = torch.cat([crops[corner] for corner in chunk])
        yield from model(x, details=[torch.cat(parts) for parts in zip(*of_each, strict=True)]).logits.split(1)


@torch.inference_mode()
def predict(model: Segmentor, image: np.ndarray, size: common.Size, batch: int) -> Tensor:
    """Logits (K, H, W) at the image's size, from the image resized to `size`."""
    x, (w, h), window = model.normalise(common.resize(image, size)[None]), size, model.config.window
    # Inside one window, HRDA needs sides that are multiples of 8, and MiT's attention at least 32 px of context.
    pad_w, pad_h = (max(64 - n, -n % 8 if model.config.hrda and n < window else 0) for n in size)
    x = F.pad(x, (0, pad_w, 0, pad_h))
    if window:
        crops = common.windows(x, window)
        logits = common.blend(crops, window_logits(model, crops, batch))
    else:
        logits = model(x).logits
    return common.upsample(logits[:, :, :h, :w], image.shape[:2])[0]


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """(true class, predicted class) counts. Void pixels count for nothing."""
    pairs = np.bincount((truth.astype(np.uint16) << 8 | predicted).ravel(), minlength=2**16)
    return pairs.reshape(256, 256)[:classes, :classes]


def scores(matrix: np.ndarray, classes: Sequence[str], lacks: Sequence[str] = ()) -> dict[str, Any]:
    """IoU in percent. Out of the mean stay classes that are neither there nor predicted, and those the source lacks."""
    hits, unions = matrix.diagonal(), matrix.sum(0) + matrix.sum(1) - matrix.diagonal()
    per_class = {c: float(100 * i / u) if u else None for c, i, u in zip(classes, hits, unions, strict=True)}
    mean_of = [c for c in classes if per_class[c] is not None and c not in lacks]
    miou = sum(per_class[c] or 0 for c in mean_of) / len(mean_of) if mean_of else None
    return {"miou": miou, "per_class": per_class, "mean_of": mean_of}


def report(metrics: dict[str, Any]) -> None:
    for name, iou in metrics["per_class"].items():
        note = "" if name in metrics["mean_of"] else "  (not in the mean)"
        print(f"{name:>20}  {'absent' if iou is None else f'{iou:6.2f}'}{note}")
    for title, part in [*metrics["per_subdomain"].items(), ("all", metrics)]:
        if part["mean_of"]:
            print(f"{'mIoU ' + title:>20}  {part['miou']:6.2f}  on {metrics['dataset']}:{metrics['split']}, "
                  f"{len(part['mean_of'])} of {len(part['per_class'])} classes")  # fmt: skip


def write_submission(out: Path, data: Dataset) -> None:
    """Cityscapes' server takes label ids, the others train ids. Dark Zurich's also wants the inputs of its
    uncertainty-aware score; with no pixel marked invalid, that score equals the plain one."""
    with common.atomic(out / "submission.zip") as partial, zipfile.ZipFile(partial, "w") as archive:
        for name in data.names:
            label = common.read_map(out / "labels" / f"{name}.png", None, 19)
            files = {"labelTrainIds/": label}
            if data.layout is common.DATASETS["cityscapes"]:
                files = {"": np.array(common.LABEL_IDS, np.uint8)[label]}
            elif data.layout is common.DATASETS["darkzurich"]:
                files |= {"labelTrainIds_invalid/": label, "confidence/": np.full(label.shape, 2**16 - 1, np.uint16)}
            for folder, array in files.items():
                png = cv2.imencode(".png", array, [cv2.IMWRITE_PNG_COMPRESSION, 6])[1]  # uploads have a size limit
                archive.writestr(f"{folder}{name.rpartition('/')[2]}.png", png.tobytes())
    print("for the test server:", out / "submission.zip")


def load(args: argparse.Namespace, data: Dataset) -> Segmentor:
    if args.model.is_file():
        with common.reading(f"{args.model} as a checkpoint of MIC"):
            model = convert(torch.load(args.model, "cpu", weights_only=True))
        if not model.config.hrda and data.layout and data.classes == common.CITYSCAPES:
            model.config.scale = 0.5  # DAFormer was trained on these datasets at half their size
    else:
        model = Segmentor.load(args.model)
    config = model.config
    if args.synthia:
        config.lacks = common.DATASETS["synthia"].lacks
    args.scale = config.scale = args.scale or config.scale
    args.window = config.window = config.window if args.window is None else args.window
    if (args.window or config.hrda) and (args.window < 64 or config.hrda and args.window % 16):
        raise InputError(f"--window {args.window} must be at least 64, and with HRDA a multiple of 16")
    return model


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    device, dtype = common.hardware(args.precision)
    if device.type == "cpu" and args.precision == "auto":
        dtype = torch.float32
    data = Dataset(args.data)
    model = common.place(load(args, data), device).eval()
    classes, words = tuple(model.config.classes), sorted({data.subdomain(name) for name in data.names})
    labelled = {name for name in data.names if data.label_file(name).exists()}
    if data.offers(classes):
        data.expect(classes)
    elif labelled:
        common.say(f"no score: {data.spec} is labelled with other classes than the model's")
        labelled = set()
    free = {"batch": None, "colour": None, "synthia": None}  # these change no label
    run = common.Run(args, [data], "labels", model=common.model_digest(args.model), data=data.fingerprint(), **free)
    run.write()

    def path(name: str) -> Path:
        return args.out / "labels" / f"{name}.png"

    def read(name: str) -> tuple[str, np.ndarray | None]:
        return name, None if path(name).exists() else data.image(name)

    def segment(name: str, image: np.ndarray | None) -> tuple[str, np.ndarray | None]:
        if image is None:
            return name, None
        with common.autocast(device, dtype):
            best, label = predict(model, image, data.training_size(image, args.scale), args.batch).max(0)
        if not best.isfinite().all():
            raise InputError(f"{args.model} gives non-finite logits on {data.files[name]}; try --precision fp32")
        return name, label.byte().cpu().numpy()

    def store(item: tuple[str, np.ndarray | None]) -> tuple[str, np.ndarray | int]:
        name, label = item
        if label is None:
            label = common.read_map(path(name), None, len(classes))
        else:
            common.write_png(path(name), label)
        if args.colour:
            common.write_png(args.out / "colour" / f"{name}.png", common.colourise(label, classes))
        return name, confusion(data.label(name, label), label, len(classes)) if name in labelled else 0

    names, counts = common.mine(data.names), np.zeros((len(words), len(classes), len(classes)), np.int64)
    stored = common.prefetch(store, starmap(segment, common.prefetch(read, names, args.workers)), args.workers)
    for name, matrix in common.progress(stored, args.out.name, len(names)):
        counts[words.index(data.subdomain(name))] += matrix
    counts = common.total(torch.from_numpy(counts).to(device)).cpu().numpy()

    if not common.RANK:
        common.write_text(args.out / "classes.txt", "\n".join(classes))
        if args.model.is_file():
            model.save(args.out / "model")
        rows = []
        for name in common.spread(data.names):
            maps = [common.read_map(path(name), None, len(classes))]
            if labelled:
                maps.append(data.label(name) if name in labelled else np.full_like(maps[0], IGNORE))
            rows.append([data.image(name), *(common.colourise(m, classes) for m in maps)])
        common.write_grid(args.out / "preview.png", rows)
        servers = [common.DATASETS[name] for name in ("cityscapes", "acdc", "darkzurich")]
        if data.split == "test" and data.layout in servers and classes == common.CITYSCAPES:
            write_submission(args.out, data)
        if counts.any():
            overall, *parts = (scores(m, classes, model.config.lacks) for m in (counts.sum(0), *counts))
            metrics = overall | {"dataset": data.name, "split": data.split, "frames": len(labelled)}
            metrics["per_subdomain"] = dict(zip(words, parts, strict=True)) if len(words) > 1 else {}
            common.write_text(args.out / "metrics.json", json.dumps(metrics, indent=1))
            report(metrics)
        if len(labelled) < len(data.names):
            print(f"{len(data.names) - len(labelled)} of {len(data.names)} frames have no ground truth to score")
    run.write(finished=True)


if __name__ == "__main__":
    common.launch(main)

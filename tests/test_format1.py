"""What users stored in format 1 must open in every later release. Never regenerate tests/format1: migrate on load."""

import json
import shutil

import numpy as np
import pytest
import torch

import common
from tests.helpers import ROOT, logged, mic, mtdt, prior, read, run

STORED = ROOT / "tests/format1"
FLAGS = ["--source", STORED / "data", "--init", STORED / "model", "--fd-weight", 0, "--precision", "fp32"]


def test_a_segmentor_predicts_as_it_did_and_its_stage_folder_is_accepted(tmp_path):
    flags, data = ["--model", STORED / "model", "--data", STORED / "data"], common.Dataset(str(STORED / "data"))
    fresh = read(run(prior, *flags, out=tmp_path / "a") / "labels/000.png")
    stored = read(STORED / "prior/labels/000.png")
    assert len(np.unique(stored)) > 2 and (fresh == stored).mean() > 0.999
    again = run(prior, *flags, out=shutil.copytree(STORED / "prior", tmp_path / "b"))
    assert common.finished_run(again)["identity"]["data"] == data.fingerprint()


def test_a_run_continues_from_its_checkpoint(tmp_path):
    out = run(mic, *FLAGS, "--steps", 2, out=shutil.copytree(STORED / "run", tmp_path / "run"))
    assert [entry["step"] for entry in logged(out)] == [1, 2]
    assert torch.load(out / "checkpoint.pt")["optimiser"]["state"][0]["step"] == 2


@pytest.mark.parametrize("kind", ["deeplab", "mtdt", "controlnet"])
def test_larger_models_keep_their_tensors_names_and_shapes(tiny, kind):
    deeplab = common.SegmentorConfig("abc", {"type": "resnet18"}, "", 32, 32, False, 1, 0, "deeplab", 8)
    model = {
        "deeplab": lambda: common.Segmentor(deeplab),
        "mtdt": lambda: mtdt.MTDTNet(3, 2),
        "controlnet": lambda: common.UDAControlNet(str(tiny.sd), "abc").tuned,
    }[kind]()
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    assert shapes == json.loads((STORED / "shapes.json").read_text())[kind]

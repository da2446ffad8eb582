"""The full-size recipes, on miniatures and with small models passed through FLAGS_*."""

import sys

import pytest

from tests import miniatures as mini
from tests.helpers import record, shell


@pytest.fixture(scope="module")
def recipe(tiny, tmp_path_factory):
    data = tmp_path_factory.mktemp("recipes") / "my data"
    for name in ("cityscapes", "acdc", "gta5", "idd", "mapillary", "darkzurich", "nighttimedriving", "bdd100k"):
        getattr(mini, name)(data / name)
    segmentor = "--head-width 8 --crop 64 --scale 0.05 --steps 2"
    env = {
        "PYTHON": sys.executable,
        "FLAGS_02": f"--hed {tiny.hed}",
        "FLAGS_03": f"--sd {tiny.sd} --captioner {tiny.captioner} --size 48x32 --steps 2 --preview-steps 1",
        "FLAGS_04": "--ddim-steps 1",
        "FLAGS_05": f"--backbone {tiny.backbone} {segmentor}",
        "FLAGS_MTDT": f"--perceptual {tiny.backbone} --crop 32 --scale 0.05 --steps 2",
        "FLAGS_BARS": f"--backbone random:resnet18 {segmentor}",
    }
    return lambda name, out, **more: shell("bash", f"recipes/{name}.sh", data, out, env=env | more).stdout


def test_acdc_and_then_unseen(recipe, tmp_path):
    out = tmp_path / "my runs"
    assert "IoU on acdc:val" in recipe("acdc", out) and (out / "results.png").exists()
    for row in ("source_only", "mic", "controluda"):
        assert record(out / "scores" / row, "metrics.json")["frames"] == 4
    assert record(out / "controlnet")["subdomains"] == ["foggy", "night", "rainy", "snowy"]
    assert recipe("unseen", out).count("\nmIoU ") == 5


def test_gta_with_7_classes(recipe, tmp_path):
    assert recipe("gta", tmp_path, CLASSES="7").count("\nmIoU ") == 3
    for name in ("cityscapes", "idd", "mapillary"):
        for row in ("source_only", "adas"):
            assert len(record(tmp_path / f"scores/{row}_{name}", "metrics.json")["per_class"]) == 7

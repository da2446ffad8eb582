"""The full-size recipes, on miniatures and with small models passed through FLAGS_*."""

import importlib
import sys
from pathlib import Path

import pytest

from tests import miniatures as mini
from tests.helpers import record, shell


@pytest.fixture(scope="module")
def setting(tiny, tmp_path_factory):
    data = tmp_path_factory.mktemp("recipes") / "my data"
    for name in ("cityscapes", "acdc", "gta5", "idd", "mapillary", "darkzurich", "nighttimedriving", "bdd100k"):
        getattr(mini, name)(data / name)
    segmentor = "--head-width 8 --crop 64 --scale 0.05 --steps 2"
    env = {
        "PYTHON": sys.executable,
        "FLAGS_02": f"--hed {tiny.hed}",
        "FLAGS_03": f"--sd {tiny.sd} --captioner {tiny.captioner} --size 48x32 --steps 2 --preview-steps 1",
        "FLAGS_04": "--ddim-steps 1",
        "BACKBONE": str(tiny.backbone),
        "FLAGS_05": segmentor,
        "FLAGS_MTDT": f"--perceptual {tiny.backbone} --crop 32 --scale 0.05 --steps 2",
        "FLAGS_BARS": segmentor,
    }
    return data, env


@pytest.fixture
def recipe(setting):
    data, env = setting
    return lambda name, out, **more: shell("bash", f"recipes/{name}.sh", data, out, env=env | more).stdout


def test_acdc_and_then_unseen(recipe, tmp_path):
    out = tmp_path / "my runs"
    assert "IoU on acdc:val" in recipe("acdc", out) and (out / "results.png").exists()
    for row in ("source_only", "mic", "controluda"):
        assert record(out / "scores" / row, "metrics.json")["frames"] == 4
    assert record(out / "controlnet")["subdomains"] == ["foggy", "night", "rainy", "snowy"]
    assert recipe("unseen", out).count("\nmIoU ") == 5


def test_gta_with_7_classes(recipe, tmp_path):
    assert recipe("gta", tmp_path, CLASSES="7", BACKBONE="random:resnet18").count("\nmIoU ") == 3
    for name in ("cityscapes", "idd", "mapillary"):
        for row in ("source_only", "adas"):
            assert len(record(tmp_path / f"scores/{row}_{name}", "metrics.json")["per_class"]) == 7


def commands(tmp_path, name, **variables):
    """What a recipe would run, with a `python` that only notes its arguments."""
    (fake := tmp_path / "python").write_text('#!/bin/sh\nprintf "%s\\t" "$@" >> "$0.log"; echo >> "$0.log"\n')
    fake.chmod(0o755)
    data = variables.pop("DATA")
    shell("bash", f"recipes/{name}.sh", data, tmp_path / "out", env={"PYTHON": str(fake)} | variables)
    return [line.split("\t")[:-1] for line in (tmp_path / "python.log").read_text().splitlines()]


@pytest.mark.parametrize(
    "name, variables, scored",
    [
        ("acdc", {"TARGET": "darkzurich"}, {"controluda": "darkzurich"}),
        ("acdc", {"SOURCE": "gta5", "TARGET": "cityscapes"}, {"controluda": "cityscapes"}),
        ("acdc", {"BACKBONE": "dinov2"}, {"controluda": "acdc"}),
        ("gta", {"SOURCE": "cityscapes"}, {"adas_idd": "idd", "adas_mapillary": "mapillary"}),
        (
            "gta",
            {"SOURCE": "idd", "BACKBONE": "dinov2"},
            {"adas_cityscapes": "cityscapes", "adas_mapillary": "mapillary"},
        ),
        ("gta", {"SOURCE": "mapillary", "TARGETS": "idd"}, {"adas_idd": "idd"}),
    ],
)
def test_variables_choose_the_experiment(tiny, setting, tmp_path, name, variables, scored):
    """The recipe's commands run in this process, which saves importing torch for each."""
    data, env = setting
    backbone = getattr(tiny, variables.get("BACKBONE", "backbone"))
    env = env | variables | {"BACKBONE": str(backbone), "DATA": data}
    del env["PYTHON"]
    for first, *flags in commands(tmp_path, name, **env):
        module, flags = (flags[1], flags[2:]) if first == "-P" else (Path(first).stem, flags)
        importlib.import_module(module).main(flags)
    out = tmp_path / "out"
    found = {path.name: record(path, "metrics.json")["dataset"] for path in out.glob("scores/[ac]*")}
    settings = record(out / ("controluda" if name == "acdc" else "adas"))["settings"]
    assert found == scored and settings["backbone"] == str(backbone)
    assert (settings.get("setting") == "gta") == (variables.get("SOURCE") == "gta5")

"""tools/memory.py runs the scripts' own code on fake tensors, so a change to that code can break it."""

from tests.helpers import SHARED, needs_shared, python


@needs_shared
def test_sampling_needs_more_than_its_weights_and_fits_24_gb():
    weights = 2 * (860 + 361 + 123 + 84 + 250) * 1e6 / 2**30  # UNet, ControlNet, CLIP, VAE and BLIP, in bf16
    printed = python("-m", "tools.memory", "--sd", SHARED / "fixtures/sd15", "--stages", "04").stdout
    assert weights < float(printed.split()[1]) < 22

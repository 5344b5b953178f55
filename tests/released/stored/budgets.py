"""A user's tests, whose figures are in baseline.json."""

import pytest


@pytest.mark.parametrize(
    ("model", "keywords"),
    [
        ("network.tflite", {"tuning": "tuning-qemu-m4.json"}),
        ("digits.tflite", {"name": "small", "optimize": "ram", "keep_dead_channels": True}),
        ("digits.tflite", {"ram_limit": 2000, "hardware": {"fpu": False}}),
    ],
)
def test_figures(kiln, model, keywords):
    # The subject is that each entry is found, not what a later compiler makes of the model.
    kiln.deploy(model, **keywords).assert_no_regression("baseline.json", tolerance=1)

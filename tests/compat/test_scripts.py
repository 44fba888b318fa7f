"""The demo and the plain example resume the folders that they wrote in each release."""

import pytest
import torch

from tests.compat.scripts import STOP_STEP, run_demo, run_plain_example
from tests.demo_support import latest, status, steps_in
from trainmon.runs.errors import CommandError

pytestmark = pytest.mark.slow


def counts():
    ended = status()
    return ended["step"], ended["counters"]["steps"], ended["restarts"]


def test_the_demo_resumes_to_the_weights_of_an_undisturbed_run(stored, tmp_path):
    run_demo(stored / "demo", 15)
    assert counts() == (15, 15 - STOP_STEP, 1)

    run_demo(tmp_path / "undisturbed", 15)
    resumed, undisturbed = latest(stored / "demo"), latest(tmp_path / "undisturbed")
    # Not bit for bit, since another build of torch may have begun it. The attention keys' bias has
    # only rounding errors for a gradient, which Adam blows up, so the biases are left out.
    for name in (name for name in resumed["model"] if not name.endswith("bias")):
        torch.testing.assert_close(
            resumed["model"][name], undisturbed["model"][name], rtol=0, atol=5e-5
        )
    assert resumed["scheduler"]["_last_lr"] == undisturbed["scheduler"]["_last_lr"]


def test_the_demo_refuses_other_data(stored):
    before = set((stored / "demo").rglob("*"))
    with pytest.raises(CommandError, match="trained on other data"):
        run_demo(stored / "demo", 15, text=b"other" * 1000)
    assert set((stored / "demo").rglob("*")) == before


def test_the_plain_example_resumes(stored):
    run_plain_example(stored / "plain-example", 70)
    assert counts() == (70, 70 - STOP_STEP, 1)
    assert (status()["epoch"], status()["samples"]) == (1, 70 * 32)
    assert steps_in(latest(stored / "plain-example/checkpoints")) == 70

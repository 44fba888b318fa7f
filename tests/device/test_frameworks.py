"""The Trainers of transformers and Lightning over the simulated GPU."""

import pytest
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tests.integrations.conftest import hf, pl  # noqa: F401
from tests.integrations.support import warnings

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("frameworks"),
    pytest.mark.filterwarnings("ignore:::.*lightning.*"),
]


@pytest.fixture(params=["hf", "pl"])
def framework(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(("wait", "share"), [(0.2, 0), (4, 0.75)])
def test_the_starved_share_leaves_out_saves_and_evaluations(
    framework, tmp_path, clock, gpu, monkeypatch, wait, share
):
    fetch = _BaseDataLoaderIter.__next__

    def slow_fetch(batches):
        batch = fetch(batches)
        clock.advance(wait)
        return batch

    monkeypatch.setattr(_BaseDataLoaderIter, "__next__", slow_fetch)
    settings = {"clock": clock, "save_every": "9 steps", "eval_every": "9 steps"}
    job = framework.job(tmp_path, settings, epochs=4, evaluation=2)
    job.in_step = lambda step: gpu.launch(1)
    job.train()
    status = job.recorder.status()
    assert (bool(job.saves), bool(job.evaluations), warnings(status)) == (True, True, [])
    assert status.device_starved_ratio == pytest.approx(share, abs=0.05)

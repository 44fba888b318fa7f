"""Profiles under the Trainers of transformers and Lightning."""

import pytest

from tests.profiling.support import ask, names

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("frameworks"),
    pytest.mark.filterwarnings("ignore:::.*lightning.*"),
]


@pytest.fixture(params=["hf", "pl"])
def framework(request):
    return request.getfixturevalue(request.param)


def ask_at(job, step, **parameters):
    requests = []
    job.at[step] = lambda: requests.append(ask(job.recorder, **parameters))
    return lambda: requests[0]()


def test_across_an_epochs_end_a_save_and_an_evaluation(framework, tmp_path):
    settings = {"save_every": "4 steps", "eval_every": "4 steps"}
    plain = framework.job(tmp_path / "plain", settings, epochs=2, accumulation=2, evaluation=2)
    plain.train()
    job = framework.job(tmp_path / "job", settings, epochs=2, accumulation=2, evaluation=2)
    request = ask_at(job, 2, steps=5)
    job.train()

    path = request().path
    assert (request().step, request().profile.note) == (2, None)
    assert names(path, "step") == [f"step {step}" for step in range(3, 8)]
    assert set(names(path, "phase")) == {"data", "compute", "save", "evaluate", "other"}
    assert sum(name.startswith("Optimizer.step#") for name in names(path, "operator")) == 5
    assert (job.draws, job.saves, job.evaluations) == (plain.draws, plain.saves, plain.evaluations)
    for ours, theirs in zip(job.model.parameters(), plain.model.parameters(), strict=True):
        assert ours.equal(theirs)


def test_training_that_ends_gives_the_steps_that_it_had(framework, tmp_path):
    job = framework.job(tmp_path, {}, max_steps=4)
    request = ask_at(job, 2, steps=5)
    job.train()
    assert request().profile.note == "Training ended after 2 of 5 steps."


@pytest.mark.parametrize("step", [1, 3, 5], ids=["waits", "warms up", "records"])
def test_lightnings_own_profiler_is_left_alone(pl, tmp_path, step):
    import torch
    from lightning.pytorch.profilers import PyTorchProfiler

    seen = []
    own = PyTorchProfiler(
        dirpath=tmp_path,
        filename="own",
        schedule=torch.profiler.schedule(wait=3, warmup=2, active=2, repeat=1),
        on_trace_ready=lambda done: seen.append(len(done.events())),
    )
    job = pl.job(tmp_path, {}, profiler=own)
    request = ask_at(job, step)
    job.train()
    assert "own profiler is running" in request().error
    assert [count > 0 for count in seen] == [True]

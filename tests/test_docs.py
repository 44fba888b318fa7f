"""The manual's code runs, its links lead somewhere, and it names every setting."""

import itertools
import re
import sys

import pytest

import trainmon
from tests.support import ROOT
from trainmon.loop.settings import Settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The frameworks' page has only an outline. Its examples run in test_examples.py.
GUIDES = [p for p in PAGES if "```python" in p.read_text() and p.name != "frameworks.md"]


def what_the_reader_has():
    """The names that the guides take for granted."""
    import torch

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = [(torch.ones(4, 2), torch.ones(4, 1))] * 10

    def train_step(inputs, targets):
        loss = (model(inputs) - targets).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return {
        "itertools": itertools,
        "sys": sys,
        "torch": torch,
        "trainmon": trainmon,
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "loader": loader,
        "validation_loader": loader,
        "train_step": train_step,
        "get_batch": lambda: loader[0],
        "has_improved": lambda: False,
        "save": lambda step: torch.save(model.state_dict(), f"{step}.pt"),
        "write": lambda folder: torch.save(model.state_dict(), folder / "model.pt"),
        "state": {"model": model},
        "step": 1,
        "rank": 0,
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_the_code_runs_and_saves(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {} if page.name == "README.md" else what_the_reader_has()
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        try:
            exec(block, names)
        except SystemExit as end:
            assert end.code == 0  # noqa: PT017
        if "def save" in block and "with trainmon" not in block:
            with trainmon.Recorder(save=names["save"]) as rec:
                rec.step()
            assert rec.status().last_checkpoint.path
        elif "with trainmon" in block:
            status = names["rec"].status()
            assert (status.stop_reason, status.unsaved_steps) == ("completed", 0)
    assert list(tmp_path.iterdir())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_page_and_setting_is_listed():
    readme, loop = (ROOT / "README.md").read_text(), (ROOT / "docs/loop.md").read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
    assert [name for name in Settings.model_fields if f"`{name}`" not in loop] == []

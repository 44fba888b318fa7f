import gc
import importlib

import httpx
import pytest


@pytest.fixture(scope="module")
def hf():
    """Imported here rather than at collection, because it takes seconds."""
    support = importlib.import_module("tests.integrations.trainer_support")
    gc.freeze()  # each train() collects garbage, which otherwise takes most of its time
    yield support
    gc.unfreeze()


@pytest.fixture(scope="module")
def pl():
    return importlib.import_module("tests.integrations.lightning_support")


class Remote:
    """Commands over HTTP, and how each turned out."""

    def __init__(self, job):
        self.job, self.ids, self.outcomes = job, [], []

    def send(self, method, path, **kwargs):
        recorder = self.job.recorder
        headers = {"Authorization": f"Bearer {recorder.token}"}
        url = recorder.url + path
        return httpx.request(method, url, headers=headers, timeout=60, trust_env=False, **kwargs)

    def post(self, path):
        return lambda: self.ids.append(self.send("POST", path).json()["id"])

    def collect(self):
        self.outcomes = [self.send("GET", f"/requests/{id_}").json() for id_ in self.ids]


@pytest.fixture
def remote():
    return Remote

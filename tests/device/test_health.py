"""The real pynvml, over a stand-in for the driver's library or over none."""

import ctypes
import subprocess
import sys
import threading
from pathlib import Path

import pynvml
import pytest
import torch

from tests.device.simulation import UUID
from tests.support import eventually, program

KNOWN = {
    "utilization_ratio": 0.97,
    "power_watts": 312.5,
    "temperature_celsius": 88,
    "clock_ratio": 0.5,
    "throttle_reasons": ("sw_power_cap", "hw_thermal_slowdown"),
}
UNKNOWN = dict.fromkeys(KNOWN)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("nvml") / "nvml.so", Path(__file__).with_name("nvml.c")
    subprocess.run([program("cc"), "-shared", "-fPIC", "-o", path, source], check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture
def health(recorder, gpu, monkeypatch, warnings):
    monkeypatch.setattr("trainmon.loop.device.HEALTH_SECONDS", 0.01)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def read(library, uuid=f"GPU-{UUID}", cards=2, refuses=""):
        def load(name):
            assert threading.current_thread().name == "trainmon-nvml"
            return library or ctypes.CDLL(f"absent-{name}")

        monkeypatch.setattr(pynvml, "nvmlLib", None)
        monkeypatch.setattr(pynvml, "CDLL", load)
        for name, value in {"UUID": uuid, "CARDS": cards, "REFUSES": refuses}.items():
            monkeypatch.setenv(f"NVML_{name}", str(value))
        gpu.retries = 2
        with recorder() as rec:
            rec.step()
            eventually(lambda: rec.status().counters.allocator_retries == 2)
        assert "trainmon-nvml" not in {thread.name for thread in threading.enumerate()}
        assert not warnings()
        return {name: getattr(rec.status(), f"device_{name}") for name in KNOWN}

    return read


def test_without_a_driver_only_the_allocator_speaks(health):
    assert health(None) == UNKNOWN


def test_without_the_binding_too(health, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.delitem(sys.modules, "trainmon.runtime.device.nvml", raising=False)
    assert health(None) == UNKNOWN


@pytest.mark.slow
@pytest.mark.parametrize(
    ("uuid", "figures"), [(f"GPU-{UUID}", KNOWN), (f"MIG-{UUID}", KNOWN), ("GPU-other", UNKNOWN)]
)
def test_the_card_is_found_by_its_uuid(health, library, uuid, figures):
    assert health(library, uuid) == figures


@pytest.mark.slow
@pytest.mark.parametrize(("cards", "figures"), [(1, KNOWN), (2, UNKNOWN)])
def test_without_a_uuid_no_card_is_guessed(health, library, monkeypatch, cards, figures):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: object())
    assert health(library, cards=cards) == figures


@pytest.mark.slow
@pytest.mark.parametrize(
    ("calls", "change"),
    [
        (["UtilizationRates"], {"utilization_ratio": None}),
        (["PowerUsage"], {"power_watts": None}),
        (["Temperature"], {"temperature_celsius": None}),
        (["MaxClockInfo"], {"clock_ratio": None}),
        (["CurrentClocksEventReasons"], {"throttle_reasons": ()}),
        (["CurrentClocksEventReasons", "CurrentClocksThrottleReasons"], {"throttle_reasons": None}),
    ],
)
def test_a_figure_that_is_refused_is_absent_by_itself(health, library, calls, change):
    refuses = " ".join(f"nvmlDeviceGet{call}" for call in calls)
    assert health(library, refuses=refuses) == KNOWN | change


@pytest.mark.slow
def test_a_run_without_cuda_has_no_import_and_no_thread():
    script = """
import sys, threading, trainmon
with trainmon.Recorder(serve=False) as rec:
    for _ in rec.batches(range(3)):
        rec.step()
    assert not rec._run.probes and "pynvml" not in sys.modules
    assert "trainmon-nvml" not in {thread.name for thread in threading.enumerate()}
"""
    subprocess.run([sys.executable, "-c", script], check=True)

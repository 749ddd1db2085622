import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from second_device import CARD, second_device

import longctx
from longctx.config.sections.runtime import RuntimeSettings
from longctx.runtime import devices

FIRST_CALLS = """
import os, torch
import longctx.runtime.devices
def first_call_differs():
    torch.set_num_threads(2)
    torch.ones(256, 256) @ torch.ones(256, 256)  # both threads are awake, so they reach the cosine together
    angles = torch.arange(100_000, dtype=torch.float64)
    return not torch.equal(angles.cos(), angles.cos())
wrong = 0
for _ in range(200):
    if not os.fork():
        os._exit(first_call_differs())
    wrong += os.wait()[1] != 0
print(wrong)
"""


def test_a_process_s_first_threaded_cosine_equals_its_second():
    done = subprocess.run([sys.executable, "-c", FIRST_CALLS], capture_output=True, text=True, timeout=120)
    assert done.stdout == "0\n", done.stderr


@pytest.mark.parametrize(
    ("system", "cuda", "reason"),
    [
        ("linux", "13.0", "too old (found version 12020); update it, or install a torch for an older CUDA than 13.0"),
        ("linux", None, "this build of torch has no CUDA"),
        ("darwin", None, "no support for Apple's GPUs"),
    ],
)
def test_a_run_on_the_cpu_says_why_it_uses_no_gpu(monkeypatch, system, cuda, reason):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")

    monkeypatch.setattr(devices, "on_gpu", lambda: False)
    monkeypatch.setattr(devices, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(devices, "shutil", SimpleNamespace(which=lambda name: f"/usr/bin/{name}"))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "init", init)
    assert reason in devices.check(RuntimeSettings())


@pytest.mark.parametrize(
    "misplaced",
    [
        lambda weight: weight.sum(0) + torch.arange(weight.shape[1]),
        lambda weight: torch.arange(len(weight))[weight.argmax(0)],
        lambda weight: weight.detach()[0].numpy(),
        lambda weight: torch.multinomial(weight.exp(), 1, generator=torch.Generator()),
    ],
)
def test_the_stand_in_for_a_gpu_holds_the_model_and_refuses_what_cuda_would(tiny_base, misplaced):
    with second_device():
        weight = next(longctx.Checkpoint.open(tiny_base).load().parameters())
        assert weight.device == CARD and len(misplaced(weight.cpu()))
        with pytest.raises(RuntimeError, match="would mix"):
            misplaced(weight)

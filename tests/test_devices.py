import subprocess
import sys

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

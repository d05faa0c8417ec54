import os
import subprocess
import sys

import pytest

SCRIPT = """
import threading, torch
from torch.utils.data import DataLoader
from perfnb.kernels import crop_flip_normalize

images = torch.ones(32, 3, 64, 64, dtype=torch.uint8)
total = lambda _=None: int(crop_flip_normalize(images, 64).numpy().sum())
torch.set_num_threads(3)
assert total() == images.numel()
assert torch.get_num_threads() == 3

results = []
threads = [threading.Thread(target=lambda: results.extend(map(total, range(30)))) for _ in "ab"]
for thread in threads: thread.start()
results.extend(map(total, range(30)))
for thread in threads: thread.join()
results += DataLoader(
    range(2), num_workers=1, collate_fn=total, timeout=60, multiprocessing_context="fork",
    worker_init_fn=lambda _: torch.set_num_threads(2),
)
assert results == [images.numel()] * 92
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_kernels_keep_torchs_thread_count_and_survive_threads_and_forks(layer):
    environment = {**os.environ, "NUMBA_THREADING_LAYER": layer}
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True)

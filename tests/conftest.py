import signal
import sys
import threading

import pytest
import torch
from hypothesis import HealthCheck, settings

from perfnb.fusion.choosing import waiting_for_kernels
from tests.support import installs
from tests.support.jobs import missing

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it

# Each worker takes whole files in this order, so that the short ones level out the end. The first
# compiles most kernels into Numba's disk cache while the other worker runs files that need none.
FIRST = (
    "training/test_built_in.py",
    "kernels/test_cuda.py",
    "views/test_browser.py",
    "test_notebooks.py",
    "distributed/",
    "kernels/",
    "fusion/",
    "tuning/",
    "suites/",
    "trials/",
    "views/",
    "test_",
)


def pytest_collection_modifyitems(items):
    def place(item):
        found = (at for at, start in enumerate(FIRST) if item.nodeid.startswith(f"tests/{start}"))
        return next(found, len(FIRST))

    items.sort(key=place)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("browser"):
        from tests.support.lab import find_browser

        if find_browser() is None:
            missing("needs Chromium on PATH, or PERFNB_BROWSER")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test has a store of its own."""
    monkeypatch.setenv("PERFNB_HOME", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture(autouse=True, scope="session")
def scratch_cache(tmp_path_factory):
    """perfnb's cache is a scratch folder, not the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PERFNB_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def kernels_compile_here():
    """Otherwise what an unseeded test runs would depend on Numba's disk cache."""
    with waiting_for_kernels():
        yield


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """An environment with perfnb from a wheel of this checkout."""
    return installs.from_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(autouse=True)
def no_thread_left_behind():
    yield
    for thread in threading.enumerate():
        if thread.name.startswith("perfnb"):
            thread.join(5)
            assert not thread.is_alive(), f"{thread.name} outlived its test"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """A real IPython shell with the extension loaded."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config)
    shell.run_line_magic("load_ext", "perfnb")
    yield shell
    InteractiveShell.clear_instance()

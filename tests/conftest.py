import gc
import importlib
import tempfile

import pytest

from runtime_loader.cuda.driver import find_gpus
from tests.support import sharing
from tests.support.devices import HAS_HOST_HARNESS, MARKS, Device, emit_without_machine_code

pytest.register_assert_rewrite(
    "tests.support.matching",
    "tests.support.programs",
    "tests.support.tour_of_entries",
    "tests.frontend.families.contract",
)


_NOT_QUICK = {"gpu", "host", "hub", "install", "slow"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Run one case of each test that is not marked as costly.")


def pytest_configure(config):
    """Gives the session a kernel cache of its own. Its xdist workers start later and inherit the variable."""
    if hasattr(config, "workerinput"):
        return
    folder, patch = tempfile.TemporaryDirectory(prefix="mpkc-cache-"), pytest.MonkeyPatch()
    patch.setenv("MPKC_CACHE_DIR", f"{folder.name}/kernels")
    patch.setenv(sharing.VARIABLE, folder.name)
    # CUDA starts before the first load here, which is too late for the loader to make room for ranks that share a GPU.
    patch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)


@pytest.hookimpl(trylast=True)  # `-k` and `-m` select first, so that `--quick` picks among the cases that they keep.
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        _keep_quick_cases(config, items)
    for marker, is_available, reason in (
        ("gpu", find_gpus, "there is no GPU"),
        ("host", lambda: HAS_HOST_HARNESS, "the host harness needs x86-64 and a C++ compiler"),
    ):
        marked = [item for item in items if item.get_closest_marker(marker)]
        if marked and not is_available():
            for item in marked:
                item.add_marker(pytest.mark.skip(reason=reason))


def pytest_collection_finish():
    """The compiler makes many small objects, and each full collection would visit all of torch and transformers."""
    gc.freeze()
    gc.set_threshold(50_000)


def _keep_quick_cases(config, items):
    first_cases = {}
    for item in items:
        if _NOT_QUICK.isdisjoint(marker.name for marker in item.iter_markers()):
            first_cases.setdefault(item.nodeid.partition("[")[0], item)
    config.hook.pytest_deselected(items=list(set(items) - set(first_cases.values())))
    items[:] = first_cases.values()


@pytest.fixture(params=[pytest.param(name, marks=marks) for name, marks in MARKS.items()])
def device(request):
    return Device(request.param)


@pytest.fixture
def gpus(monkeypatch):
    """The GPUs that the driver reports: none until a test adds some. All can reach each other."""
    found = []
    for module in ("mpkc.api", "mpkc.pipeline.target_selection", "runtime_loader.loading"):
        monkeypatch.setattr(f"{module}.find_gpus", lambda: found)
    monkeypatch.setattr(importlib.import_module("mpkc.cli.doctor"), "find_gpus", lambda: found)
    monkeypatch.setattr("runtime_loader.cuda.device_selection.can_reach", lambda gpu, other: True)
    return found


@pytest.fixture(scope="session", autouse=True)
def builds_wait_for_each_other():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mpkc.pipeline.job.compile_cached", sharing.compile_once)
        yield


@pytest.fixture
def quick_builds(tmp_path_factory, monkeypatch):
    """From here on `mpkc build` leaves out the machine code, and keeps such kernels from the session's cache."""
    monkeypatch.setattr("mpkc.pipeline.compiler.emit", emit_without_machine_code)
    monkeypatch.setenv("MPKC_CACHE_DIR", str(tmp_path_factory.mktemp("quick-cache")))


@pytest.fixture
def load(device, tmp_path, request):
    """Saves and loads the graph of a `Case`. Only a GPU needs the machine code, and it gets all its SMs."""
    if device.name != "gpu":
        request.getfixturevalue("quick_builds")

    def load(case, plan=None):
        if device.name == "gpu":
            case.graph._target_name = case.graph._sms = None
        if plan:
            case.graph.tuning = case.graph.superoptimize(timed=False).tuning.model_copy(update={"plan": plan})
        return device.load(case.graph.save(tmp_path / "out"))

    return load

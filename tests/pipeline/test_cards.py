"""The target of a build without --target, on cards that are made up from their data sheets."""

import ctypes
import re
import shlex
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

import mpkc
from mpkc.pipeline.stored_graph import read_graph
from mpkc.pipeline.target_selection import choose_target
from mpkc.targets.target import load_target, target_names
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.cuda import driver
from runtime_loader.cuda.device_selection import choose_gpus, choose_kernel
from runtime_loader.cuda.driver import Gpu, find_gpus
from tests.artifacts.make import HERE as STORED
from tests.support import functions
from tests.support.machines import A100, H100
from tests.support.user import assert_refused, cli, succeeds, toy, toy_artifact

KEY = "build", "smollm2-135m", "--config-only", "--print-key"


def card(name, capability, sms, shared_kib, gb, gb_per_second):
    figures = {"memory_bytes": int(gb * 1e9), "memory_bytes_per_second": gb_per_second * 10**9}
    return Gpu(0, name, capability, sms, 1024 * shared_kib, (13, 0), **figures)


T4 = card("Tesla T4", (7, 5), 40, 64, 15.6, 320)
A6000 = card("NVIDIA RTX A6000", (8, 6), 84, 99, 51, 768)
GH200 = card("NVIDIA GH200 480GB", (9, 0), 132, 227, 102, 4000)
B300 = card("NVIDIA B300 SXM6 AC", (10, 3), 148, 227, 287, 7700)
GB10 = card("NVIDIA GB10", (12, 1), 48, 99, 128, 273)
ORIN = card("Orin (nvgpu)", (8, 7), 16, 163, 64, 204)
WITHOUT_A_FILE = [
    (card("NVIDIA RTX PRO 6000 Blackwell Server Edition", (12, 0), 188, 99, 102, 1597), "sm_120a"),
    (card("NVIDIA L20", (8, 9), 92, 99, 47.7, 864), "sm_89"),
    (card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 163, 42.4, 1555), "sm_80"),
    (card("NVIDIA H100 NVL", (9, 0), 132, 227, 100, 3900), "sm_90a"),
    (card("NVIDIA H100 80GB HBM3 MIG 3g.40gb", (9, 0), 60, 227, 42.4, 1675), "sm_90a"),
    (card("NVIDIA GeForce RTX 4090 Laptop GPU", (8, 9), 76, 99, 16.8, 576), "sm_89"),
    *((A6000, "sm_86"), (GH200, "sm_90a"), (B300, "sm_103a"), (GB10, "sm_121a"), (ORIN, "sm_87")),
]


def numbered(*cards):
    return [replace(one, index=index) for index, one in enumerate(cards)]


@pytest.mark.parametrize(("gpu", "architecture"), WITHOUT_A_FILE, ids=lambda x: getattr(x, "name", x))
def test_a_card_without_a_file_gets_its_own_figures(gpus, tmp_path, gpu, architecture):
    gpus.append(gpu)
    target = choose_target(None, None)
    assert target.name not in target_names() and gpu.is_named(target.device_name) and not target.has_run
    assert (target.architecture, target.wgmma) == (architecture, architecture == "sm_90a")
    for figure in ("sms", "shared_bytes", "memory_bytes", "memory_bytes_per_second", "compute_capability"):
        assert getattr(target, figure) == getattr(gpu, figure)

    printed = succeeds("targets", "here").out
    (file := tmp_path / re.search(r"\S+\.toml", printed)[0]).write_text(printed)
    assert load_target(file) == target


@pytest.mark.parametrize("name", target_names())
def test_a_card_with_a_file_gets_that(gpus, name):
    x = load_target(name)
    gpus.append(card(f"NVIDIA {x.device_name}", x.compute_capability, x.sms, x.shared_bytes // 1024, 1, 0))
    gpus[0] = replace(gpus[0], memory_bytes=x.memory_bytes + 400_000_000)
    assert choose_target(None, None) == x


def test_a_card_that_reports_no_bandwidth_or_too_many_sms_is_still_built_for(gpus):
    gpus.append(replace(B300, sms=300, memory_bytes_per_second=0))
    target = choose_target(None, None)
    assert target.sms == 256 and target.memory_bytes_per_second > 0


def test_whether_a_model_fits_is_decided_by_the_cards_own_memory(gpus, tmp_path, monkeypatch):
    monkeypatch.setattr("mpkc.pipeline.compiler.lower", lambda *_: pytest.fail("it fits", pytrace=False))
    gpus.append(WITHOUT_A_FILE[2][0])
    assert_refused(cli("build", "qwen3-32b", "--config-only", "-o", tmp_path / "out"), 1, "42.4 GB", "--gpus 2")
    gpus[0] = WITHOUT_A_FILE[0][0]
    with pytest.raises(pytest.fail.Exception, match="it fits"):
        mpkc.build("qwen3-32b", tmp_path / "out", config_only=True)


@pytest.mark.parametrize("gpu", [B300, GB10, ORIN], ids=lambda gpu: gpu.name)
def test_a_build_for_a_new_architecture_compiles_and_is_the_loaders_choice(gpus, tmp_path, gpu):
    gpus.append(gpu)
    case = functions.mlp()
    case.graph._target_name = case.graph._sms = None
    kernel = choose_kernel(open_artifact(case.graph.save(tmp_path / "out")), gpus).manifest.kernel
    assert (kernel.requires.compute_capability, kernel.requires.sms) == (gpu.compute_capability, gpu.sms)


@pytest.mark.parametrize(
    ("cards", "flags", "phrases"),
    [
        ([T4], [], ["Tesla T4", "7.5", "8.0 or later", "--target"]),
        ([H100, T4], ["--gpus", 2], ["GPU 1 (Tesla T4)", "CUDA_VISIBLE_DEVICES"]),
        ([H100, A100], ["--gpus", 2], ["one compute capability", "9.0", "8.0"]),
        ([card("NVIDIA X", (19, 9), 20, 227, 128, 273)], [], ["cannot compile for sm_199a", "sm_121", "pip install"]),
    ],
)
def test_cards_that_cannot_be_built_for_are_refused(gpus, cards, flags, phrases):
    gpus += numbered(*cards)
    assert_refused(cli(*KEY, *flags), 1, *phrases)
    succeeds(*KEY, *flags, "--target", "h100")


def test_the_emulator_does_not_mind_an_old_card(gpus):
    gpus.append(T4)
    assert choose_target(None, None, emulated=True) == load_target("h100")


def test_ranks_on_unlike_cards_get_the_least_of_each_figure(gpus):
    gpus += numbered(GH200, replace(H100, name="NVIDIA H100 PCIe", sms=114), T4)
    target = choose_target(None, None, gpus=2)
    assert (target.sms, target.memory_bytes) == (114, H100.memory_bytes)


def test_a_tuning_for_a_shipped_target_still_builds_on_a_card_of_its_capability(gpus, tmp_path, quick_builds):
    tuned = *KEY, "--tuning", "smollm2-135m-h100"
    gpus.append(GH200)
    assert "Target: h100 with 132 SMs" in succeeds(*tuned).err
    gpus[0] = B300
    assert_refused(cli(*tuned), 2, "--target h100", "--target b300")

    gpus[0], model, file = A6000, toy(tmp_path / "model"), tmp_path / "tuning.json"
    out = mpkc.build(model, tmp_path / "out", target="a10", sms=2, max_batch=1)
    succeeds("tune", out, "--predict", "--seconds", 1, "-o", file)
    target = read_graph(open_artifact(mpkc.build(model, out, sms=2, max_batch=1, tuning=file)))[1]
    assert (target.name, target.memory_bytes) == ("a10", A6000.memory_bytes)


@pytest.mark.parametrize(
    ("cards", "devices", "visible", "seen"),
    [
        ([replace(B300, sms=3)], [0], None, None),
        ([H100, replace(GB10, sms=3)], [1], None, "1"),
        ([H100, replace(A6000, sms=3)], [1], "GPU-aa,GPU-bb", "GPU-bb"),
        ([replace(A100, sms=5)], [0, 0], None, None),
        ([replace(H100, sms=5), replace(H100, sms=2)], [0, 1], None, None),
    ],
)
def test_following_the_loaders_advice_gives_an_artifact_that_it_takes(
    gpus, tmp_path, monkeypatch, quick_builds, cards, devices, visible, seen
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    out, cards = toy_artifact(tmp_path, gpus=len(devices), max_batch=1), numbered(*cards)
    gpus[:] = cards
    refusal = cli("run", out, "--prompt", "a", "--devices", ",".join(map(str, devices))).err
    setting, command = re.search(r"`(?:CUDA_VISIBLE_DEVICES=(\S+) )?mpkc (build .*)`", refusal).groups()
    assert setting == seen
    gpus[:] = numbered(cards[1]) if seen else cards
    succeeds(*shlex.split(command))
    rebuilt = open_artifact("OUT")
    choose_kernel(rebuilt, choose_gpus(rebuilt.manifest, cards, devices))


def test_the_loader_advises_no_build_that_cannot_be_made(gpus, tmp_path, quick_builds):
    out = toy_artifact(tmp_path, gpus=2, max_batch=1)
    for cards, phrase in [
        ([T4, T4], "8.0 or later. Use another machine"),
        ([T4, H100, H100], "Use GPU 1, 2"),
        ([H100, A100], "--devices of one capability"),
    ]:
        gpus[:] = numbered(*cards)
        assert_refused(outcome := cli("run", out, "--prompt", "a"), 1, phrase)
        assert "mpkc build" not in outcome.err
    gpus[:] = [A100]
    with pytest.raises(mpkc.MpkcError, match="Save the graph again on this machine"):
        mpkc.load_function(functions.mlp().graph.save(tmp_path / "function"))


def test_profile_does_not_advise_the_emulator_that_it_refuses(gpus, tmp_path):
    for cards in ([], [T4]):
        gpus[:] = cards
        assert_refused(outcome := cli("profile", STORED / "v1" / "dense", "-o", tmp_path), 1, "needs a GPU")
        assert "--device cpu" not in outcome.err


def test_doctor_names_the_target_of_the_card_here(gpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    gpus.append(GB10)
    report = succeeds("doctor").out
    assert re.search(r"here +yes +target gb10: sm_121a, 48 SMs, 128(\.0)? GB", report) and "needs CuPy" in report
    gpus[0] = T4
    assert re.search(r"here +no .*7\.5.*8\.0 or later.*--target", succeeds("doctor").out)


@pytest.mark.parametrize(("clock", "bandwidth"), [({36: 2_619_000}, 3_352_320_000_000), ({}, 0)])
def test_the_driver_is_asked_for_memory_and_bandwidth(monkeypatch, clock, bandwidth):
    attributes = {75: 9, 76: 0, 16: 132, 97: 232448, 17: 0, 37: 5120} | clock

    def answering(figure):
        def call(pointer, *arguments):
            if (value := figure(*arguments)) is None:
                return 1
            pointer._obj.value = value
            return 0

        return call

    library = SimpleNamespace(
        **dict.fromkeys(("cuInit", "cuDeviceGetName", "cuDeviceGetPCIBusId"), lambda *_: 0),
        cuDeviceGetCount=answering(lambda: 1),
        cuDeviceGet=answering(lambda index: index),
        cuDriverGetVersion=answering(lambda: 13000),
        cuDeviceTotalMem_v2=answering(lambda device: H100.memory_bytes),
        cuDeviceGetAttribute=answering(lambda number, device: attributes.get(number)),
    )
    monkeypatch.setattr(driver, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: library}))
    assert find_gpus() == [replace(H100, name="", memory_bytes_per_second=bandwidth)]


@pytest.mark.gpu
def test_the_drivers_figures_agree_with_the_file_of_a_card_that_has_run():
    gpu, target = find_gpus()[0], choose_target(None, None)
    if not re.search(r"H100 80GB HBM3$|H200$", gpu.name):
        pytest.skip("this is another card")
    assert target == load_target(target.name) and target.has_run
    assert gpu.memory_bytes_per_second == pytest.approx(target.memory_bytes_per_second, rel=0.05)

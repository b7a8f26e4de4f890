"""`mpkc.Graph` as a user meets it: kernels that work on the caller's arrays, against PyTorch."""

import threading
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

import mpkc
from mpkc import KernelError, MpkcError, UsageError
from mpkc.ir.schedule import Signal
from mpkc.oracle import MEAN_ALLOWANCE
from mpkc.passes import lower
from mpkc.pipeline.stored_graph import read_graph
from mpkc.targets.plan import Plan
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.functions import arrays
from tests.support import functions
from tests.support.damage import drop, find
from tests.support.devices import HOST, on
from tests.support.functions import Case, error, noise
from tests.support.machines import A100, V100
from tests.support.user import assert_refused, cli, succeeds


@pytest.mark.parametrize(("rows", "called"), [(1, [(), (3,)]), (5, [(1,), (2, 4)]), (40, [(1,), (300,)])], ids=str)
def test_an_mlp_matches_with_any_number_of_rows(load, rows, called):
    with load(case := functions.mlp(rows=rows, sms=2)) as function:
        for leading in called:
            case.assert_matches(function, x=noise(*leading, 72))


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [
        ({"size": 32, "sms": 2}, (1, 17, 150)),
        ({"size": 80, "heads": 1, "cache_heads": 1, "length": 450}, (450,)),
        ({"size": 256, "heads": 2, "cache_heads": 1, "rows": 2, "sms": 2}, (5, 140)),
    ],
    ids=str,
)
def test_attention_reads_the_callers_cache_in_place(load, shape, lengths):
    case, rows = functions.given_attention(**shape), shape.get("rows", 1)
    heads, cache_heads, size = shape.get("heads", 4), shape.get("cache_heads", 2), shape["size"]
    with load(case) as function:
        for length in lengths:
            both = noise(2, rows, cache_heads, length + 3, size)
            both[..., length:, :] = torch.nan
            keys, values = both[..., :length, :]
            case.assert_matches(function, q=noise(rows, heads, size, std=2), k=keys, v=values)


@pytest.mark.parametrize(("rows", "sms"), [(1, 3), (3, 5), (13, 9)])
def test_a_call_sees_nothing_of_the_calls_before(load, rows, sms):
    """They leave records and tags of other rows and splits behind, and the kernel has to clear those itself."""
    case = functions.given_attention(heads=2, cache_heads=1, size=32, rows=rows, sms=sms)
    with load(case, Plan(max_unsplit_cache_bytes=0)) as function:
        assert [name for _, name in function.kernel.entry_points[0].stages] == ["attention", "merge"]
        for called, length in [(rows, 600), (1, 5), (1, 130), (rows, 131), (rows, 599)]:
            keys, values = noise(2, called, 1, length, 32)
            case.assert_matches(function, q=noise(called, 2, 32, std=2), k=keys, v=values)


def test_a_row_attends_to_its_past_and_itself(load):
    with load(case := functions.attention_block(with_past=True, rows=3, sms=2)) as function:
        for length in (0, 70):
            keys, values = noise(2, 3, 2, length, 16)
            case.assert_matches(function, x=noise(3, 48), keys=keys, values=values)


def test_rows_that_are_a_sequence_attend_causally_and_leave_nothing_behind(load, device):
    with load(case := functions.attention_block(with_past=False, sms=2)) as function:
        assert function(np.full((30, 48), np.nan)).shape == (30, 48)
        case.assert_matches(function, x=noise(2, 7, 48))
        case.assert_matches(function, x=noise(270, 48))


@pytest.mark.parametrize("also_used", [False, True])
def test_attention_writes_an_output_itself_unless_something_else_reads_it(load, also_used):
    g = (case := Case(sms=2)).graph
    x = g.input("x", (3, 20), "bfloat16")
    g.output("y", g.reshape(attended := g.attention(x, x, x), -1))
    if also_used:
        g.output("twice", 2 * attended)

    def reference(x):
        by_head = x.transpose(0, 1)
        return functional.scaled_dot_product_attention(*[by_head] * 3, is_causal=True).transpose(0, 1).flatten(1)

    with load(case) as function:
        assert (function.kernel.entry_points[0].stages[-1][1] == "attention") != also_used
        outputs, case.reference = function(x := noise(21, 3, 20)), reference
    exact, rounded = (case.expected(dtype, x=x) for dtype in (torch.float64, torch.bfloat16))
    for found in (outputs["y"], outputs["twice"].flatten(1) / 2) if also_used else (outputs,):
        assert error(found, exact) <= MEAN_ALLOWANCE * error(rounded, exact)


@on("emulator", "gpu")
def test_attention_that_is_spelled_out_matches_with_or_without_the_inner_loop(load):
    for size in (32, 24):
        with load(case := functions.given_attention(size=size, length=40, spelled_out=True)) as function:
            assert ("attention" in dict(map(reversed, function.kernel.entry_points[0].stages))) == (size == 32)
            case.assert_matches(function, q=noise(4, size), k=noise(2, 40, size), v=noise(2, 40, size, std=0.9))


def test_every_op_and_type_matches(load):
    case = Case(rows=2, sms=2)
    g = case.graph
    x, y = g.input("x", (3, 4, 5), torch.float16), g.input("y", 5, np.float32)
    scale, bias = case.weight("scale", 5), case.weight("bias", 5)
    table = {
        "softmax": (g.softmax(x, 0), lambda x, y: x.softmax(1)),
        "sums": (
            g.sum(x, 1) - g.mean(x, 0) * g.max(x),
            lambda x, y: x.sum(2, True) - x.mean(1, True) * x.amax(3, True),
        ),
        "moved": (g.transpose(x, 2, 0, 1), lambda x, y: x.permute(0, 3, 1, 2)),
        "joined": (
            g.concat(g.slice(x, 1, 3, 1), x, 1 - x, axis=1),
            lambda x, y: torch.cat([x[:, :, 1:3], x, 1 - x], 2),
        ),
        "logs": (g.apply("log", g.apply("sqrt", g.apply("abs", x)) + 1), lambda x, y: x.abs().sqrt().log1p()),
        "largest": (g.apply("max", x, 2 / y), lambda x, y: torch.maximum(x, 2 / y)),
        "gelus": (g.apply("gelu", x) + g.apply("gelu_tanh", y), lambda x, y: gelu(x) + gelu(y, approximate="tanh")),
        "normed": (
            g.layer_norm(x, scale, bias),
            lambda x, y: layer_norm(x, (5,), *(w.double() for w in case.weights.values())),
        ),
        "repeated": (
            g.repeat(3, y, lambda h: h * g.constant(range(5))),
            lambda x, y: (y * torch.arange(5) ** 3)[None].expand(2, 5),
        ),
    }
    gelu, layer_norm = functional.gelu, functional.layer_norm
    for name, (value, _) in table.items():
        g.output(name, value)
    g.output("half", y, "float16")
    g.output("brain", y, torch.bfloat16)
    given = noise(2, 3, 4, 5, dtype=torch.float16), noise(5, dtype=torch.float32)
    with load(case) as function:
        outputs = function(*given)
    for name, (_, reference) in table.items():
        assert error(outputs[name], reference(*(tensor.double() for tensor in given))) < 1e-5, name
    assert torch.equal(outputs["half"][1], given[1].half()) and torch.equal(outputs["brain"][1], given[1].bfloat16())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """With machine code."""
    case = functions.mlp(rows=4)
    return case, case.graph.save(tmp_path_factory.mktemp("saved") / "out")


def test_a_saved_function_opens_without_its_graph(saved, tmp_path):
    case, out = saved
    assert "'x' [72] in bfloat16" in succeeds("inspect", out).out and "no deadlock" in succeeds("verify", out).out
    with mpkc.load_function(out, device="cpu") as function:
        case.assert_matches(function, x=noise(4, 72))
        as_numpy = function(noise(4, 72).float().tolist())
        assert isinstance(as_numpy, np.ndarray) and error(as_numpy, function(x=noise(4, 72))) == 0
        assert function(noise(0, 72)).shape == (0, 72)
    with pytest.raises(UsageError, match="closed"):
        function(noise(72))
    assert_refused(cli("run", out, "--prompt", "hi", "--device", "cpu"), 1, "holds a function")

    case.weights = {name: -tensor for name, tensor in case.weights.items()}
    save_file(case.weights, tmp_path / "model.safetensors")
    with mpkc.load_function(out, device="cpu", weights=tmp_path) as function:
        case.assert_matches(function, x=noise(4, 72))
    case.weights = {name: -tensor for name, tensor in case.weights.items()}


def test_rows_may_lie_anywhere_and_threads_may_share_a_function(saved):
    wide, results = noise(6, 5, 100), {}
    views = [wide[::2, 1:, 3:75], wide.transpose(0, 1)[..., :72], wide[0, 0, :72].expand(3, 72)]
    with mpkc.load_function(saved[1], device="cpu") as function:
        threads = [threading.Thread(target=lambda n=n: results.update({n: function(views[n])})) for n in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert all(torch.equal(results[n], function(view.contiguous())) for n, view in enumerate(views))


@on("host")
def test_arrays_on_the_gpu_are_not_copied_and_keep_their_stream(saved, device, monkeypatch):
    """The harness's memory is the host's, so a host array can pose as one on its GPU."""
    case, out = saved
    describe = arrays.describe
    for module in ("arrays", "function"):
        monkeypatch.setattr(f"runtime_loader.functions.{module}.describe", lambda x: replace(describe(x), gpu=0))
    monkeypatch.setattr(arrays.Strided, "stream", lambda self: 77)
    with device.load(out) as function:
        simulated = function.launcher.device
        for name in ("upload", "download", "allocate"):
            monkeypatch.setattr(simulated, name, None)
        x = noise(6, 80)[:, 1:73]
        y = function(x)
        simulated.synchronize()
        assert simulated.streams == [77] and error(y, case.expected(torch.float64, x=x)) < 0.01


@pytest.mark.gpu
def test_cupy_and_torch_arrays_work_on_their_streams_and_in_a_cuda_graph():
    import cupy

    case = functions.mlp(rows=4, dtype="float32")
    case.graph._target_name = case.graph._sms = None
    x = noise(4, 72, dtype=torch.float32).cuda()
    with case.graph.compile(device="cuda") as function:
        expected = function(x)
        assert error(expected, case.expected(torch.float64, x=x)) < 0.01
        with cupy.cuda.Stream(non_blocking=True) as stream:
            from_cupy = function(cupy.from_dlpack(x))
            stream.synchronize()
        assert isinstance(from_cupy, cupy.ndarray) and error(from_cupy, expected) == 0
        static, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = function(static)
        static.copy_(x), graph.replay(), graph.replay()
        assert torch.equal(captured, expected)


@on("host")
def test_a_kernel_that_gives_up_is_an_error_and_no_hang(device, quick_builds, tmp_path, monkeypatch):
    def without_a_signal(graph, target):
        lowered = lower(graph, target)
        return [replace(lowered, schedule=drop(lowered.schedule, *find(lowered.schedule, Signal)[0]))]

    monkeypatch.setattr("mpkc.pipeline.compiler.lower_entry_points", without_a_signal)
    with HOST.load(functions.mlp(rows=2, sms=2).graph.save(tmp_path / "out")) as function:
        for _ in range(2):
            with pytest.raises(KernelError, match="gave up waiting for the event"):
                function(noise(72))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, q, k, v: f(q, k), "takes .'q', 'k', 'v'."),
        (lambda f, q, k, v: f(q, k, v, q=q), "takes"),
        (lambda f, q, k, v: f(q[:3], k, v), "must end in .4, 32."),
        (lambda f, q, k, v: f(q.float(), k, v), "Convert it to bfloat16"),
        (lambda f, q, k, v: f(q.T.contiguous().T, k, v), "Make it contiguous"),
        (lambda f, q, k, v: f(q, noise(577)[1:].view(2, 9, 32), v), "aligned to 16"),
        (lambda f, q, k, v: f(q, k[:, :5], v), "one length"),
        (lambda f, q, k, v: f(q, k[:, :0], v[:, :0]), "nothing to attend to"),
        (lambda f, q, k, v: f(q.expand(2, 4, 32), k.expand(3, 2, 9, 32), v), "do not broadcast"),
        (lambda f, q, k, v: f(np.zeros((4, 32), ml_dtypes.bfloat16), k, v), "of one kind"),
        (lambda f, q, k, v: f("q", k, v), "real numbers"),
        (lambda f, q, k, v: f(q.to("meta"), k, v), "on meta"),
    ],
)
def test_a_wrong_call_is_refused(quick_builds, call, message):
    with functions.given_attention().graph.compile(device="cpu") as function, pytest.raises(UsageError, match=message):
        call(function, noise(4, 32), noise(2, 9, 32), noise(2, 9, 32))


def compiled(g, value):
    g.output("y", value)
    g.compile(device="cpu")


def cache(g, dtype="bfloat16", size=16):
    return g.input("k", (1, None, size), dtype), g.input("v", (1, None, size), dtype)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda g, x: mpkc.Graph(0), "rows must be"),
        (lambda g, x: g.input("x", 3), "name of its own"),
        (lambda g, x: g.input("z", (None, 3)), "positive integers"),
        (lambda g, x: g.input("z", 3, "int8"), "dtype must be"),
        (lambda g, x: g.weight("w", np.ones(3)) + g.weight("w", np.zeros(3)), "another weight"),
        (lambda g, x: g.weight("w.{}", [np.ones(3), np.ones(4)]), "one shape"),
        (lambda g, x: x * np.ones(16), "Declare it as a weight"),
        (lambda g, x: g.linear(x, np.ones((2, 16))), "Declare it as an input or a weight"),
        (lambda g, x: g.linear(x, g.weight("w", (2, 16)) * 2), "must be a matrix from"),
        (lambda g, x: g.linear(x, g.weight("w", (2, 15))), "fits its weights"),
        (lambda g, x: g.apply("sinh", x), "Cannot apply 'sinh'"),
        (lambda g, x: g.sum(x, 1), "no axis 1"),
        (lambda g, x: g.reshape(x, 5, -1), "cannot become"),
        (lambda g, x: g.slice(x, 8, 17), "past the last axis"),
        (lambda g, x: g.transpose(g.reshape(x, 4, 4), 0, 0), "each axis once"),
        (lambda g, x: g.dot(x, x), "two axes and three"),
        (lambda g, x: g.attention(g.reshape(x, 1, 16), *cache(g, "float32")), "in bfloat16"),
        (lambda g, x: g.attention(g.reshape(x, 2, 8), *cache(g, size=8)), "multiple of 16"),
        (lambda g, x: g.attention(g.reshape(x, 1, 16), *cache(g), window=4), "Pass a slice"),
        (lambda g, x: g.compile(), "no output"),
        (lambda g, x: compiled(g, x + cache(g)[0]), "open length"),
        (lambda g, x: compiled(g, g.rotary(x)), "or attention over"),
        (lambda g, x: compiled(g, x + mpkc.Graph().input("z", 16)), "another graph"),
        (lambda g, x: compiled(g, x + g.weight("a", np.ones(16)) + g.weight("b", (16,))), "'b' has no values"),
        (lambda g, x: compiled(g, x + g.weight("a", np.ones(16, complex))), "is complex128"),
        (lambda g, x: compiled(g, x + g.weight("a", (16,))), "No usable weights"),
    ],
)
def test_a_wrong_graph_is_refused(quick_builds, misuse, message):
    g = mpkc.Graph(target="h100", sms=2)
    with pytest.raises(MpkcError, match=message):
        misuse(g, g.input("x", 16))


def doubling(**options):
    g = mpkc.Graph(sms=2, **options)
    g.output("y", g.input("x", 3) * 2)
    return g


def test_a_card_that_is_too_old_does_not_keep_a_function_from_the_emulator(quick_builds, gpus, tmp_path):
    gpus.append(V100)
    with doubling().superoptimize(timed=False).compile(device="cpu") as function:
        assert function([1, 2, 3]).tolist() == [2, 4, 6]
    with pytest.raises(MpkcError, match="V100"):
        doubling().save(tmp_path / "out")


def test_a_tuning_for_a_shipped_target_holds_on_another_card_of_its_capability(quick_builds, gpus, tmp_path):
    doubling(target="a100").superoptimize(timed=False).tuning.save(tuning := tmp_path / "tuning.json")
    gpus.append(replace(A100, name="NVIDIA A30", sms=56))
    assert read_graph(open_artifact(doubling(tuning=tuning).save(tmp_path / "out")))[1].name == "a100"

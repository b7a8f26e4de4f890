"""`torch.compile(backend="mpkc")` against the same module in eager PyTorch."""

import copy
import gc
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, repeat_kv

import mpkc
from mpkc.graph import torch_report as fx_report
from mpkc.oracle import MEAN_ALLOWANCE
from runtime_loader.functions import Function
from tests.support.devices import on
from tests.support.functions import error, noise

pytestmark = on("emulator", "gpu")

CONFIG = LlamaConfig(
    hidden_size=64,
    intermediate_size=176,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_hidden_layers=2,
    vocab_size=99,
)


class Compiled:
    """A module in BF16 through the backend, with the kernels that its last call ran."""

    def __init__(self, device, calls, module, dtype=torch.bfloat16, **options):
        torch.manual_seed(0)
        for parameter in module.parameters():
            parameter.data = torch.randn_like(parameter) * (parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 1)
        self.where, self.calls = "cuda" if device.name == "gpu" else "cpu", calls
        self.module = module.bfloat16().to(self.where, dtype).eval()
        self.options = options if device.name == "gpu" else {"target": "h100", "sms": 3, **options}
        self.compiled = torch.compile(self.module, backend="mpkc", options=self.options)

    @torch.no_grad()
    def assert_matches(self, *inputs, kernels=1):
        def run(module, dtype):
            given = [x.to(self.where, dtype if x.is_floating_point() else None, copy=True) for x in inputs]
            outputs = module(*given)
            return [*(outputs if isinstance(outputs, tuple) else [outputs]), *given]

        exact, rounded = (run(copy.deepcopy(self.module).to(dtype), dtype) for dtype in (torch.float64, torch.bfloat16))
        self.calls.clear()
        dtype = next(self.module.parameters()).dtype
        found, eager = run(self.compiled, dtype), run(self.module, dtype)
        assert len(self.calls) == kernels, mpkc.torch_report()
        for ours, theirs, allowed, right in zip(found, eager, rounded, exact, strict=True):
            assert ours.dtype == theirs.dtype and ours.is_contiguous() == theirs.is_contiguous()
            assert error(ours, right) <= MEAN_ALLOWANCE * error(allowed, right)


@pytest.fixture
def compiled(device, request, monkeypatch):
    if device.name != "gpu":
        request.getfixturevalue("quick_builds")
    torch.compiler.reset()
    fx_report._reports.clear()
    calls, call = [], Function.__call__
    monkeypatch.setattr(Function, "__call__", lambda self, *arrays: calls.append((self, arrays)) or call(self, *arrays))
    return lambda module, **options: Compiled(device, calls, module, **options)


class Lambda(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def normed_mlp():
    return Lambda(lambda m, x: x + m.mlp(m.norm(x)), norm=LlamaRMSNorm(64), mlp=LlamaMLP(CONFIG))


class Block(nn.Module):
    """With a cache it takes one token, and gives the longer cache. Without one it takes a whole sequence."""

    def __init__(self, attention):
        super().__init__()
        self.attention, self.before, self.between = attention, nn.RMSNorm(64, 1e-5), nn.LayerNorm(64)
        self.qkv, self.out = nn.Linear(64, 128), nn.Linear(64, 64, bias=False)
        self.gate_up, self.down = nn.Linear(64, 192, bias=False), nn.Linear(96, 64)

    def forward(self, x, cos, sin, keys=None, values=None):
        def rotate(heads):
            return heads * cos + torch.cat([-heads[..., 8:], heads[..., :8]], dim=-1) * sin

        batch, length, _ = x.shape
        q, k, v = (
            one.view(batch, length, -1, 16).transpose(1, 2) for one in self.qkv(self.before(x)).split([64, 32, 32], -1)
        )
        q, k = rotate(q), rotate(k)
        if keys is not None:
            k, v = torch.cat([keys, k], dim=2), torch.cat([values, v], dim=2)
        attended = self.attention(q, k, v, keys is None)
        x = x + self.out(attended.transpose(1, 2).contiguous().view(batch, length, 64))
        gate, up = self.gate_up(self.between(x)).chunk(2, dim=-1)
        x += self.down(functional.gelu(gate, approximate="tanh") * up)
        return x if keys is None else (x, k, v)


def grouped(q, k, v, causal):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def repeated(q, k, v, causal):
    return functional.scaled_dot_product_attention(q, repeat_kv(k, 2), repeat_kv(v, 2), is_causal=causal, scale=0.3)


def spelled_out(q, k, v, causal):
    scores = q @ k.repeat_interleave(2, dim=1).transpose(-1, -2) / math.sqrt(16)
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1), -math.inf)
    return scores.float().softmax(-1).type_as(q) @ v.repeat_interleave(2, dim=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_llama_mlp_with_its_norm_is_one_kernel(compiled, dtype):
    module = compiled(normed_mlp(), dtype=dtype)
    for rows in [(1, 1), (2, 3), (3, 11)] if dtype == torch.bfloat16 else [()]:
        module.assert_matches(noise(*rows, 64))
    report = mpkc.torch_report()
    assert "linear x3" in report and "In PyTorch" not in report and ("rounds" in report) == (dtype == torch.float32)


@pytest.mark.parametrize("attention", [grouped, repeated, spelled_out])
def test_a_decoder_block_is_one_kernel_for_a_token_and_for_a_sequence(compiled, attention):
    module = compiled(Block(attention))
    module.assert_matches(noise(2, 9, 64), noise(9, 16), noise(9, 16, std=0.9))
    assert "In PyTorch" not in mpkc.torch_report()
    torch.compiler.reset()
    functions = []
    for length in (5, 6, 70):
        module.assert_matches(noise(2, 1, 64), noise(1, 16), noise(1, 16, std=0.9), *noise(2, 2, 2, length, 16))
        functions.append(module.calls[0][0])
    assert functions[1] is functions[2], "a cache that has grown once needs no further kernel"


def test_a_batch_of_first_tokens_is_no_sequence(compiled):
    compiled(Block(grouped)).assert_matches(noise(3, 1, 64), noise(1, 16), noise(1, 16, std=0.9))


def test_inputs_and_caches_are_not_copied(compiled):
    def attend(m, x, cache):
        return grouped(m.q(x).view(2, 4, 1, 16), cache[0, ..., :9, :], cache[1, ..., :9, :], False)

    module = compiled(Lambda(attend, q=nn.Linear(64, 64, bias=False)))
    x, cache = noise(2, 64).to(module.where), noise(2, 2, 2, 30, 16).to(module.where)
    with torch.inference_mode():
        module.compiled(x, cache)
    assert [array.data_ptr() for array in module.calls[0][1]] == [
        x.data_ptr(),
        cache[0].data_ptr(),
        cache[1].data_ptr(),
    ]


def layers():
    return {"a": nn.Linear(64, 64), "b": nn.Linear(64, 64), "w": nn.Parameter(torch.empty(64, 40))}


def in_place(m, x):
    before = m.a(x)
    x.mul_(2)
    hidden = m.b(x)
    hidden[:, :8].neg_()
    return before, m.a(hidden)


def rearranged(m, x):
    pairs = m.a(x).unflatten(-1, (4, 16))
    turned = torch.stack([-pairs[..., 1::2], pairs[..., ::2]], dim=-1).flatten(-2)
    pooled = turned.transpose(1, 2).amax(1) - pairs[:, -1, 3:7].softmax(-1) + (1 - pairs.mean(2)).pow(2)
    return pooled, turned.permute(1, 0, 2) * 2, pairs.sum(dim=(1,), keepdim=True).sum(-1).sum(-1)


@pytest.mark.parametrize(
    ("function", "kernels", "reason"),
    [
        (rearranged, 1, None),
        (lambda m, x: (x @ m.w, functional.linear(x.T.contiguous().T, m.w.T[:8])), 1, None),
        (lambda m, x: m.b(m.a(x).cumsum(-1)), 2, "cumsum, as mpkc has no such op"),
        (lambda m, x: m.b((h := m.a(x)) - h.mean(0)), 2, None),
        (lambda m, x: ((h := m.a(x)).sort().values, m.b(h)), 1, "getitem, as"),
        (lambda m, x: m.b(m.a(x).view(3, 2, 64).sum(1)), 2, "sum"),
        (lambda m, x: m.a(x) @ x.T, 1, "matmul, as its matrix is not a parameter"),
        (lambda m, x: x * m.a.bias, 0, "mul, as it is next to no matmul"),
        (in_place, 3, "as it has side effects"),
    ],
)
def test_the_rest_stays_in_pytorch_and_the_report_says_why(compiled, function, kernels, reason):
    compiled(Lambda(function, **layers())).assert_matches(noise(6, 64), kernels=kernels)
    assert reason is None or reason in mpkc.torch_report()


def autocast_inside(m, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return m.b(m.a(x).relu())


@torch.no_grad()
@pytest.mark.parametrize(("function", "kernels"), [(lambda m, x: m.b(m.a(x).relu()), 1), (autocast_inside, 0)])
def test_autocast_keeps_its_types(compiled, function, kernels):
    module = compiled(Lambda(function, **layers()), dtype=torch.float32)
    x = noise(6, 64).to(module.where, torch.float32)
    with torch.autocast(module.where, torch.bfloat16, enabled=function is not autocast_inside):
        found, eager = module.compiled(x), module.module(x)
    exact = module.module.b(module.module.a(x).relu())
    assert found.dtype == eager.dtype == torch.bfloat16 and error(found, exact) <= MEAN_ALLOWANCE * error(eager, exact)
    assert len(module.calls) == kernels and ("switches autocast" in mpkc.torch_report()) == (not kernels)


def test_a_product_whose_inputs_dynamo_leaves_open_stays_in_pytorch(compiled):
    module = compiled(Lambda(lambda m, x: functional.linear(x[:, ::2], m.a.weight[3:20, ::2]), **layers()))
    module.compiled = torch.compile(module.module, backend="mpkc", dynamic=True, options=module.options)
    module.assert_matches(noise(6, 64), kernels=0)


def test_a_whole_transformers_model_matches(compiled):
    module = compiled(Lambda(lambda m, ids: m.model(ids, use_cache=False).logits, model=LlamaForCausalLM(CONFIG)))
    with torch.no_grad():
        module.compiled(torch.arange(7, device=module.where)[None])
    kernels = len(module.calls)
    assert kernels > 0
    module.assert_matches(torch.arange(7)[None], kernels=kernels)


def test_each_module_gets_its_own_weights_and_their_changes(compiled):
    first, second = compiled(normed_mlp()), compiled(normed_mlp())
    with torch.no_grad():
        second.module.mlp.up_proj.weight.neg_()
        for module in (first, second, first):
            module.assert_matches(noise(4, 64))
        first.module.load_state_dict({name: -tensor for name, tensor in first.module.state_dict().items()})
    first.assert_matches(noise(4, 64))
    assert mpkc.torch_report().count("Graph") == 1
    first.calls.clear()
    del first, module
    gc.collect()
    assert sum(type(x) is Function and not x._is_closed for x in gc.get_objects()) == 1


def test_gradients_keep_a_graph_in_pytorch(compiled):
    module = compiled(normed_mlp())
    module.compiled(noise(2, 64).to(module.where)).sum().backward()
    assert module.module.norm.weight.grad is not None and not module.calls and "no_grad" in mpkc.torch_report()


def test_the_search_can_be_asked_for_and_other_options_are_refused(compiled):
    parts = {"w": nn.Linear(64, 64, bias=False), "a": nn.Linear(64, 4, bias=False), "b": nn.Linear(4, 64, bias=False)}
    module = compiled(Lambda(lambda m, x: m.w(x) + m.b(m.a(x)) * 0.5, **parts), superoptimize=True)
    module.assert_matches(noise(64))
    assert module.where == "cuda" or len(module.calls[0][0].kernel.entry_points[0].stages) == 1
    with pytest.raises(Exception, match="its options are target, sms, superoptimize"), torch.no_grad():
        compiled(normed_mlp(), fast=True).compiled(noise(64).to(module.where))

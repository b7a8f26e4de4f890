"""transformers' LFM2 as an op graph: short convolutions and attention, in any pattern of layers."""

import json

import torch
import transformers
from safetensors.torch import save_file

from mpkc.frontend import activations, frequencies, layers
from mpkc.frontend.rope import Rope
from mpkc.ir import builder
from mpkc.ir.builder import Weight
from mpkc.kernels.recurrent.tasks import causal_conv
from tests.support.devices import ALL_ENTRY_POINTS, EARLY_SPLIT
from tests.support.programs import build_graph
from tests.support.toys import SHARPNESS

LAYER, EPSILON, THETA = "model.layers.{}", 1e-5, 10000.0
VOCABULARY, INTERMEDIATE = 301, 40


class Hybrid:
    def __init__(self, pattern="cacca", taps=3, hidden=48):
        """`pattern` has c for each convolution, and a for each attention."""
        self.pattern, self.taps, self.hidden, self.heads = pattern, taps, hidden, layers.Heads(2, 1, hidden // 2)

    def write(self, folder):
        config = transformers.Lfm2Config(
            vocab_size=VOCABULARY,
            hidden_size=self.hidden,
            intermediate_size=INTERMEDIATE,
            block_auto_adjust_ff_dim=False,
            num_hidden_layers=len(self.pattern),
            layer_types=["conv" if kind == "c" else "full_attention" for kind in self.pattern],
            num_attention_heads=self.heads.queries,
            num_key_value_heads=self.heads.key_values,
            conv_L_cache=self.taps,
            conv_bias=True,
            rope_parameters={"rope_type": "default", "rope_theta": THETA},
            eos_token_id=None,
        )
        generator, tensors = torch.Generator().manual_seed(0), {}
        for name, parameter in transformers.Lfm2ForCausalLM(config).named_parameters():
            gain = SHARPNESS if "q_proj" in name or "k_proj" in name else 1
            mean, std = (0, gain * parameter.shape[-1] ** -0.5) if parameter.ndim > 1 else ("norm" in name, 0.25)
            tensors[name] = torch.normal(float(mean), std, parameter.shape, generator=generator).bfloat16()
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config.to_dict()))
        return folder

    def build(self, device, folder, **target_changes):
        return build_graph(device, folder, self.graph(), **{"sms": 2} | ALL_ENTRY_POINTS | EARLY_SPLIT | target_changes)

    def graph(self):
        embeddings = Weight("model.embed_tokens.weight", (VOCABULARY, self.hidden))
        kinds = {"c": self._layer(self._convolve), "a": self._layer(self._attend)}
        hidden = builder.stack(builder.gather(embeddings, builder.token()), [kinds[kind] for kind in self.pattern])
        return builder.decoder(builder.matmul(layers.rms_norm(hidden, "model.embedding_norm", EPSILON), embeddings))

    def _layer(self, mix):
        def layer(x):
            x = x + mix(layers.rms_norm(x, f"{LAYER}.operator_norm", EPSILON))
            normed, widths = layers.rms_norm(x, f"{LAYER}.ffn_norm", EPSILON), dict.fromkeys(["w1", "w3"], INTERMEDIATE)
            gate, up = layers.linears(normed, f"{LAYER}.feed_forward", widths)
            return x + layers.linear(activations.silu(gate) * up, f"{LAYER}.feed_forward.w2", x.size)

        return layer

    def _convolve(self, x):
        b, c, inner = layers.fused_linears(x, f"{LAYER}.conv.in_proj", dict.fromkeys("bcx", x.size), bias=True)
        weights = builder.parameter(Weight(f"{LAYER}.conv.conv.weight", (x.size, 1, self.taps)))
        convolved = causal_conv(b * inner, weights) + builder.parameter(Weight(f"{LAYER}.conv.conv.bias", (x.size,)))
        return layers.linear(c * convolved, f"{LAYER}.conv.out_proj", x.size, bias=True)

    def _attend(self, x):
        def head_norm(heads, name):
            return layers.rms_norm(heads, f"{LAYER}.self_attn.{name[0]}_layernorm", EPSILON)

        rotate = layers.rotary([Rope(frequencies.plain(THETA, self.heads.size))])
        projected = layers.linears(x, f"{LAYER}.self_attn", self.heads.projections)
        attended = layers.attend(projected, self.heads, rotate, head_norm=head_norm)
        return layers.linear(attended, f"{LAYER}.self_attn.out_proj", x.size)

"""Toys that are built with all three entry points. Such a kernel is slow to compile, so tests share these few."""

from mpkc.frontend import activations, frequencies, layers
from mpkc.frontend.rope import Rope
from mpkc.ir import builder
from tests.support.devices import ALL_ENTRY_POINTS, EARLY_SPLIT
from tests.support.dialects import EPSILON, GraphDialect
from tests.support.programs import build_graph, write_weights
from tests.support.toys import COMMON_CONFIG, write_toy

VOCABULARY = COMMON_CONFIG["vocab_size"]
_TARGET = ALL_ENTRY_POINTS | EARLY_SPLIT


class Toy:
    def __init__(self, family, queries, key_values, head_size, **config):
        heads = {"num_attention_heads": queries, "num_key_value_heads": key_values, "head_dim": head_size}
        self._family, self._config = family, heads | {"max_position_embeddings": 1024} | config

    def write(self, folder, **changes):
        return write_toy(folder, self._family, **self._config | changes)

    def build(self, device, folder):
        return device.build_model(folder, sms=2 * self._config["num_key_value_heads"], **_TARGET)


class Phi:
    """transformers' Phi: attention beside the MLP, LayerNorm, biases everywhere and RoPE on half of each head."""

    def write(self, folder):
        write_weights(folder, *_phi())
        return folder

    def build(self, device, folder):
        return build_graph(device, folder, _phi()[0], **_TARGET)


def _phi():
    vocabulary, hidden, intermediate, heads, size = VOCABULARY, 96, 150, 4, 24
    m, rotate = GraphDialect(), layers.rotary([Rope(frequencies.plain(10000, size // 2))])

    def project(x, name):
        return m.reshape(m.linear(x, f"model.layers.{{}}.self_attn.{name}", hidden, bias=True), heads, size)

    def rotate_half(x):
        return m.concat(rotate(m.slice(x, 0, size // 2)), m.slice(x, size // 2, size))

    def layer(x):
        normed = m.layer_norm(x, "model.layers.{}.input_layernorm")
        queries, keys, values = (project(normed, name) for name in ("q_proj", "k_proj", "v_proj"))
        attended = builder.flatten(m.attention(rotate_half(queries), rotate_half(keys), values))
        activated = activations.gelu_tanh(m.linear(normed, "model.layers.{}.mlp.fc1", intermediate, bias=True))
        attention = m.linear(attended, "model.layers.{}.self_attn.dense", hidden, bias=True)
        return x + attention + m.linear(activated, "model.layers.{}.mlp.fc2", hidden, bias=True)

    last = m.layer_norm(m.repeat(2, m.embed("model.embed_tokens", vocabulary, hidden), layer), "model.final_layernorm")
    graph = builder.decoder(m.linear(last, "lm_head", vocabulary, bias=True))
    config = {
        "model_type": "phi",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": 2,
        "num_attention_heads": heads,
        "layer_norm_eps": EPSILON,
    }
    return graph, config


USUAL, PHI = Toy("qwen3", 2, 1, 64), Phi()
TOYS = {
    "head 64, head norms": USUAL,
    "head 20, biases, no tile divides": Toy(
        "llama", 3, 1, 20, hidden_size=99, intermediate_size=77, attention_bias=True, mlp_bias=True
    ),
    "head 128, two KV heads, tied": Toy("qwen2", 2, 2, 128, intermediate_size=40, tie_word_embeddings=True),
    "head 256": Toy("qwen3", 1, 1, 256, hidden_size=64, intermediate_size=40),
    "parallel attention and MLP": PHI,
}

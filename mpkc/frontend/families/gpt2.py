"""GPT-2: LayerNorm, learned positions, a plain MLP, and matrices that are stored with their inputs first."""

from dataclasses import replace

from mpkc.frontend.activations import read_activation
from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.dimensions import MAX_LAYERS, MAX_POSITIONS, MAX_VOCABULARY, MAX_WIDTH
from mpkc.frontend.layers import Heads, attend, fused_linears, layer_norm, linear
from mpkc.frontend.model import Model
from mpkc.ir import builder
from mpkc.ir.builder import Graph, Value, Weight
from mpkc.ir.cache_entry import MAX_HEAD_SIZE
from runtime_loader.artifact.settings import Lookup
from runtime_loader.errors import MpkcError

LAYER = "transformer.h.{}"


def lower(config: ConfigReader) -> Model:
    def size(name: str, usual_name: str, default: int, limit: int) -> int:
        return config.size(Lookup(paths=(usual_name, name), default=default, name=name), limit)

    hidden, count = size("n_embd", "hidden_size", 768, MAX_WIDTH), size("n_head", "num_attention_heads", 12, MAX_WIDTH)
    if hidden % count or hidden // count > MAX_HEAD_SIZE:
        raise MpkcError(f"config.json: n_head is {count}. It must divide n_embd into heads of at most {MAX_HEAD_SIZE}.")
    heads, layers = Heads(count, count, hidden // count), size("n_layer", "num_hidden_layers", 12, MAX_LAYERS)
    positions = size("n_positions", "max_position_embeddings", 1024, MAX_POSITIONS)
    vocabulary = config.size(key("vocab_size", 50257), MAX_VOCABULARY)
    inner = config.size(key("n_inner", 4 * hidden, if_null=4 * hidden), MAX_WIDTH)
    epsilon = config.number(key("layer_norm_epsilon", 1e-5), minimum=0)
    activation = read_activation(config, "activation_function", "gelu_pytorch_tanh")
    scale = heads.size**-0.5 if config.flag(key("scale_attn_weights", True)) else 1.0
    shrinks_by_layer = config.flag(key("scale_attn_by_inverse_layer_idx", False))
    is_tied = config.flag(key("tie_word_embeddings", True))
    config.expect_default(key("add_cross_attention", False), "no encoder")

    def layer(x: Value) -> Value:
        normed = layer_norm(x, f"{LAYER}.ln_1", epsilon)
        queries, *others = fused_linears(normed, f"{LAYER}.attn.c_attn", heads.projections, bias=True, transposed=True)
        if shrinks_by_layer:
            queries *= builder.per_iteration([1 / (number + 1)] for number in range(layers))
        x = x + project(attend([queries, *others], heads, scale=scale), "attn.c_proj", hidden)
        widened = project(layer_norm(x, f"{LAYER}.ln_2", epsilon), "mlp.c_fc", inner)
        return x + project(activation(widened), "mlp.c_proj", hidden)

    def project(x: Value, module: str, outputs: int) -> Value:
        return linear(x, f"{LAYER}.{module}", outputs, bias=True, transposed=True)

    tokens = Weight("transformer.wte.weight", (vocabulary, hidden))
    places = Weight("transformer.wpe.weight", (positions, hidden))
    embedded = builder.gather(tokens, builder.token()) + builder.gather(places, builder.position())
    last = layer_norm(builder.repeat(layers, embedded, layer), "transformer.ln_f", epsilon)
    logits = builder.matmul(last, tokens if is_tied else Weight("lm_head.weight", tokens.shape))
    return Model(
        graph=_with_optional_prefix(builder.decoder(logits), "transformer."),
        model_type="gpt2",
        vocab_size=vocabulary,
        max_positions=positions,
        settings=config.settings,
        tied={"lm_head.weight": tokens.name} if is_tied else {},
    )


def _with_optional_prefix(graph: Graph, prefix: str) -> Graph:
    """A checkpoint that was saved from the model without its head lacks the first part of each name."""

    def also_without(weight: Weight) -> Weight:
        views = weight.origin.views
        shorter = (replace(view, tensor=view.tensor.removeprefix(prefix)) for view in views)
        return replace(weight, views=tuple(dict.fromkeys([*views, *shorter])))

    return graph.with_weights(also_without)

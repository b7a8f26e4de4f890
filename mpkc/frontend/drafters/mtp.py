"""The head for multi-token prediction that a model's own checkpoint holds under `mtp.`."""

from typing import Any

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.drafters.next_state import fed_back, hidden_state, next_state_drafter
from mpkc.frontend.drafters.parts import Lowered, Target, as_drafters
from mpkc.frontend.layers import linear
from mpkc.frontend.model import Model
from mpkc.frontend.names import BODY, EMBEDDINGS, OUTPUT_HEAD, Prefixes
from mpkc.frontend.quantization import as_the_checkpoint_is_quantized
from mpkc.ir import builder
from mpkc.ir.builder import Weight
from runtime_loader.errors import MpkcError, option


def lower_mtp(config: dict[str, Any], model: Model) -> Lowered:
    head, layers = model.prediction_layer, key("mtp_num_hidden_layers", 0, if_null=0)
    if head is None or not head.config.integer(layers, minimum=0):
        reason = "its config has no mtp_num_hidden_layers" if head else f"none is supported for {model.model_type}"
        raise MpkcError(f"{option('draft', 'mtp')} needs a model with an MTP head, and {reason}. Use another drafter.")
    head.config.expect_default(key("mtp_num_hidden_layers", 1), "one MTP layer")
    head.config.expect_default(key("mtp_use_dedicated_embeddings", False), "an MTP head on the model's embeddings")

    target = Target(model)
    shape = target.vocab_size, target.hidden
    embedded = head.norm(builder.gather(Weight(EMBEDDINGS, shape), builder.token()), "mtp.pre_fc_norm_embedding")
    joined = builder.concat(embedded, head.norm(hidden_state(target.hidden), "mtp.pre_fc_norm_hidden"))
    output = head.norm(builder.repeat(1, linear(joined, "mtp.fc", target.hidden), head.layer), "mtp.norm")
    draft = builder.decoder(builder.matmul(fed_back(output), Weight(OUTPUT_HEAD, shape)))
    draft = draft.with_weights(
        lambda x: x.renamed(lambda name: name.replace(BODY, "mtp.", 1)) if x.per_iteration else x
    )
    draft = as_the_checkpoint_is_quantized(draft, ConfigReader(config), Prefixes())
    draft, taps = as_drafters(draft, lambda name: name, target.shared_weights), (target.layers,)
    return Lowered(next_state_drafter("mtp", 3, draft, target.tapped(taps), taps))

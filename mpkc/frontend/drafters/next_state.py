"""What EAGLE-3 and MTP share: one causal layer pairs a position's hidden state with the next token.

It drafts the token after that, and its own output stands in for the hidden state of the next position. Following the
model replaces those stand-ins, and the keys and values that came of them.
"""

from mpkc.frontend.drafters.parts import HIDDEN, following, with_cache
from mpkc.ir.builder import Graph, Value
from mpkc.ir.graph import Drafter
from mpkc.ir.state import Layers
from mpkc.kernels.drafting.hidden import Recall, keep, recall
from runtime_loader.artifact.manifest import Drafting


def hidden_state(size: int) -> Value:
    return recall(HIDDEN, size)


def fed_back(output: Value) -> Value:
    return keep(output, HIDDEN, ahead=1)


def next_state_drafter(kind: str, tokens: int, draft: Graph, from_model: Value, taps: Layers) -> Drafter:
    """`from_model` is the hidden state of a position that the model has computed."""
    draft, (sample,) = with_cache(draft), draft.outputs.values()
    (recalled,) = (value for value in draft.values if isinstance(value.op, Recall))
    rules = Drafting(kind=kind, tokens=tokens, span_rows=1, lead=2, follows=True, vocab_size=sample.inputs[0].size)
    return Drafter(rules, draft, following(draft, {recalled: keep(from_model, HIDDEN)}), taps)

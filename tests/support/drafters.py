"""Toy drafters in their reference implementations, trained for a moment on their model's own answer.

Each gives the logits of a round's drafts, for the tokens up to its anchor and the drafts that were chosen.
"""

import json
import sys
from unittest.mock import MagicMock, patch

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy, pad

from tests.support.toys import toy_tokens

PROMPT = toy_tokens(50, 301)
ANSWER_TOKENS = 40


def import_speculators():
    sys.modules.setdefault("speculators.train.data", MagicMock())  # Its reader of data sets needs many more packages.
    with patch("torch.cuda.is_available", lambda: False):  # With a GPU, it would compile its models.
        import speculators.models.mtp.model_definitions

    return speculators


class ToyDrafter:
    training_steps = 0
    """Enough for some drafts to be right, and too few for all."""

    def __init__(self, target_folder):
        torch.manual_seed(0)
        self.target = transformers.AutoModelForCausalLM.from_pretrained(target_folder, dtype=torch.float32)
        self.target.requires_grad_(False)
        self.module = self.make()
        with torch.no_grad():
            for name, tensor in self.module.named_parameters():
                if "embed_tokens" not in name:
                    tensor.add_(torch.randn_like(tensor) * 0.25) if tensor.ndim == 1 else tensor.normal_(0, 0.1)
        text = self.target.generate(torch.tensor([PROMPT]), max_new_tokens=ANSWER_TOKENS, do_sample=False)
        states = self.hidden_states(text[0].tolist())
        optimizer = torch.optim.Adam([x for x in self.module.parameters() if x.requires_grad], 5e-3)
        for _ in range(self.training_steps):
            optimizer.zero_grad()
            self.loss(text, states).backward()
            optimizer.step()
        self.module.bfloat16().float().eval().requires_grad_(False)
        self.restore_frequencies()

    def restore_frequencies(self):
        """The way through BF16 is meant for the weights alone."""
        for name, buffer in self.make().named_buffers():
            if "inv_freq" in name:
                self.module.get_buffer(name).copy_(buffer)

    def hidden_states(self, tokens):
        return self.target(torch.tensor([tokens]), output_hidden_states=True).hidden_states

    def token_of(self, logit):
        return logit

    def write(self, folder):
        self.module.save_pretrained(folder)
        return folder

    def shape(self, **changes):
        keys = "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
        return {key: getattr(self.target.config, key) for key in keys} | {"head_dim": 32} | changes


class DFlash(ToyDrafter):
    training_steps, block = 14, 6

    def __init__(self, target_folder, **own_config):
        self._own = {"mask_token_id": 300, "target_layer_ids": [0, 2]} | own_config
        super().__init__(target_folder)

    def make(self):
        from dflash.model import DFlashDraftModel

        own = {"num_target_layers": self.target.config.num_hidden_layers, "block_size": self.block}
        shape = self.shape(num_hidden_layers=2, rope_theta=500.0)
        return DFlashDraftModel(transformers.Qwen3Config(**shape, **own, dflash_config=self._own))

    def loss(self, text, states):
        anchors = range(len(PROMPT), text.shape[1] - self.block, 3)
        logits = [self._block(text[0, p].item(), p, states, self.block - 1) for p in anchors]
        return cross_entropy(torch.cat(logits), torch.cat([text[0, p + 1 : p + self.block] for p in anchors]))

    def logits(self, tokens, drafts):
        return self._block(tokens[-1], len(tokens) - 1, self.hidden_states(tokens), len(drafts)).numpy()

    def _block(self, anchor, position, states, drafts):
        from dflash.model import extract_context_feature

        block = self.target.get_input_embeddings()(torch.tensor([[anchor, *[self.module.mask_token_id] * drafts]]))
        hidden = self.module(
            position_ids=torch.arange(position + 1 + drafts)[None],
            noise_embedding=block * self._own.get("input_embedding_scale", 1),
            target_hidden=extract_context_feature(states, self.module.target_layer_ids)[:, :position],
        )
        return self.module.compute_logits(hidden[0, 1:], self.target.lm_head)


class Eagle3(ToyDrafter):
    training_steps = 8

    def __init__(self, target_folder, layer="llama", as_published=False, **own_config):
        """`as_published` is the format of its authors, and not that of speculators."""
        self._layer, self._as_published, self._own = layer, as_published, {"draft_vocab_size": 200} | own_config
        super().__init__(target_folder)

    def make(self):
        speculators, size = import_speculators(), self._own["draft_vocab_size"]
        shape = self.shape(num_hidden_layers=1, attn_implementation="eager")
        layer = transformers.AutoConfig.for_model(self._layer, **shape)
        module = speculators.Eagle3DraftModel(
            speculators.Eagle3SpeculatorConfig(transformer_layer_config=layer, **self._own)
        )
        self._tokens = torch.randperm(301, generator=torch.Generator().manual_seed(1))[:size].sort().values
        module.load_vocab_mappings(torch.isin(torch.arange(301), self._tokens), self._tokens - torch.arange(size))
        module.embed_tokens.weight.copy_(self.target.get_input_embeddings().weight * (1 if self._as_published else 2))
        module.lm_head.requires_grad_()
        return module

    def token_of(self, logit):
        return self._tokens[logit].item()

    def loss(self, text, states):
        logit_of = torch.full([301], -100).index_put_([self._tokens], torch.arange(len(self._tokens)))
        steps = enumerate(self._steps(text[:, 1:], [x[:, :-1] for x in states], 3))
        first = len(PROMPT) - 1
        return sum(cross_entropy(logits[first : -1 - n], logit_of[text[0, first + 2 + n :]]) for n, logits in steps)

    def logits(self, tokens, drafts):
        states = [pad(x, (0, 0, 0, len(drafts))) for x in self.hidden_states(tokens[:-1])]
        steps = self._steps(torch.tensor([[*tokens[1:], *drafts]]), states, len(drafts))
        return torch.stack([logits[len(tokens) - 2] for logits in steps]).numpy()

    def write(self, folder):
        if not self._as_published:
            return super().write(folder)
        own = self.module.state_dict().items()
        tensors = {x.replace("layers.0", "midlayer"): y for x, y in own if "verifier" not in x and "embed" not in x}
        config = self.module.config.transformer_layer_config.to_dict() | self._own
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config | {"architectures": ["LlamaForCausalLMEagle3"]}))
        return folder

    def _steps(self, next_tokens, states, steps):
        layers, found = len(states) - 1, []
        taps = self._own.get("eagle_aux_hidden_state_layer_ids", [2, layers // 2, layers - 3])
        with self.module.lm_head.register_forward_hook(lambda module, inputs, logits: found.append(logits[0])):
            self.module(torch.cat([states[n] for n in taps], -1), next_tokens, 0 * next_tokens, ttt_steps=steps)
        return found


class Mtp(ToyDrafter):
    """speculators has the layer. As in vLLM, each draft attends to those before it."""

    training_steps = 12
    _NAMES = {"input_proj": "fc", "final_layernorm": "norm"}  # noqa: RUF012
    _NAMES |= {"hidden_layernorm": "pre_fc_norm_hidden", "token_layernorm": "pre_fc_norm_embedding"}

    def make(self):
        classes = import_speculators().models.mtp.model_definitions.mtp_model_classes
        return classes[self.target.config.model_type].first_layer_class(self.target.config)

    def loss(self, text, states):
        logits = self.target.lm_head(self._outputs(states[-1][:, :-2], text[:, 1:-1]))
        return cross_entropy(logits[0, len(PROMPT) - 1 :], text[0, len(PROMPT) + 1 :])

    def logits(self, tokens, drafts):
        states = self.hidden_states(tokens[:-1])[-1]
        for done in range(len(drafts)):
            outputs = self._outputs(states, torch.tensor([[*tokens[1:], *drafts[:done]]]))
            states = torch.cat([states, outputs[:, -1:]], 1)
        return self.target.lm_head(states[0, -len(drafts) :]).numpy()

    def add_to(self, folder):
        tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
        for name, tensor in self.module.state_dict().items():
            module, rest = name.split(".", 1)
            tensors[f"mtp.{self._NAMES.get(module, f'layers.0.{module}')}.{rest}"] = tensor.bfloat16()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))

    def _outputs(self, states, next_tokens):
        positions = torch.arange(length := states.shape[1])[None]
        return self.module(
            states,
            self.target.get_input_embeddings()(next_tokens),
            attention_mask=torch.full((length, length), -torch.inf).triu(1)[None, None],
            position_embeddings=self.target.model.rotary_emb(states, positions.expand(3, -1, -1)),
        )


class SmallerModel:
    def __init__(self, folder):
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(
            False
        )

    def token_of(self, logit):
        return logit

    def logits(self, tokens, drafts):
        own = torch.tensor([[*tokens, *drafts[:-1]]]).clamp(max=self._model.config.vocab_size - 1)
        return self._model(own).logits[0, -len(drafts) :, :301].numpy()

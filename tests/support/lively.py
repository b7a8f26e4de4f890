"""Small checkpoints with lively random weights, which transformers itself names, shapes and saves."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
import transformers

from tests.support.toys import SHARPNESS


@dataclass(frozen=True)
class LivelyToy:
    config: Mapping
    distributions: Mapping = field(default_factory=dict)
    """The mean and the standard deviation of each parameter whose name ends with the key. The first match counts."""
    model_class: str = "AutoModelForCausalLM"

    def changed(self, **changes):
        """The keys go into `text_config` if there is one."""
        if "text_config" in self.config:
            changes = {"text_config": self.config["text_config"] | changes}
        return replace(self, config=self.config | changes)

    def with_faint_embeddings(self):
        """The first norm's epsilon then matters."""
        return replace(
            self,
            distributions={"embed_tokens.weight": (0, 0.003), "embeddings.weight": (0, 0.003)} | self.distributions,
        )

    @property
    def vocabulary(self):
        return self.config.get("text_config", self.config)["vocab_size"]

    def write(self, folder, device="cpu"):
        config = transformers.AutoConfig.for_model(**copy.deepcopy(self.config))
        with torch.device(device):
            model = getattr(transformers, self.model_class).from_config(config, dtype=torch.bfloat16)
        generator = torch.Generator(device).manual_seed(0)
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor.normal_(*self._distribution(name, tensor.shape), generator=generator)
        transformers.logging.disable_progress_bar()
        model.save_pretrained(folder)
        return folder

    def _distribution(self, name, shape):
        for ending, distribution in self.distributions.items():
            if name.endswith(ending):
                return distribution
        if name.endswith("bias"):
            return 0.0, 0.3
        if len(shape) == 1:
            return 1.0, 0.25
        return 0.0, (SHARPNESS if "q_proj" in name or "k_proj" in name else 1) * shape[-1] ** -0.5

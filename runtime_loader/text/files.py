"""The small files that travel with an artifact."""

from runtime_loader.checkpoint import Checkpoint

MODEL_CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
TEXT_FILES = (MODEL_CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, CHAT_TEMPLATE)
TEMPLATE_FOLDER, TEMPLATE_SUFFIX = "additional_chat_templates", ".jinja"


def collect_text_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """A folder that holds these files tokenizes and stops as the checkpoint does."""
    names = (*TEXT_FILES, *additional_templates(checkpoint))
    return {name: data for name in names if (data := checkpoint.read_bytes(name)) is not None}


def additional_templates(checkpoint: Checkpoint) -> list[str]:
    """The files in which transformers saves each named template but the default."""
    return [name for name in checkpoint.list_folder(TEMPLATE_FOLDER) if name.endswith(TEMPLATE_SUFFIX)]

"""Text to token ids and back, with the results that transformers gives but without importing it."""

from runtime_loader.text.answer import AnswerText, StopStrings
from runtime_loader.text.files import collect_text_files
from runtime_loader.text.special_tokens import end_token_ids
from runtime_loader.text.tokenizer import Tokenizer

__all__ = ["AnswerText", "StopStrings", "Tokenizer", "collect_text_files", "end_token_ids"]

"""The one request that the server, the commands and Python share: from messages or a prompt to an answer's text."""

from runtime_loader.answering.answerer import Answerer, Prepared
from runtime_loader.answering.question import Question, Refusal
from runtime_loader.answering.reader import Piece, PlacedChoice, Reader

__all__ = ["Answerer", "Piece", "PlacedChoice", "Prepared", "Question", "Reader", "Refusal"]

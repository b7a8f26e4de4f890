"""The markup of a model's answers, which sets reasoning and tool calls apart: how to parse it, and how to demand it."""

from runtime_loader.markup.markup import Markup
from runtime_loader.markup.parser import Parser
from runtime_loader.markup.parts import CallDelta, Named, Parts, ToolChoice

__all__ = ["CallDelta", "Markup", "Named", "Parser", "Parts", "ToolChoice"]

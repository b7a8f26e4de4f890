"""Builds a model with a drafter, and runs its rounds."""

from dataclasses import replace

from mpkc.pipeline.compiler import lower_entry_points
from mpkc.pipeline.drafter_source import Drafted, find_drafter
from mpkc.pipeline.output import write_artifact
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.scheduling.rounds import make_room
from tests.support.devices import ALL_ENTRY_POINTS, EARLY_SPLIT, read_model, write_model_artifact


def with_drafter(folder, draft, tokens=None):
    model, checkpoint = read_model(folder), open_checkpoint(folder)
    found = find_drafter(draft, tokens, Drafted(model, checkpoint.config(), checkpoint), config_only=False)
    return replace(model, graph=replace(model.graph, drafter=found.drafter)), found


def build_with_drafter(device, folder, draft, tokens=None, damage=None, **target_changes):
    model, found = with_drafter(folder, draft, tokens)
    target = device.target(**{"sms": 4} | ALL_ENTRY_POINTS | EARLY_SPLIT | target_changes)
    if damage:
        entries = lower_entry_points(model.graph, target)
        compiled = device.emit([replace(entry, schedule=damage(entry.schedule)) for entry in entries], target)
    else:
        compiled = device.compile(model.graph, target)
    out = write_model_artifact(folder, model, compiled)
    write_artifact(out, open_artifact(out).manifest.model_copy(update={"drafter": found.info}), compiled.files)
    return out


def run_rounds(engine, prompts, drafts, runs, positions, **fields):
    """For each prompt: its rounds, as the tokens up to the anchor and the outcome with its logits."""
    texts, rounds = [list(prompt) for prompt in prompts], [[] for _ in prompts]
    with engine.exclusive(sum(len(text) + 192 for text in texts), len(texts)) as loan:
        drafters = []
        for text in texts:
            *_, last = loan.prefill(state := loan.sequence(), text, len(text), **fields)
            text.append(last.choices[0].token)
            drafters.append(loan.drafter(state, text))
        for _ in range(runs):
            assert all(drafter.catch_up(engine.backend, text) for drafter, text in zip(drafters, texts, strict=True))
            assert make_room(drafters, positions, drafts, may_evict=True) == positions
            spans = [x.span(text[:], drafts, positions, **fields) for x, text in zip(drafters, texts, strict=True)]
            for outcomes in loan.run(spans, positions, logits=True):
                for text, own, outcome in zip(texts, rounds, outcomes, strict=True):
                    own.append((text[:], outcome))
                    text += [choice.token for choice in outcome.choices]
            for drafter, text, own in zip(drafters, texts, rounds, strict=True):
                drafter.model.advance(text, len(text) - 1 - drafter.model.length)
                drafter.advance(text, len(own[-1][0]) - 1)
    return rounds

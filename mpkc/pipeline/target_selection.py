"""Settles which GPUs a build is for."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from math import isclose

from mpkc.codegen import nvrtc
from mpkc.targets.target import MAX_SMS, Target, TargetArgument, load_target, name_for, target_names
from runtime_loader.cuda.driver import LEAST_CAPABILITY, Gpu, dotted, find_gpus
from runtime_loader.errors import MpkcError, UsageError, option

logger = logging.getLogger("mpkc")

_DEFAULT = "h100"
_SAME_MEMORY = 0.03
"""Cards of one kind report sizes that differ by this much, with their driver and with what it reserves."""
_ASSUMED_BYTES_PER_SECOND_AND_SM = 10_000_000_000
"""Stands in where the driver reports no bandwidth. Cards with GDDR memory have about this much."""


def choose_targets(
    given: TargetArgument | Sequence[TargetArgument] | None, sms: int | None, gpus: int, tuned_for: Collection[str]
) -> list[Target]:
    wanted = [given] if given is None or isinstance(given, str | os.PathLike) else [*given]
    targets: dict[str, Target] = {}
    for target in (choose_target(name, sms, gpus, tuned_for) for name in wanted or [None]):
        if targets.setdefault(target.name, target) != target:
            raise UsageError(f"Two different {option('target')} are both named {target.name!r}. Rename one's file.")
    return list(targets.values())


def choose_target(
    name: TargetArgument | None, sms: int | None, gpus: int = 1, tuned_for: Collection[str] = (), emulated: bool = False
) -> Target:
    """With no name, it is for the first `gpus` cards here, which are those that the loader takes.

    `tuned_for` names the targets of the build's tunings. A kernel that is only `emulated` does not mind an old card.
    """
    if name is not None:
        return load_target(name).with_sms(sms)
    try:
        cards, why_none = find_gpus()[:gpus], "there is no GPU here"
    except MpkcError as error:
        cards, why_none = [], f"the GPUs here cannot be asked. {error}"
    if emulated and any(card.compute_capability < LEAST_CAPABILITY for card in cards):
        cards, why_none = [], "the emulator will run it"
    if cards:
        target, reason = target_for(cards, tuned_for), f"for the {' and '.join({card.name: 0 for card in cards})} here"
    else:
        target, reason = load_target(_DEFAULT), f"the default, as {why_none}"
    target = target.with_sms(sms)
    logger.info("Target: %s with %d SMs (%s)", target.name, target.sms, reason)
    return target


def target_here() -> Target:
    if not (cards := find_gpus()[:1]):
        raise MpkcError("There is no NVIDIA GPU here to describe.")
    return target_for(cards)


def target_for(cards: Sequence[Gpu], tuned_for: Collection[str] = ()) -> Target:
    """The shipped target that describes these cards, or else one from their own figures."""
    _check_buildable(cards)
    own = _from_figures(cards)
    alike = [x for x in map(load_target, target_names()) if x.compute_capability == own.compute_capability]
    for target in alike:
        is_same = (target.sms, target.shared_bytes) == (own.sms, own.shared_bytes)
        is_same &= isclose(target.memory_bytes, own.memory_bytes, rel_tol=_SAME_MEMORY)
        if is_same and all(card.is_named(target.device_name) for card in cards):
            return target
    # A tuning fixes its kernel, so one for a shipped target gets that target's, as far as these cards can hold it.
    if tuned := next((target for target in alike if target.name in tuned_for), None):
        fitted = {"sms": min(tuned.sms, own.sms), "shared_bytes": min(tuned.shared_bytes, own.shared_bytes)}
        return tuned.model_copy(update=fitted | {"memory_bytes": own.memory_bytes})
    return own


def _check_buildable(cards: Sequence[Gpu]) -> None:
    cure = (
        f"To build for another machine or for the emulator, give {option('target')}, such as {_DEFAULT}. "
        "To build for other GPUs here, name those in CUDA_VISIBLE_DEVICES."
    )
    for card in cards:
        if problem := card.why_unsupported():
            raise MpkcError(f"{problem} {cure}")
    if len({card.compute_capability for card in cards}) > 1:
        found = " and ".join(f"GPU {card.index} ({card.name}) has {dotted(card.compute_capability)}" for card in cards)
        raise MpkcError(f"All ranks run one kernel, so they need one compute capability, but {found}. {cure}")
    nvrtc.require_architecture(_architecture(cards[0]))


def _architecture(card: Gpu) -> str:
    major, minor = card.compute_capability
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def _from_figures(cards: Sequence[Gpu]) -> Target:
    """All ranks run the same kernel, so each figure is the least that any card has."""
    smallest = min(cards, key=lambda card: card.sms)
    bulk_copies = smallest.compute_capability >= (9, 0)
    bandwidth = min(card.memory_bytes_per_second or card.sms * _ASSUMED_BYTES_PER_SECOND_AND_SM for card in cards)
    return Target(
        name=name_for(re.sub(r"^(NVIDIA |GeForce )+", "", smallest.name)),
        device_name=smallest.name,
        architecture=_architecture(smallest),
        sms=min(smallest.sms, MAX_SMS),
        shared_bytes=min(card.shared_bytes for card in cards),
        memory_bytes=min(card.memory_bytes for card in cards),
        memory_bytes_per_second=bandwidth,
        bulk_copies=bulk_copies,
        wgmma=smallest.compute_capability == (9, 0),
        copies_in_flight=_copies_in_flight(bandwidth / smallest.sms, bulk_copies),
    )


def _copies_in_flight(bytes_per_second_and_sm: float, bulk_copies: bool) -> tuple[int, ...]:
    """An SM needs as many as hide the latency of its share of the bandwidth. The shipped targets sample that curve."""
    samples = (target for target in map(load_target, target_names()) if target.bulk_copies == bulk_copies)
    return min(samples, key=lambda x: abs(x.memory_bytes_per_second / x.sms - bytes_per_second_and_sm)).copies_in_flight

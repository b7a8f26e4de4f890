"""The structs that the host and the kernels share. They are declared here alone, and the compiler writes their C++."""

from collections.abc import Mapping
from functools import cache
from operator import itemgetter
from typing import Any
from zlib import crc32

import numpy as np

_SCALARS = {"u32": "<u4", "u64": "<u8", "float": "<f4"}


class Struct:
    """A field's type is a C++ scalar or pointer type, another struct, or a pair of one of those and a length."""

    def __init__(self, name: str, /, **fields: "str | Struct | tuple[str | Struct, int]") -> None:
        self.name = name
        self._fields = {key: kind if isinstance(kind, tuple) else (kind, None) for key, kind in fields.items()}
        self._values_of = itemgetter(*fields)
        self.dtype: np.dtype[np.void] = np.dtype(
            [(key, _dtype(kind), (length,) if length else ()) for key, (kind, length) in self._fields.items()],
            align=True,
        )

    def __str__(self) -> str:
        return self.name

    @property
    def declaration(self) -> str:
        fields = (f"  {kind} {key}{f'[{length}]' if length else ''};\n" for key, (kind, length) in self._fields.items())
        return f"struct {self} {{\n{''.join(fields)}}};\nstatic_assert(sizeof({self}) == {self.dtype.itemsize});"

    def offset(self, field: str) -> int:
        assert self.dtype.fields
        return self.dtype.fields[field][1]

    def record(self, values: Mapping[str, Any]) -> tuple[Any, ...]:
        """Every field must have a value, and other keys are ignored."""
        return self._values_of(values)  # type: ignore[no-any-return]

    def pack(self, **values: Any) -> bytes:
        return np.array(self.record(values), self.dtype).tobytes()


def _dtype(kind: str | Struct) -> Any:
    return kind.dtype if isinstance(kind, Struct) else "<u8" if kind.endswith("*") else _SCALARS[kind]


FAULT_RECORD = Struct("FaultRecord", fault="u32", step="u32", iteration="u32", stage="u32", counter="u32")


@cache
def status_struct(sms: int) -> Struct:
    return Struct(
        "Status",
        stop_requested="u32",  # The host writes it while the kernel runs.
        gave_up="u32",  # Whether an SM of any rank has.
        records=(FAULT_RECORD, sms),
        masked_steps="u32",  # For how many steps the host has given masks.
    )


@cache
def sequence_struct(states: int) -> Struct:
    """A request starts with one of these for each span. A list is given by its offset in the request, in words."""
    return Struct(
        "Sequence",
        # The span of the first step.
        start="u32",
        first_row="u32",
        rows="u32",
        drafts="u32",
        first_token="u32",
        known="u32",  # How many tokens of the sequence are known.
        # The known tokens from `start` on, as far as the launch can reach, and then the drafts. With `counts` it has
        # all known tokens, and the length of the prompt before the one at position 0. For rounds it has all known
        # tokens too, and room in which the kernel writes its drafts and its choices.
        tokens="u32",
        tables=("u32", max(1, states)),  # For each state, a list of pages or a `Slots`.
        end_tokens="u32",  # With `counts`, the number of biases follows them, and then each `Bias`.
        end_token_count="u32",
        counts="u32",  # A word for each token, as counts.cuh says. 0 for neither penalties nor biases.
        top_k="u32",
        seed_low="u32",
        seed_high="u32",
        logprobs="u32",  # 0, or 1 + the number of likeliest tokens.
        inverse_temperature="float",  # 0 for greedy.
        top_p="float",
        min_p="float",
        repetition_penalty="float",
        presence_penalty="float",
        frequency_penalty="float",
    )


NO_SLOT = 2**32 - 1
SLOTS = Struct("Slots", initial="u32", snapshot="u32", ring_size="u32")
"""As `Slots` in the backend's protocol. The ring's slots follow it."""

BIAS = Struct("Bias", token="u32", value="float", first_position="u32")
"""Before that position, the token is chosen only if no other is allowed."""

COUNT_JOB = Struct("CountJob", request="u32*")
"""The argument of `mpkc_count`, which fills the `counts` of a request's sequences."""

SPILLS = Struct("Spills", distance="u64", capacity="u32", used="u32")
"""The pool of weights/formats/bf12.py. While a kernel packs, `used` also counts the spills that found no room.

The pool lies `distance` bytes from this struct, modulo 2^64, also for a process that maps both at other addresses."""

PEER = Struct("Peer", weights="const char*", arena="u32*", counters="u32*", status="Status*")
"""What the other ranks can reach of a rank's memory. The host has cleared it on all ranks before it launches any."""
POOL = Struct("Pool", address="char*", units="u32")
"""The pages or the slots of one state."""
ARRAY = Struct("Array", address="char*", row_stride="u64", head_stride="u64")
"""An input or an output of a function, in the caller's memory. The strides are in bytes."""


@cache
def launch_struct(ranks: int, states: int, arrays: int) -> Struct:
    """A kernel's one argument. C++ has no empty arrays, so an element may be spare."""
    return Struct(
        "Launch",
        own=PEER,
        request="u32*",
        results="u32*",  # [step, output row, word] in mapped host memory. A function has one word: whether it gave up.
        logits="float*",  # [step, output row, vocabulary], or null. Like the results, only rank 0 has them.
        draft_logits="float*",  # [drafting step, row, the drafter's vocabulary], or null.
        trace="u32*",  # Only a profiling build writes it.
        spans="u32",
        rows="u32",  # Of the first step.
        outputs="u32",  # The rows that get results. In an entry point that is not the prefill, those are all rows.
        decoding="u32",  # How many of a prefill's first spans have one row, and take the tasks of a batch.
        row_spans="u32",  # The offset in the request of a byte for each row: the number of its span.
        output_rows="u32",  # The offset in the request of each output's row.
        steps="u32",  # Rounds end once a sequence has moved on by this many positions.
        drafts="u32",  # Unless 0, each step is a round, in which the drafter gives each sequence this many.
        result_words="u32",
        masks="u32",  # The offset in the request of what masks.py writes, or 0 if no span has a grammar.
        last_mask="u32",  # The offset of the last one that has room.
        residual="u32",  # The offset in the request of what relay.cuh reads and writes.
        patience_us="u32",
        first_position="u32",  # Of a function, whose request is the same for all calls.
        rank="u32",
        pools=(POOL, max(1, states)),
        arrays=(ARRAY, max(1, arrays)),
        peers=(PEER, ranks),  # This rank is among them.
    )


def kernel_structs(sms: int, ranks: int, states: int, arrays: int) -> list[Struct]:
    """Each after those that it uses."""
    fixed = [SLOTS, BIAS, COUNT_JOB, SPILLS, PEER, POOL, ARRAY]
    return [FAULT_RECORD, status_struct(sms), sequence_struct(states), *fixed, launch_struct(ranks, states, arrays)]


@cache
def structs_digest() -> str:
    return f"{crc32(''.join(struct.declaration for struct in kernel_structs(1, 1, 1, 1)).encode()):08x}"

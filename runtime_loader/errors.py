"""The failures that a user can act on. Each message names the cause and the cure, in the words of whoever asked."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Spelling = Callable[[str, str | None], str]
"""Writes an option, given its Python keyword and the `repr` of its value, if the message names one."""

_OPTION = re.compile("\x02(\\w+)(?:=([^\x03]*))?\x03")


def option(keyword: str, value: object = None) -> str:
    """Stands for an option in an error's message: a keyword to Python, and a flag on the command line."""
    return f"\x02{keyword}\x03" if value is None else f"\x02{keyword}={value!r}\x03"


def as_keyword(keyword: str, value: str | None) -> str:
    return keyword if value is None else f"{keyword}={value}"


def as_flag(keyword: str, value: str | None) -> str:
    flag = f"--{keyword.replace('_', '-')}"
    return flag if value is None or value == "True" else f"{flag} " + value.strip("'")


class MpkcError(Exception):
    """A failure with a known cause. The command line prints it and exits with status 1."""

    def __init__(self, *args: object) -> None:
        self.message = str(Exception(*args))
        """The text with each `option` still open, for quoting in another error's message."""
        super().__init__(*((self.spelled(as_keyword),) if _OPTION.search(self.message) else args))

    def spelled(self, spelling: Spelling) -> str:
        return _OPTION.sub(lambda match: spelling(match[1], match[2]), self.message)


@contextmanager
def about_the_drafter() -> Iterator[None]:
    """A drafter's files have the same names as the model's, so an error must say whose it means."""
    try:
        yield
    except MpkcError as error:
        raise type(error)(f"The drafter: {error.message}") from None


class UsageError(MpkcError):
    """A wrong call, such as options that contradict each other. The command line exits with status 2."""


class KernelError(MpkcError):
    """A running kernel gave up: a wait timed out or the logits were not finite. The device stays usable."""


class NonFiniteLogits(KernelError):
    """One sequence's logits hold NaN or +infinity, or nothing finite. The others in its batch go on."""

    @classmethod
    def at(cls, position: int) -> "NonFiniteLogits":
        return cls(f"The logits at position {position} are not finite. Check the weights for NaN and infinity.")

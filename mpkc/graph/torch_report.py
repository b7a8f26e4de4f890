"""What became of each graph that torch.compile has handed over. It imports no torch, so `mpkc` can export it."""

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import count

_numbers = count(1)
_reports: deque["Report"] = deque(maxlen=256)


@dataclass
class Report:
    number: int
    kernels: list[str] = field(default_factory=list)
    left: dict[str, list[str]] = field(default_factory=dict)
    """The ops that stay in PyTorch, by the reason."""

    @staticmethod
    def begin() -> "Report":
        _reports.append(report := Report(next(_numbers)))
        return report

    def leave(self, op: str, reason: str) -> None:
        self.left.setdefault(reason, []).append(op)

    def __str__(self) -> str:
        lines = [f"Graph {self.number}: {len(self.kernels)} {'kernel' if len(self.kernels) == 1 else 'kernels'}"]
        lines += [f"  Kernel {n}: {text}" for n, text in enumerate(self.kernels, 1)]
        return "\n".join(lines + [f"  In PyTorch: {tally(ops)}, as {reason}" for reason, ops in self.left.items()])


def tally(names: list[str]) -> str:
    return ", ".join(name if times == 1 else f"{name} x{times}" for name, times in Counter(names).items())


def torch_report() -> str:
    """For each graph that `torch.compile(..., backend="mpkc")` has met: its kernels, what stays in PyTorch, and why."""
    return "\n".join(map(str, _reports)) or "torch.compile has given mpkc no graph yet. It does so at the first call."

"""One rank's buffers on its GPU, and the argument that hands them to a kernel."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from runtime_loader.artifact.manifest import EntryPoint, Kernel
from runtime_loader.cuda.device import Device
from runtime_loader.cuda.faults import FaultRecord
from runtime_loader.cuda.request import Request
from runtime_loader.cuda.spills import SpillPool
from runtime_loader.cuda.structs import ARRAY, COUNT_JOB, PEER, launch_struct, status_struct
from runtime_loader.functions.launches import Pointer

_COUNT_THREADS = 256
_OPTIONAL_FIELDS = (
    "logits",
    "draft_logits",
    "decoding",
    "drafts",
    "result_words",
    "first_position",
    "masks",
    "last_mask",
    "residual",
)


class Rank:
    def __init__(self, number: int, device: Device, kernel: Kernel) -> None:
        self.number, self.device, self._kernel = number, device, kernel
        self.bound = {"trace": 0, "request": 0, "results": 0}
        """The addresses that all entry points share."""
        self.own_buffers: dict[str, dict[str, int]] = {}
        self.pools = [(0, 0)] * len(kernel.states)
        """For each state: its address, and its number of pages or slots."""
        self.spills: SpillPool | None = None
        """Packing makes it, if any weights are compressed."""
        self._status = np.zeros(1, status_struct(kernel.requires.sms).dtype)
        self._request_words = 0

    @property
    def pool_bytes(self) -> list[int]:
        return [units * state.unit_bytes for (_, units), state in zip(self.pools, self._kernel.states, strict=True)]

    def allocate(self, allocate: Callable[[int], int] | None = None) -> None:
        """All that other ranks reach."""
        self.bound |= self._zeros(self._kernel.buffers | {"status": self._status.nbytes}, allocate)
        self.own_buffers = {entry.name: self._zeros(entry.buffers, allocate) for entry in self._kernel.all_entry_points}

    def peer(self, entry: EntryPoint) -> tuple[int, ...]:
        return PEER.record(self.bound | self.own_buffers[entry.name])

    def drop_pools(self) -> None:
        for number, (address, _) in enumerate(self.pools):
            if address:
                self.device.free(address)
            self.pools[number] = 0, 0

    def make_pools(self, units: Sequence[int]) -> None:
        for number, (count, state) in enumerate(zip(units, self._kernel.states, strict=True)):
            self.pools[number] = self._zeros({"pool": count * state.unit_bytes})["pool"], count

    def prepare(self, entry: EntryPoint, request: Request) -> None:
        """All that other ranks reach is in place when this returns, because an upload waits for the stream."""
        self.clear_status()
        self.clear_buffers(entry)
        self.put_request(request.words, request.words_after)
        if request.residual is not None:
            self.device.upload(self.bound["request"] + 4 * request.fields["residual"], request.residual)
        if request.count_words and self.number == 0:
            self.device.clear(self.bound["request"] + request.words.nbytes, 4 * request.count_words)
            job = COUNT_JOB.pack(request=self.bound["request"])
            self.device.launch("mpkc_count", request.fields["spans"], _COUNT_THREADS, job)

    def clear_status(self) -> None:
        self.device.clear(self.bound["status"], self._status.nbytes)

    def clear_buffers(self, entry: EntryPoint) -> None:
        for name in entry.cleared:
            if entry.buffers[name]:
                self.device.clear(self.own_buffers[entry.name][name], entry.buffers[name])

    def forget_request(self) -> None:
        """The next request gets new memory, and this one stays as it is."""
        self.bound["request"] = self._request_words = 0

    def put_request(self, request: np.ndarray, words_after: int = 0) -> None:
        if (needed := len(request) + words_after) > self._request_words:
            self.free("request")
            self._request_words, words = 0, needed * 5 // 4 + (1 << 14)
            self.bound["request"] = self.device.allocate(4 * words)
            self._request_words = words
        self.device.upload(self.bound["request"], request)

    def request_stop(self) -> None:
        """It sets `stop_requested`, the first word of the status."""
        self.device.upload_beside_kernel(self.bound["status"], np.ones(1, np.uint32))

    def put_masks(self, offset: int, words: np.ndarray, steps: int) -> None:
        """The first copy has ended before the second tells the kernel of it."""
        count = self.bound["status"] + status_struct(self._kernel.requires.sms).offset("masked_steps")
        self.device.upload_beside_kernel(self.bound["request"] + 4 * offset, words)
        self.device.upload_beside_kernel(count, np.array([steps], np.uint32))

    def waive_masks(self) -> None:
        """Lets a kernel whose results nobody will read go on with the masks that it has."""
        self.put_masks(0, np.empty(0, np.uint32), 2**32 - 1)

    def faults(self) -> list[FaultRecord]:
        self.device.download(self._status, self.bound["status"])
        (by_sm,) = self._status["records"]
        faulted = np.flatnonzero(by_sm["fault"]).tolist()
        return [FaultRecord(sm, *by_sm[sm].tolist(), rank=self.number) for sm in faulted]  # type: ignore[misc]

    def free(self, name: str) -> None:
        if self.bound[name]:
            self.device.free(self.bound[name])
            self.bound[name] = 0

    def _zeros(self, sizes: Mapping[str, int], allocate: Callable[[int], int] | None = None) -> dict[str, int]:
        addresses = {name: (allocate or self.device.allocate)(size) for name, size in sizes.items()}
        for name, size in sizes.items():
            self.device.clear(addresses[name], size)
        return addresses


def launch_argument(
    rank: Rank, entry: EntryPoint, fields: Mapping[str, int], peers: Sequence[Rank], arrays: Sequence[Pointer] = ()
) -> bytes:
    """`fields` has those of `Launch` that are not the ranks' own. `peers` are all the ranks."""
    own = {
        "own": rank.peer(entry),
        "rank": rank.number,
        "pools": rank.pools or [(0, 0)],
        "arrays": [ARRAY.record(vars(array)) for array in arrays] or [(0, 0, 0)],
        "peers": [peer.peer(entry) for peer in peers],
    }
    values = dict.fromkeys(_OPTIONAL_FIELDS, 0) | dict(fields) | rank.bound | own
    return launch_struct(len(peers), len(rank.pools), len(arrays)).pack(**values)

"""The program in which NVRTC compiles. It imports nothing of mpkc, so that it starts in milliseconds.

NVRTC needs a process of its own. It takes over SIGINT and SIGTERM while it parses, and answers them by ending the whole
process. After that it ignores them for up to minutes.
"""

import ctypes
import marshal
import os
import sys

_PR_SET_PDEATHSIG, _SIGKILL = 1, 9


def compile_program(
    path: str, source: bytes, headers: dict[bytes, bytes], options: list[bytes]
) -> tuple[int, bytes, bytes]:
    """Gives NVRTC's status, its log and the cubin. `path` is that of the library."""
    library, program = ctypes.CDLL(path), ctypes.c_void_p()

    def strings(*items: bytes) -> "ctypes.Array[ctypes.c_char_p]":
        return (ctypes.c_char_p * len(items))(*items)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        contents = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{what}")(program, contents)
        return contents.raw

    status = library.nvrtcCreateProgram(
        ctypes.byref(program), source, b"kernel.cu", len(headers), strings(*headers.values()), strings(*headers)
    ) or library.nvrtcCompileProgram(program, len(options), strings(*options))
    return status, fetch("ProgramLog").rstrip(b"\0"), fetch("CUBIN")


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, _SIGKILL)  # A build that is killed takes this process with it.
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # ptxas prints some of its notes itself.
        marshal.dump(compile_program(*marshal.loads(sys.stdin.buffer.read())), answer)


if __name__ == "__main__":
    main()

"""The program in which NVRTC compiles. It imports nothing of mpkc, so that it starts in milliseconds.

NVRTC needs a process of its own. It takes over SIGINT and SIGTERM while it parses, and answers them by ending the whole
process. After that it ignores them for up to minutes.
"""

import ctypes
import marshal
import os
import subprocess
import sys

_PR_SET_PDEATHSIG, _SIGKILL = 1, 9
_COMPILATION_FAILED = 6
"""From nvrtc.h."""


def compile_program(
    result: str, path: str, source: bytes, headers: dict[bytes, bytes], options: list[bytes]
) -> tuple[int, bytes, bytes]:
    """Gives NVRTC's status, its log and the `result`, "PTX" or "CUBIN". `path` is that of the library."""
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
    return status, fetch("ProgramLog").rstrip(b"\0"), fetch(result)


def assemble(ptxas: str, ptx: bytes, options: list[str]) -> tuple[int, bytes, bytes]:
    """The files are in memory, so that a build that is killed leaves none behind."""
    with os.fdopen(os.memfd_create("ptx"), "wb") as source, os.fdopen(os.memfd_create("cubin"), "rb") as cubin:
        source.write(ptx)
        source.flush()
        command = [ptxas, *options, "/dev/stdin", "-o", "/dev/stdout"]
        ended = subprocess.run(command, stdin=source, stdout=cubin, stderr=subprocess.PIPE, preexec_fn=end_with_parent)
        return ended.returncode and _COMPILATION_FAILED, ended.stderr, cubin.read()


def end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, _SIGKILL)


def main() -> None:
    end_with_parent()  # A build that is killed takes this process with it.
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # ptxas prints some of its notes itself.
        job, *arguments = marshal.loads(sys.stdin.buffer.read())
        marshal.dump(assemble(*arguments) if job == "assemble" else compile_program(job, *arguments), answer)


if __name__ == "__main__":
    main()

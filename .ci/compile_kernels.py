"""Compile every kernel with NVRTC, for the oldest supported GPU and for Hopper. Needs no GPU."""

import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle

from cuda.bindings import nvrtc

from multigpu.backend.cuda.fused.programs import some_programs
from multigpu.backend.cuda.programs import OPTIONS, Program, every_program


def compile_for(architecture: int, program: Program) -> str | None:
    """The compiler's complaints, if it has any."""
    _, handle = nvrtc.nvrtcCreateProgram(
        program.source().encode(), program.file.encode(), 0, [], []
    )
    # The code is never run, and half the time would go into optimizing it.
    own = f"--gpu-architecture=sm_{architecture}", "--Ofast-compile=mid"
    options = [option.encode() for option in (*OPTIONS, *own)]
    (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(handle)[1]
    nvrtc.nvrtcGetProgramLog(handle, log)
    nvrtc.nvrtcDestroyProgram(handle)
    complaints = log.decode().strip("\0 \n")
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS or complaints:
        return f"sm_{architecture}, {program}: {status!r}\n{complaints}"
    return None


def main() -> int:
    # A program with code for one architecture is compiled for both, and the others take turns.
    old, new = (list(every_program(tensor=tensor)) for tensor in (False, True))
    jobs = [(75, p) for p in old if "__CUDA_ARCH__" in p.source()]
    jobs += [(90, p) for p in new if "__CUDA_ARCH__" in p.source()]
    common = [p for p in new if "__CUDA_ARCH__" not in p.source()]
    jobs += zip(cycle((75, 90, 90)), [*common, *some_programs()])
    with ProcessPoolExecutor() as pool:
        failures = [log for log in pool.map(compile_for, *zip(*jobs, strict=True)) if log]
    print(*failures, sep="\n")
    _, major, minor = nvrtc.nvrtcVersion()
    print(f"NVRTC {major}.{minor} compiled {len(jobs) - len(failures)} of {len(jobs)} programs")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())

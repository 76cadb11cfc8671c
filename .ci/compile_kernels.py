"""Compile the kernels with NVRTC, for the oldest supported GPU and for Hopper. Needs no GPU."""

import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle

from cuda.bindings import nvrtc

from multigpu.backend.cuda.fused.programs import some_programs, tensor_programs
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
    # The many variants of the band kernel and of the stacks' kernels take turns at each.
    bands = (p for p in every_program(tensor=True) if p.file == "banded.cu")
    jobs = list(zip(cycle((75, 90, 90)), bands))
    jobs += zip(cycle((75, 90, 90)), some_programs())
    jobs += zip(cycle((80, 90, 90)), tensor_programs())
    for architecture in (75, 90):
        others = (p for p in every_program(tensor=architecture == 90) if p.file != "banded.cu")
        jobs += [(architecture, program) for program in others]
    with ProcessPoolExecutor() as pool:
        failures = [log for log in pool.map(compile_for, *zip(*jobs, strict=True)) if log]
    print(*failures, sep="\n")
    _, major, minor = nvrtc.nvrtcVersion()
    print(f"NVRTC {major}.{minor} compiled {len(jobs) - len(failures)} of {len(jobs)} programs")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())

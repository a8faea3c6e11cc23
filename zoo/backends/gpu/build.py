"""Compile Triton source for a GPU that this machine need not have, and say what came of it.

`zoo compile` starts this as a script, perhaps in another environment, so it imports nothing but Triton. Its
input is a list of jobs in JSON, and it prints a line for each.
"""

import json
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

OPTIONS = {"enable_fp_fusion": True}  # Triton's default is due to change


def fitted(kernel: Any, types: list[str], capability: int, room: int, warps: int, stages: list[int]) -> Any:
    """The kernel, compiled with the first number of `stages` that fits in `room` bytes, or else the last.

    `types` names the elements of each array, as in "float32".
    """
    codes = [str(getattr(triton.language, name)).replace("uint", "u").replace("int", "i") for name in types]
    signature = {arg: f"*{code}" for arg, code in zip(kernel.arg_names, codes, strict=True)}
    aligned = {(n,): [["tt.divisibility", 16]] for n in range(len(types))}  # as XLA's arrays are
    source = triton.compiler.ASTSource(kernel, signature, attrs=aligned)
    for count in stages:
        options = {"num_warps": warps, "num_stages": count, **OPTIONS}
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        if compiled.metadata.shared <= room:
            break
    return compiled


def build(folder: Path, text: str, name: str, **options: Any) -> dict[str, Any]:
    file = folder / f"kernel{len(list(folder.iterdir()))}.py"
    file.write_text(text, encoding="utf-8")
    compiled = fitted(runpy.run_path(str(file))[name], **options)

    (cubin := file.with_suffix(".cubin")).write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    matrix = re.search(r"\b(wgmma|mma)\.(?:mma_async|sync)", compiled.asm["ptx"])
    return {
        "stages": compiled.metadata.num_stages,
        "shared_memory": compiled.metadata.shared,
        "spills": max(map(int, re.findall(r"STACK:(\d+)", usage))),
        "matrix_instructions": matrix[1] if matrix else "",
        "is_pipelined": "async_copy_global_to_local" in compiled.asm["ttgir"],
    }


def work(jobs: list[dict[str, Any]], folder: Path) -> None:
    os.environ["TRITON_CACHE_DIR"] = str(folder / "cache")  # a build from an earlier run has proved nothing
    for job in jobs:
        error, kernels, start = None, [], time.perf_counter()
        signal.alarm(job["patience"])  # it ends this process, even in the middle of a compiler
        try:
            kernels = [build(folder, **kernel) for kernel in job["kernels"]]
        except Exception as failure:
            error = f"{type(failure).__name__}: {failure}"
        seconds = round(time.perf_counter() - start, 2)
        print(
            json.dumps({"error": error, "stage": "compiler", "seconds": seconds, "kernels": kernels}),
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as _folder:
        work(json.load(sys.stdin), Path(_folder))

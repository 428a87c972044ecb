"""Runs the Triton kernels on the CPU, in Triton's interpreter with its BF16 made exact.

That checks indexing, masks and the quantizer's rounding. The tensor cores' own bits need the GPU.
"""

import os

import numpy as np
import torch


def widen(bits):
    return (np.asarray(bits).astype(np.uint32) << 16).view(np.float32)


def narrow(values):
    return torch.tensor(np.ascontiguousarray(values, np.float32)).bfloat16().view(torch.uint16).numpy()


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

    def convert(data, source, target, rounding):
        return (narrow(data) if target == tl.bfloat16 else widen(data)).reshape(data.shape)

    def dot(self, a, b, acc, *unused):
        total = widen(a.data).astype(np.float64) @ widen(b.data).astype(np.float64) + acc.data
        return handle(total.astype(np.float32), tl.float32)

    interpreter._convert_float = convert
    builder.create_dot = dot
    builder.get_bf16 = lambda self, value: handle(narrow([value]), tl.bfloat16)
    np.seterr(all="ignore")

    from nvfp4_plugins.kernels import kv_cache, launch, packed_gemm, tensor_cores
    from nvfp4_plugins.ops import backend

    def multiply_pairs(a, b):
        x, y = (widen(np.ascontiguousarray(side.handle.data).view(np.uint16)) for side in (a, b))
        return tl.tensor(handle(narrow(x * y).view(np.int32), tl.int32), a.type)

    def code_of_pair(pairs, scales, second):
        bits = pairs.handle.data.view(np.uint16)
        codes = widen((bits.byteswap() if second else bits) & 0x807F) * np.float32(2.0**127)
        values = narrow(codes * widen(scales.handle.data))
        return tl.tensor(handle(values, tl.bfloat16), tl.block_type(tl.bfloat16, list(values.shape)))

    def many_rows(count, width, rows=launch.rows):
        """The interpreter's time goes with the number of programs."""
        return (-(-count // 64),), {**rows(count, width)[1], "ROWS": 64}

    kv_cache.code_of_pair = code_of_pair
    launch.rows = many_rows
    launch.pack = lambda width, pack=launch.pack: {**pack(width), "ROWS": 128}
    launch.unpack = lambda: {"ROWS": 128, "TILES": 4}
    launch.top_k = lambda: {"ROWS": 64}
    packed_gemm._multiply_pairs = multiply_pairs
    packed_gemm._finished = lambda acc: acc
    tensor_cores._capability = lambda device: 90
    backend.kernel_path = lambda device: "triton"

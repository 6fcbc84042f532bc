"""Compiles every Triton kernel to machine code, which needs no GPU."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from shardvec.sharding.tables.gpu_pooling import pool_kernel
from shardvec.trainer.kernels.gpu import exchange, glove, sampling, windows

ARGUMENTS_BY_TYPE = {
    "*i32": "tokens counts words spans aliases negatives inputs targets subwords nodes slots "
    "records",
    "*i64": "runs run_ends states word_count subword_bounds path_bounds codes local_rows offsets",
    "*fp32": "keep_probabilities matrix shard after frequencies losses record_counts directions "
    "principal_curvatures residual_curvatures rows weights",
    "*bf16": "buffer before sums",
    "*u8": "tables",
    "i64": "gap",
    "i32": "window alias_count count draws state_stride dim last_id vocabulary_size split",
    "fp32": "negative_weight input_rate output_rate input_contention output_contention "
    "x_max alpha rate word_factor context_factor contention exposure replicas",
}
ARGUMENT_TYPES = {
    name: type_name for type_name, names in ARGUMENTS_BY_TYPE.items() for name in names.split()
}
SHAPES = {"RUN": 512, "WIDTH": 24, "COLUMNS": 32, "TILE": 16, "BLOCK": 16, "DIRECTIONS": 8}
WITHOUT_LISTS = dict.fromkeys(["subword_bounds", "subwords", "path_bounds", "nodes", "codes"])
# Between them, the two variants of train_tiles take all its branches.
KERNELS = [
    (sampling.count_retained_tokens, {}),
    (sampling.sample_windows, {}),
    (sampling.draw_negatives, {}),
    (windows.train_tiles, {"IS_CBOW": False, **WITHOUT_LISTS}),
    (windows.train_tiles, {"IS_CBOW": True}),
    (exchange.copy_rows, {}),
    (exchange.subtract_rows, {}),
    (exchange.damp_rows, {}),
    (glove.train_records, {}),
    (pool_kernel, {"IS_BACKWARD": False}),
    (pool_kernel, {"IS_BACKWARD": True}),
    (pool_kernel, {"IS_BACKWARD": False, "offsets": None, "weights": None}),
    (pool_kernel, {"IS_BACKWARD": True, "offsets": None, "weights": None}),
]


def compile_kernel(kernel, constants, architecture, warp_count=4):
    constants = {
        name: value for name, value in (SHAPES | constants).items() if name in kernel.arg_names
    }
    signature = {
        name: "constexpr" if name in constants else ARGUMENT_TYPES[name]
        for name in kernel.arg_names
    }
    pointer_alignments = {
        (index,): [["tt.divisibility", 16]]
        for index, type_name in enumerate(signature.values())
        if type_name.startswith("*")
    }
    source = ASTSource(kernel, signature, constants, pointer_alignments)
    options = {"num_stages": 1, "num_warps": warp_count}
    return triton.compile(source, GPUTarget("cuda", architecture, 32), options)


if __name__ == "__main__":
    for kernel, constants in KERNELS:
        for architecture in (80, 90):
            code = compile_kernel(kernel, constants, architecture).asm
            assert code["cubin"]
            if "mma" in code["ptx"]:
                print(f"{kernel.__name__} sm_{architecture} uses tensor cores")

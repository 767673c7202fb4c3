"""A script for the interpreter that has llama-cpp-python: the embeddings of RGB pixels."""

import ctypes
import sys
from pathlib import Path

import llama_cpp as lib
import numpy as np
from llama_cpp import mtmd_cpp as mtmd

path, (width, height, columns) = Path(sys.argv[1]), map(int, sys.argv[2:])
lib.llama_backend_init()
model = lib.llama_model_load_from_file(bytes(path), lib.llama_model_default_params())
options = mtmd.mtmd_context_params_default()
options.n_threads, options.flash_attn_type, options.warmup = 1, 0, False
options.image_min_tokens = 8
context = mtmd.mtmd_init_from_file(bytes(path.with_name(f"mmproj-{path.name}")), model, options)
assert context

pixels = (ctypes.c_uint8 * (3 * width * height)).from_buffer_copy(sys.stdin.buffer.read())
bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(mtmd.mtmd_bitmap_init(width, height, pixels))
marker = mtmd.mtmd_default_marker()
text, chunks = mtmd.mtmd_input_text(marker, len(marker), False, True), mtmd.mtmd_input_chunks_init()
assert mtmd.mtmd_tokenize(context, chunks, ctypes.byref(text), bitmaps, 1) == 0
image = mtmd.mtmd_input_chunks_get(chunks, 1)
assert mtmd.mtmd_encode_chunk(context, image) == 0
shape = mtmd.mtmd_input_chunk_get_n_tokens(image), columns
sys.stdout.buffer.write(np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), shape).tobytes())

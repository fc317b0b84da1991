"""The types that GGUF files are known to have, for work without the engine. It may know more."""

# For each type: its ggml_type, and the values and the bytes of a block.
_WRITABLE = {
    "IQ1_S": (19, 256, 50), "IQ1_M": (29, 256, 56), "IQ2_XXS": (16, 256, 66),
    "IQ2_XS": (17, 256, 74), "IQ2_S": (22, 256, 82), "IQ3_XXS": (18, 256, 98),
    "IQ3_S": (21, 256, 110), "IQ4_XS": (23, 256, 136), "IQ4_NL": (20, 32, 18),
    "Q2_K": (10, 256, 84), "Q3_K": (11, 256, 110), "Q4_K": (12, 256, 144),
    "Q5_K": (13, 256, 176), "Q6_K": (14, 256, 210), "Q1_0": (41, 128, 18), "Q2_0": (42, 64, 18),
    "Q4_0": (2, 32, 18), "Q4_1": (3, 32, 20), "Q5_0": (6, 32, 22), "Q5_1": (7, 32, 24),
    "Q8_0": (8, 32, 34), "TQ1_0": (34, 256, 54), "TQ2_0": (35, 256, 66),
    "MXFP4": (39, 32, 17), "NVFP4": (40, 64, 36), "F8_E4M3": (43, 1, 1),
    "F16": (1, 1, 2), "BF16": (30, 1, 2), "F32": (0, 1, 4),
}  # fmt: skip
_OTHERS = {
    "Q8_1": (9, 32, 36), "Q8_K": (15, 256, 292), "F64": (28, 1, 8),
    "I8": (24, 1, 1), "I16": (25, 1, 2), "I32": (26, 1, 4), "I64": (27, 1, 8),
}  # fmt: skip
_TYPES = _WRITABLE | _OTHERS

#: The types that ggml_quantize_chunk can write, with their numbers.
TENSOR_TYPES = {name: number for name, (number, _, _) in _WRITABLE.items()}
TENSOR_NAMES = {number: name for name, number in TENSOR_TYPES.items()}
#: The names of those that it can neither write nor convert from.
UNCONVERTIBLE = frozenset(_OTHERS)
#: For each type's number, the values and the bytes of a block.
BLOCKS = {number: (values, nbytes) for number, values, nbytes in _TYPES.values()}
F32, F16, BF16, I32, Q8_0 = (_TYPES[name][0] for name in ("F32", "F16", "BF16", "I32", "Q8_0"))

#: llama-quantize's names, with their llama_ftype. A mixture stands before its alias.
FILE_TYPES = {
    "IQ1_S": 24, "IQ1_M": 31, "IQ2_XXS": 19, "IQ2_XS": 20, "IQ2_S": 28, "IQ2_M": 29,
    "IQ3_XXS": 23, "IQ3_XS": 22, "IQ3_S": 26, "IQ3_M": 27, "IQ4_XS": 30, "IQ4_NL": 25,
    "Q2_K_S": 21, "Q2_K": 10, "Q3_K_S": 11, "Q3_K_M": 12, "Q3_K_L": 13, "Q3_K": 12,
    "Q4_K_S": 14, "Q4_K_M": 15, "Q4_K": 15, "Q5_K_S": 16, "Q5_K_M": 17, "Q5_K": 17, "Q6_K": 18,
    "Q1_0": 40, "Q2_0": 41, "Q4_0": 2, "Q4_1": 3, "Q5_0": 8, "Q5_1": 9, "Q8_0": 7,
    "TQ1_0": 36, "TQ2_0": 37, "MXFP4_MOE": 38, "F16": 1, "BF16": 32, "F32": 0, "COPY": 0,
}  # fmt: skip

#: Publishers' names for a mixture whose embeddings and output head are Q8_0.
DERIVED_TYPES = {
    "Q2_K_L": "Q2_K",
    "Q3_K_XL": "Q3_K_L",
    "Q4_K_L": "Q4_K_M",
    "Q5_K_L": "Q5_K_M",
    "Q6_K_L": "Q6_K",
}
#: All that --type takes on any build of llama.cpp.
TYPE_NAMES = (*FILE_TYPES, *DERIVED_TYPES)

#: The file types that have no blocks.
UNQUANTIZED = ("F32", "F16", "BF16", "COPY")

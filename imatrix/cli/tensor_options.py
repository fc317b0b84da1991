"""llama-quantize's options for single tensors, which `quantize` and `check` share."""

from imatrix.cli.groups import panel

TENSORS = panel(
    "Single tensors",
    ("--pure", bool, "Give every tensor the type itself, not a mixture."),
    ("--tensor-type PATTERN=TYPE", list[str], "A type for matching tensors, as attn_q=q8_0."),
    ("--output-tensor-type TYPE", str, "The output head's type."),
    ("--token-embedding-type TYPE", str, "The embeddings' type."),
    ("--leave-output-tensor", bool, "Keep the output head as it is."),
)

"""The flags that only the fork ik_llama.cpp has, and what to do without them."""

import itertools
from collections.abc import Container, Iterable

from imatrix.errors import OptionError

_KINDS = "attn_q attn_k attn_v attn_qkv attn_output ffn_gate ffn_down ffn_up"
_LEAVE_OUT = "leave it out"

ADVICE = {
    # Of its llama-quantize.
    "--custom-q": "give each rule with --tensor-type, or all in a --tensor-type-file",
    **{
        f"--{kind.replace('_', '-')}-type": f"use --tensor-type {kind}=TYPE"
        for kind in _KINDS.split()
    },
    "--ffn-gate-inp-type": "llama.cpp never quantizes the router, so leave it out",
    "--hide-imatrix": "only the names of the imatrix and of its text are recorded, not the folders",
    "--ignore-imatrix-rules": "`imatrix check --fix` fills in the entries that are missing",
    "--repack-pattern": "llama.cpp repacks weights as it loads them, so leave it out",
    "--repack": "llama.cpp repacks weights as it loads them, so leave it out",
    # Of its llama-imatrix.
    **dict.fromkeys(("--layer-similarity", "-lsim"), "`imatrix inspect` compares the layers"),
    "--output-tensor-name": "use --process-output for the output head",
    **dict.fromkeys(("--mla-use", "-mla", "--attention-max-batch", "-amb"), _LEAVE_OUT),
    **dict.fromkeys(("--fused-moe", "-fmoe", "--no-fused-moe", "-no-fmoe"), _LEAVE_OUT),
    **dict.fromkeys(("--run-time-repack", "-rtr", "--smart-expert-reduction", "-ser"), _LEAVE_OUT),
}


def refuse(words: Iterable[str], known: Container[str]) -> None:
    """Raises at the first of the fork's flags that is not among the `known` ones."""
    for word in itertools.takewhile(lambda word: word != "--", words):
        flag = word.partition("=")[0]
        if flag in ADVICE and flag not in known:
            raise OptionError(
                f"{flag} is a flag of ik_llama.cpp, which llama.cpp and imatrix do not take; "
                f"{ADVICE[flag]}."
            )

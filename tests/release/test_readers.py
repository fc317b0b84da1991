"""The other programs that read a release's files run here, and answer as their sources say."""

from tests.support import llama_tools


def test_the_hub_labels_known_types_only():
    labels = llama_tools.hub_labels(["M-UD-Q4_K_XL.gguf", "M-4.5bpw.gguf"])
    assert labels == {"M-UD-Q4_K_XL.gguf": "UD-Q4_K_XL", "M-4.5bpw.gguf": None}


def test_the_multimodal_tool_runs():
    assert "--mmproj" in llama_tools.run(llama_tools.mtmd_cli(), "--help")

"""Real models for the tests, the demo and the benchmark: downloaded and converted once.

Run `python -m tests.support.real_models NAME...` to prepare some and print their paths.
"""

import argparse
from pathlib import Path

from huggingface_hub import hf_hub_download

from tests.support import convert, llama_tools
from tests.support.cache import cached

REPOSITORIES = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2_1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "granite4": "ibm-granite/granite-4.0-350m",
    "gpt2": "openai-community/gpt2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "t5": "google-t5/t5-small",
}
NAMES = (
    "smollm2-bf16",
    "smollm2-f16",
    "smollm2_1.7b-bf16",
    "granite-bf16",
    "granite-q8_0",
    "granite4-bf16",
    "gpt2-f16",
    "minilm-f16",
    "t5-f16",
)
FILES = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
_MORE_FILES = {"granite4": ["chat_template.jinja"]}


def download(model: str) -> Path:
    """A file at a time, since a mirror of the Hub may not list a repository."""
    for name in (*FILES, *_MORE_FILES.get(model, ())):
        path = hf_hub_download(REPOSITORIES[model], name)
    return Path(path).parent


def prepare(name: str) -> Path:
    """The GGUF file for `name`, which is MODEL-TYPE. Quantized types are made from BF16."""
    model, weight_type = name.split("-")

    def make(path: Path) -> None:
        if weight_type.upper() in convert.DTYPES:
            repository = REPOSITORIES[model]
            folder = download(model)
            convert.convert(folder, path, weight_type.upper(), name=repository.split("/")[1])
        else:
            llama_tools.run(
                llama_tools.tool("llama-quantize"), prepare(f"{model}-bf16"), path, weight_type
            )

    return cached(f"models/{name}.gguf", make)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=NAMES)
    for name in parser.parse_args().names:
        print(prepare(name))

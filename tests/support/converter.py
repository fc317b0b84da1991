"""A stand-in for llama.cpp's converter, which takes a GGUF file for safetensors."""

SCRIPT = """
import argparse, pathlib, shutil, sys
parser = argparse.ArgumentParser()
parser.add_argument("model", type=pathlib.Path)
for flag in ("--mmproj", "--vocab-only", "--sentence-transformers-dense-modules"):
    parser.add_argument(flag, action="store_true")
for flag in ("--outfile", "--outtype", "--model-name"):
    parser.add_argument(flag)
given = parser.parse_args()
if "gguf" not in sys.modules:  # Which only a trial without weights has imported by now.
    with pathlib.Path(__file__).with_name("runs").open("a") as runs:
        runs.write("p" if given.mmproj else "m")
source = "model.safetensors"
if given.sentence_transformers_dense_modules:
    source = "2_Dense/model.safetensors"  # Tests keep the model with all its modules there.
shutil.copyfile(given.model / source, given.outfile)
config = (given.model / "config.json").read_text()
if "Unknown" in config or (given.mmproj and "Blind" in config):
    sys.exit("ERROR:hf-to-gguf:Model Unknown is not supported")
"""

"""llama.cpp's own tools on the installed engine: the outside reference."""

import re
import subprocess

from tests.support import llama_tools


class Peer:
    def __init__(self):
        self.imatrix = llama_tools.tool("llama-imatrix")
        self.quantize = llama_tools.tool("llama-quantize")
        self.perplexity = llama_tools.tool("llama-perplexity")
        self.split = llama_tools.tool("llama-gguf-split")

    def run(self, tool, *args, check=True, **options):
        """Runs `tool`, one of the paths above or its attribute's name, and returns the process.

        Output is captured as text. Unless `check` is false, a failure fails the test with the log.
        """
        command = [getattr(self, tool) if isinstance(tool, str) else tool, *map(str, args)]
        done = subprocess.run(
            command, capture_output=True, encoding="utf-8", errors="replace", **options
        )
        if check and done.returncode:
            raise AssertionError(f"{command} ended with {done.returncode}:\n{done.stderr[-4000:]}")
        return done

    def collect(self, model, text, output, *args):
        """Has llama-imatrix write `output`, and returns that path."""
        self.run(self.imatrix, "-m", model, "-f", text, "-o", output, "--no-ppl", *args)
        return output

    def measure_perplexity(self, model, text, *args):
        log = llama_tools.perplexity_log("Final estimate", "-m", model, "-f", text, *args)
        return float(re.search(r"Final estimate: PPL = (\S+)", log)[1])

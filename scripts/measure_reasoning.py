"""Whether reasoning traces in the calibration text help a quantized reasoning model.

Usage: python -m scripts.measure_reasoning FOLDER
Granite 3.3 2B is calibrated on a few chunks of the built-in reasoning conversations: without
their traces, with them, and with traces that it writes itself. It is judged on its own reasoning
about other questions. FOLDER keeps what has been computed, so a second call goes on from there.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

import imatrix
from imatrix.engine.abi.library import llama, start
from imatrix.engine.model.loading import Model
from imatrix.engine.model.vocabulary import Vocabulary
from imatrix.options.engine import EngineOptions
from imatrix.text.chat.dialect import Program
from tests.support.real_models import prepare
from tests.support.text import DATA

SIZE, CHUNKS, OWN_TRACES = 256, 3, 4
TEMPERATURE = 0.6
HELD_OUT = (
    "A train leaves at 9:15 at 80 km/h, and another follows at 9:45 at 110 km/h. "
    "When do they meet?",
    "How many different words can be made from the letters of BANANA with no two As side by side?",
    "My recursive Fibonacci function is very slow for n = 45. Why, and what should I do about it?",
    "Ann says that Bob lies, Bob that Cy lies, and Cy that both others lie. Who tells the truth?",
    "An ice cube floats in a full glass of salt water. Does the glass overflow as the ice melts?",
    "Should a small bakery buy a van for 30,000 or pay a courier 900 a month? Weigh it up for me.",
)


def continuations(path: Path, questions: list[str]) -> list[tuple[str, str]]:
    """For each question the prompt's last two turns, and SIZE sampled tokens after them."""
    start()
    with Model(path, EngineOptions(), repack=True) as model:
        vocabulary = Vocabulary(model.pointer)
        facts = vocabulary.facts()
        template = Program(facts["templates"]["default"], facts["token_names"])
        prompts = [
            template.run(
                messages=[{"role": "user", "content": q}], thinking=True, add_generation_prompt=True
            )
            for q in questions
        ]
        system = prompts[0][: prompts[0].index("<|start_of_role|>user")]
        turns = [prompt.removeprefix(system) for prompt in prompts]
        context = model.new_context(512, os.cpu_count() or 1, len(questions), kv_unified=True)

        def decode(rows: list[tuple[int, int, int]], outputs: int) -> np.ndarray:
            """Takes (token, position, sequence), and gives the logits of the last `outputs`."""
            tokens, positions, sequences = np.ascontiguousarray(np.array(rows, np.int32).T)
            arrays = {
                "token": tokens,
                "pos": positions,
                "n_seq_id": np.ones(len(rows), np.int32),
                "seq_id": sequences.ctypes.data + 4 * np.arange(len(rows), dtype=np.uintp),
                "logits": (np.arange(len(rows)) >= len(rows) - outputs).astype(np.int8),
            }
            addresses = {name: array.ctypes.data for name, array in arrays.items()}
            if llama.llama_decode(context.pointer, llama.llama_batch(len(rows), **addresses)):
                sys.exit("llama.cpp could not decode.")
            return context.logits(len(rows) - outputs, outputs).copy()

        shared = vocabulary.tokenize(system, True).tolist()
        decode([(token, position, 0) for position, token in enumerate(shared)], 1)
        for index in range(1, len(turns)):
            llama.llama_memory_seq_cp(llama.llama_get_memory(context.pointer), 0, index, -1, -1)
        texts = [vocabulary.tokenize(turn, True).tolist() for turn in turns]
        lengths = list(map(len, texts))
        logits = np.concatenate(
            [
                decode([(token, len(shared) + n, index) for n, token in enumerate(text)], 1)
                for index, text in enumerate(texts)
            ]
        )
        random = np.random.default_rng(0)
        for _ in range(SIZE - min(lengths)):
            chosen = (logits / TEMPERATURE + random.gumbel(size=logits.shape)).argmax(axis=1)
            rows = [(t, len(shared) + len(texts[n]), n) for n, t in enumerate(chosen.tolist())]
            for token, _, index in rows:
                texts[index].append(token)
            logits = decode(rows, len(rows))
        written = [
            b"".join(map(vocabulary.piece, t[n:])) for t, n in zip(texts, lengths, strict=True)
        ]
        return [
            (turn, text.decode(errors="ignore")) for turn, text in zip(turns, written, strict=True)
        ]


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model = prepare("granite3-q8_0")
    records = [json.loads(line) for line in (DATA / "reasoning.jsonl").read_bytes().splitlines()]
    chats = [record["messages"] for record in records if "tools" not in record]
    asked = [chat[0]["content"] for chat in chats[:OWN_TRACES]]
    if not (saved := folder / "continuations.json").exists():
        saved.write_text(json.dumps(continuations(model, [*asked, *HELD_OUT])))
    written = json.loads(saved.read_text())
    own = [text.partition("<|end_of_text|>")[0] for _, text in written[:OWN_TRACES]]
    calibrations = {
        "without-traces": [[m | {"reasoning_content": None} for m in chat] for chat in chats],
        "with-traces": chats,
        "own-traces": [
            [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            for question, answer in zip(asked, own, strict=True)
        ],
    }
    quantized = [folder / f"{name}.gguf" for name in calibrations]
    for path, texts in zip(quantized, calibrations.values(), strict=True):
        if not path.exists():
            matrix = imatrix.collect(
                model, texts=texts, ctx_size=SIZE, chunks=CHUNKS, matmul="narrow"
            )
            options = {"pure": True, "token_embedding_type": "q8_0", "allow_requantize": True}
            imatrix.quantize(model, path, "Q4_0", imatrix=matrix, **options)
    # A source each, so that every chunk starts with its question.
    files = [folder / f"held-out-{number}.txt" for number in range(len(HELD_OUT))]
    for file, parts in zip(files, written[OWN_TRACES:], strict=True):
        file.write_text("".join(parts), encoding="utf-8")
    result = imatrix.evaluate(model, quantized, files=files, ctx_size=SIZE - 8, parse_special=True)
    print(f"{result.tokens} tokens in {result.chunks} chunks")
    for score in result.models:
        print(f"{Path(score.path).stem}: KL divergence {score.kld:.4f} ± {score.kld_error:.4f}")
    for each in result.differences:
        names = f"{Path(each.second).stem} minus {Path(each.first).stem}"
        print(f"{names}: {each.kld:+.4f} ± {each.kld_error:.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

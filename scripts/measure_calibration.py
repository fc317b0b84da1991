"""How good a quantized SmolLM2 is with the built-in corpus, and with --until-converged.

Usage: python -m scripts.measure_calibration wiki.valid.raw wiki.test.raw FOLDER
FOLDER keeps what has been computed, so that a second call goes on from there.
"""

import sys
from pathlib import Path

import imatrix
from imatrix.analysis.coverage import coverage
from tests.support.real_models import prepare


def main(calibration: Path, test: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model = prepare("smollm2-bf16")
    runs = {
        "built-in-16": ([], {"chunks": 16}),
        "built-in-all": ([], {}),
        "text-16": ([calibration], {"chunks": 16}),
        "text-converged": ([calibration], {"until_converged": True}),
        "text-200": ([calibration], {"chunks": 200}),
    }
    quantized, notes = [], []
    for name, (files, options) in runs.items():
        output = folder / f"{name}.imatrix.gguf"
        result = imatrix.collect(model, files, output=output, resume=True, **options)
        notes.append(
            f"{name}: {result.chunk_count} chunks, error {result.metadata['run']['error']:.2%}"
        )
        quantized.append(folder / f"{name}.gguf")
        if not quantized[-1].exists():
            imatrix.quantize(
                model,
                quantized[-1],
                "IQ4_NL",
                imatrix=output,
                pure=True,
                token_embedding_type="q8_0",
            )
    for note, score in zip(
        notes, imatrix.evaluate(model, quantized, files=test, chunks=12).models, strict=True
    ):
        print(f"{note}, KL divergence {score.kld:.4f} ± {score.kld_error:.4f}", flush=True)
    experts = coverage(imatrix.collect(prepare("granite-bf16"), chunks=12))
    print(f"Granite, after 12 chunks of the built-in corpus: {experts.summary()}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

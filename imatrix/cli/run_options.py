"""The options that the commands which run the engine share."""

from typing import Annotated

import typer

from imatrix.cli.groups import panel

Files = Annotated[
    list[str] | None,
    typer.Option(
        "-f",
        "--file",
        metavar="TEXT",
        help="Calibration text: a file, a folder or -; repeatable. Default: the built-in corpus.",
        show_default=False,
    ),
]
Threads = Annotated[
    int | None,
    typer.Option("-t", "--threads", min=1, metavar="N", help="Default: all usable cores."),
]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show llama.cpp's log.")]

RESUME = ("--resume", bool, "Go on from the output's checkpoint; with none there, start afresh.")
WORKERS = ("--workers N", int, "Engine contexts side by side. Default: by cores and memory.")

TEXT = panel(
    "Text",
    ("--chunks N", int, "At most N chunks. Default: all."),
    ("--ctx-size -c N", int, "Tokens per chunk. Default: 512, or the model's limit if lower."),
    ("--from-chunk N", int, "Skip the first N chunks."),
    ("--parse-special", bool, "Read special tokens, such as <|im_start|>, in the text."),
    ("--field NAME", list[str], "The field with a record's text, if not obvious; repeatable."),
    ("--encoding NAME", str, "Of text without a byte order mark. Default: utf-8."),
)

MACHINE = panel(
    "Machine",
    ("--threads -t N", int, "Cores in total. Default: those that this process may use."),
    WORKERS,
    ("--max-memory SIZE", str, "Stay within SIZE, such as 24G, by streaming layers."),
    (
        "--matmul WAY",
        str,
        "Who multiplies on the CPU: auto (the fastest, by measurement), blas, kernel, or ggml, "
        "which reproduces llama-imatrix to rounding.",
    ),
)

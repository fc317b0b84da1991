"""A benchmark's rows as a Markdown table or as JSON, with the machine that they were made on."""

import json
import math
from typing import Any

from scripts.benchmarks import machine
from scripts.benchmarks.harness import Bench
from tests.support import llama_tools

_FORMATS = {
    "seconds": "{:.1f}",
    "core_seconds": "{:.1f}",
    "peak_mb": "{:,.0f}",
    "private_mb": "{:,.0f}",
    "loaded_mb": "{:,.0f}",
    "base_mb": "{:,.1f}",
    "time_ratio": "{:.2f}×",
    "growth": "{:.1f}×",
    "ratio_range": "{0[0]:.2f} to {0[1]:.2f}",
    "change": "{:+.0%}",
    "error": "± {:.1%}",
    "its_error": "± {:.1%}",
    "right": "{:.1%}",
    "more": "{:+.1%}",
    "more_error": "± {:.1%}",
    "largest_gap": "{:.2%}",
}


def as_table(bench: Bench) -> str:
    keys = list(dict.fromkeys(key for row in bench.rows for key in row if key != "rounds"))
    table = [[f"`{key}`" for key in keys]]
    table.append(["---"] * len(keys))
    table += [[_cell(key, row.get(key)) for key in keys] for row in bench.rows]
    lines = [f"| {' | '.join(cells)} |" for cells in table] if bench.rows else []
    lines.append(f"\n{bench.threads} cores of {machine.processor()}, with {llama_tools.RELEASE}.")
    if "time_ratio" in keys:
        lines.append(f"Rounds: {bench.options.rounds}. A time ratio is over imatrix's time.")
        if bench.busy:
            lines.append("Other work was running on this machine, so the times will mislead.")
    return "\n".join(lines)


def as_json(bench: Bench) -> str:
    found = {
        "options": vars(bench.options),
        "processor": machine.processor(),
        "cores": bench.threads,
        "engine": llama_tools.RELEASE,
        "busy": bench.busy,
        "rows": [{key: _defined(value) for key, value in row.items()} for row in bench.rows],
        "failures": bench.failures,
    }
    return json.dumps(found, indent=2, default=str)


def _cell(key: str, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "NO"
    usual = "{:.3g}" if isinstance(value, float) else "{}"
    return _FORMATS.get(key, usual).format(value)


def _defined(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value

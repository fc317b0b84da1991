"""Every flag of llama-imatrix, and what becomes of it here."""

from dataclasses import dataclass
from enum import Enum, auto

from imatrix.options.catalog import options_of


class Fate(Enum):
    KEPT = auto()  # `collect` has it under the first spelling.
    READ = auto()  # `translate` works out what it means.
    HARMLESS = auto()  # It does not change the sums, in llama-imatrix either.
    NOTED = auto()  # The same, but its user expects something of it, and is told.
    REFUSED = auto()


@dataclass(frozen=True)
class Flag:
    names: tuple[str, ...]
    opposites: tuple[str, ...]
    values: int
    repeats: bool
    variable: str | None
    fate: Fate
    advice: str

    @property
    def name(self) -> str:
        return self.names[0]


def _flags(fate: Fate, rows: str, advice: str = "") -> list[Flag]:
    """A row holds spellings, those that undo them after a slash, a `_` for each value, `...` if
    repeats add up, and `$NAME` for the environment variable LLAMA_ARG_NAME."""
    flags = []
    for words in filter(None, map(str.split, rows.splitlines())):
        names, _, opposites = " ".join(word for word in words if word[0] in "-/").partition("/")
        variable = next((f"LLAMA_ARG_{word[1:]}" for word in words if word[0] == "$"), None)
        spellings = tuple(names.split()), tuple(opposites.split())
        flags.append(Flag(*spellings, words.count("_"), "..." in words, variable, fate, advice))
    return flags


def _kept() -> str:
    """The rows of the options that are declared as llama-imatrix's too."""
    rows = ["--model -m _ $MODEL", "--file -f _ ..."]
    for option in options_of("collect").values():
        if option.llama is not None:
            value = {bool: "", list[str]: "_ ..."}.get(option.value.cli, "_")
            flags = sorted(option.flags, key=lambda flag: not flag.startswith("--"))
            rows.append(" ".join([*flags, option.llama, value]))
    return "\n".join(rows)


# --mmap, --mlock and --direct-io are those of releases before --load-mode.
_READ = """
    --help -h --usage
    --version
    --list-devices
    --in-file _ ...
    --show-statistics
    --threads-batch -tb _
    --verbosity -lv --log-verbosity _ $LOG_VERBOSITY
    --fit -fit _ $FIT
    --op-offload / --no-op-offload
    --kv-offload -kvo / --no-kv-offload -nkvo $KV_OFFLOAD
    --rope-scale _ $ROPE_SCALE
    --hf-repo -hf -hfr _ $HF_REPO
    --hf-file -hff _ $HF_FILE
    --hf-token -hft _
    --offline $OFFLINE
    --mmap / --no-mmap
    --mlock
    --direct-io -dio / --no-direct-io -ndio
"""

_HARMLESS = """
    --parallel -np _
    --swa-full
    --repack / --no-repack -nr
    --fit-ctx -fitc _
    --poll _
    --poll-batch _
    --perf / --no-perf
    --log-disable
    --log-colors _
    --log-prefix / --no-log-prefix
    --log-timestamps / --no-log-timestamps
    --cache-type-k-draft -ctkd --spec-draft-type-k _
    --cache-type-v-draft -ctvd --spec-draft-type-v _
    --predict -n --n-predict _
    --keep _
    --context-shift / --no-context-shift
    --ignore-eos
    --backend-sampling -bs
    --seed -s _
    --sampler-seq --sampling-seq _
    --temp --temperature _
    --top-nsigma --top-n-sigma _
    --typical --typical-p _
    --logit-bias -l _
    --json-schema -j _
    --json-schema-file -jf _
"""

_SAMPLING = """
    samplers top-k top-p min-p xtc-probability xtc-threshold repeat-last-n repeat-penalty
    presence-penalty frequency-penalty dry-multiplier dry-base dry-allowed-length
    dry-penalty-last-n dry-sequence-breaker adaptive-target adaptive-decay dynatemp-range
    dynatemp-exp mirostat mirostat-lr mirostat-ent grammar grammar-file
"""

_SCHEDULING = """
    --cpu-mask -C _
    --cpu-mask-batch -Cb _
    --cpu-range -Cr _
    --cpu-range-batch -Crb _
    --cpu-strict _
    --cpu-strict-batch _
    --prio _
    --prio-batch _
"""

_ADAPTERS = """
    --lora _
    --lora-scaled _
"""

_STEERING = """
    --control-vector _
    --control-vector-scaled _
    --control-vector-layer-range _ _
"""

_DOWNLOADS = """
    --model-url -mu _ $MODEL_URL
    --docker-repo -dr _ $DOCKER_REPO
"""

FLAGS = (
    *_flags(Fate.KEPT, _kept()),
    *_flags(Fate.READ, _READ),
    *_flags(Fate.HARMLESS, _HARMLESS),
    *_flags(Fate.HARMLESS, "\n".join(f"--{name} _" for name in _SAMPLING.split())),
    *_flags(Fate.NOTED, _SCHEDULING, "the system's own tools do that, such as taskset and nice"),
    *_flags(Fate.NOTED, "--log-file _", "redirect standard error"),
    *_flags(Fate.NOTED, "--log-jsonl / --no-log-jsonl", "--json gives the result as JSON"),
    *_flags(Fate.NOTED, "--moe-cache-mib _\n--moe-cache-cpu-share _", "no experts are cached"),
    *_flags(Fate.REFUSED, "--prompt -p _", "give the text with -f FILE, or pipe it to -f -"),
    *_flags(Fate.REFUSED, "--binary-file -bf _", "give the text with -f"),
    *_flags(Fate.REFUSED, "--escape -e / --no-escape", "replace the escapes in the file itself"),
    *_flags(Fate.REFUSED, _ADAPTERS, "merge the adapter into the model with llama-export-lora"),
    *_flags(Fate.REFUSED, _STEERING, "collect without control vectors"),
    *_flags(Fate.REFUSED, _DOWNLOADS, "download the model, or use -m hf://OWNER/REPO/FILE.gguf"),
    *_flags(Fate.REFUSED, "--shard --ple _ $SHARD", "keep the model's parts in one folder"),
    *_flags(Fate.REFUSED, "--cache-list -cl\n--completion-bash", "that is llama.cpp's own"),
)

BY_SPELLING = {name: flag for flag in FLAGS for name in flag.names + flag.opposites}

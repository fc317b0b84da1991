"""What a model's header says, read without the engine and without its weights."""

import contextlib
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from imatrix.errors import ModelError
from imatrix.formats import hub, splits
from imatrix.formats.binary import Malformed, opened
from imatrix.formats.header import MAGIC, Keys, TensorInfo, read_keys, read_tensors
from imatrix.ggml_types import F32
from imatrix.progress import Reporting
from imatrix.store import digests
from imatrix.store.digests import Span, Stamp

__all__ = ["ModelHeader", "TensorInfo", "read_model"]

EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
OUTPUT = "output.weight"

# Names that llama-quantize leaves alone in every architecture. It spares more in a few of them,
# where a needless entry does no harm.
_NEVER_QUANTIZED = re.compile(
    r"_norm\.weight|ffn_gate_(inp|tid2eid)\.weight|engram_gate\.weight|altup|laurel"
    r"|per_layer_model_proj|^(position_embd|token_types)\.weight$|ssm_conv1d|conv_dw"
    r"|shortconv\.conv\.weight|conv2d_spatial\.weight|^a\.(conv1d|gen\.wav\.quant)\."
    r"|indexer\.[kq]_proj\.weight|attn_rel_b\.weight"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    r"|\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)"
    r"|a\.rvq\.codebook|mm\.a\.code_embd"
)
_SAMPLED_TENSORS = 32
_SAMPLED_BYTES = 1024


@dataclass(frozen=True)
class ModelHeader:
    paths: tuple[Path, ...]
    metadata: dict[str, Any]
    """The keys that hold a number or a string."""
    array_lengths: dict[str, int]
    tensors: dict[str, TensorInfo]
    array_spans: dict[str, Span] = field(default_factory=dict)
    stamps: tuple[Stamp, ...] = field(default=(), compare=False)
    """Of its files, when they were read."""
    progress: Reporting = field(default=False, compare=False)
    """For reading all of the weights."""

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    @property
    def name(self) -> str:
        return str(self.metadata.get("general.name") or self.paths[0].stem)

    @cached_property
    def nbytes(self) -> int:
        """The size of the weights."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @cached_property
    def fingerprint(self) -> str:
        """A digest of every key and every weight, however the model is split."""
        keys = {key: value for key, value in self.metadata.items() if not key.startswith("split.")}
        found = digests.of_spans(self.paths[0], list(self.array_spans.values()))
        arrays = dict(zip(self.array_spans, found, strict=True))
        return digests.of_value([keys, arrays, self.weights_digest])

    @cached_property
    def weights_digest(self) -> str:
        """It takes reading the whole model, the first time that any run needs it."""
        found = {}
        for path in self.paths:
            tensors = [tensor for tensor in self.tensors.values() if tensor.path == path]
            spans = [(tensor.offset, tensor.nbytes) for tensor in tensors]
            contents = digests.remembered(path, spans, self.progress)
            for tensor, content in zip(tensors, contents, strict=True):
                found[tensor.name] = tensor.shape, tensor.type, content
        self.require_unchanged()
        return digests.of_value(found)

    def require_unchanged(self) -> None:
        """Call it before any result is kept, since that would be kept as this model's."""
        for path, stamp in zip(self.paths, self.stamps, strict=False):
            with contextlib.suppress(OSError):  # Whatever still has to open it will say so.
                if Stamp.of(path) != stamp:
                    raise ModelError(
                        f"{path} was changed while it was in use, so the work since then is not "
                        "kept; run the command again."
                    )

    def sample_digest(self, tensors: Iterable[TensorInfo], facts: str = "") -> str:
        """Of some bytes from the middle of each tensor."""
        digest = hashlib.sha256(facts.encode())
        for tensor in tensors:
            length = min(tensor.nbytes, _SAMPLED_BYTES)
            with opened(tensor.path, ModelError) as reader:
                middle = tensor.offset + (tensor.nbytes - length) // 2
                digest.update(reader.data[middle : middle + length])
        return digest.hexdigest()[:32]

    @cached_property
    def lineage(self) -> str:
        """A digest of weights that no conversion rounds, so equal at every precision."""
        vectors = [
            tensor
            for name, tensor in sorted(self.tensors.items())
            if tensor.type == F32 and tensor.shape[1:] == (1, 1, 1) and "norm" in name
        ]
        return self.sample_digest(vectors[:_SAMPLED_TENSORS])

    def number(self, key: str) -> int:
        """One of the architecture's keys, or 0 if that is missing or no single integer."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        return value if isinstance(value, int) else 0

    def identity(self) -> dict[str, Any]:
        """What an imatrix records of its model."""
        record: dict[str, Any] = {
            # Not the file's name, which changes with the precision and is the user's own affair.
            "name": str(self.metadata.get("general.name", "")),
            "architecture": self.architecture,
            "fingerprint": self.fingerprint,
            "weights": self.weights_digest,
            "precision": digests.of_value({name: t.type for name, t in self.tensors.items()}),
            "lineage": self.lineage,
        }
        heads = self.metadata.get(f"{self.architecture}.attention.head_count")
        if isinstance(heads, int):
            record["heads"] = heads
        return record

    @property
    def head_names(self) -> tuple[str, ...]:
        """The weight that gives the logits: the output head, or the embeddings if they are tied."""
        name = OUTPUT if OUTPUT in self.tensors else EMBEDDINGS[0]
        return (name,) if name in self.tensors else ()

    def needing_entries(self) -> list[str]:
        """The tensors that llama-quantize may quantize, and then wants an entry for."""
        return [
            name
            for name, tensor in self.tensors.items()
            if name.endswith("weight")
            and tensor.shape[1:] != (1, 1, 1)
            and name not in (*EMBEDDINGS, OUTPUT)
            and not _NEVER_QUANTIZED.search(name)
        ]


def read_model(path: str | PathLike[str], progress: Reporting = False) -> ModelHeader:
    """Read the header of a GGUF model, local or on the Hub, given its first part."""
    first = hub.resolve(path, progress is True)
    keys, tensors, stamp = _read_part(first)
    stamps = [stamp]
    paths = _part_paths(first, keys)
    for index, part in enumerate(paths[1:], 1):
        if not part.exists():
            raise ModelError(
                f"{part} is missing: it is part {index + 1} of {len(paths)} of this model; "
                "put all parts in one folder."
            )
        part_keys, part_tensors, stamp = _read_part(part)
        stamps.append(stamp)
        if part_keys.values.get("split.no") != index or tensors.keys() & part_tensors.keys():
            raise ModelError(f"{part} is not part {index + 1} of {first.name}; fetch it again.")
        tensors |= part_tensors
    if not isinstance(keys.values.get("general.architecture"), str) or not tensors:
        raise ModelError(f"{first} is not a model: it has no architecture or no weights.")
    if len(paths) > 1 and keys.values.get("split.tensors.count") != len(tensors):
        raise ModelError(f"The parts of {first} do not belong together; fetch them again.")
    return ModelHeader(
        paths, keys.values, keys.array_lengths, tensors, keys.array_spans, tuple(stamps), progress
    )


def _read_part(path: Path) -> tuple[Keys, dict[str, TensorInfo], Stamp]:
    with opened(path, ModelError) as reader:
        if reader.data[: len(MAGIC)] != MAGIC:
            what = reader.impostor()
            raise Malformed(f"is {what}" if what else "is not a GGUF model; check the path")
        keys = read_keys(reader)
        kind = keys.values.get("general.type")
        if kind in ("imatrix", "adapter"):
            raise Malformed(f"is an {kind}, not a model; check the order of the arguments")
        return keys, read_tensors(reader, keys, path, newer_types=True), Stamp.of(path)


def _part_paths(first: Path, keys: Keys) -> tuple[Path, ...]:
    count = keys.values.get("split.count", 1)
    index = keys.values.get("split.no", 0)
    if not (isinstance(count, int) and isinstance(index, int) and count <= 0xFFFF):
        raise ModelError(f"{first} is damaged: its part numbers make no sense; fetch it again.")
    if count <= 1:
        return (first,)
    stem = splits.stem(first.name) if splits.count(first.name) else "NAME"
    paths = tuple(map(first.with_name, splits.part_names(stem, count)))
    if index != 0:
        raise ModelError(
            f"{first} is part {index + 1} of {count}; give the first part, {paths[0].name}."
        )
    if first.name != paths[0].name:
        raise ModelError(
            f"{first} is the first of {count} parts, and the others are found by its name; "
            f"call it {paths[0].name}."
        )
    return paths

"""What the JSON files beside a model's safetensors say that its conversion must have."""

import json
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from imatrix.errors import ModelError
from imatrix.formats.model import ModelHeader

CONFIG = "config.json"
MODULES = "modules.json"
INDEX = "model.safetensors.index.json"
QUANTIZATION = "hf_quant_config.json"
TOKENIZER = "tokenizer_config.json"
FILES = (CONFIG, MODULES, INDEX, QUANTIZATION, TOKENIZER)

_ENCODER = re.compile(r"vision|visual|audio|whisper|speech|sound|projector")
# Models are published in these to begin with. llama.cpp's quantizer judges what stays in blocks.
_NATIVE_FORMATS = re.compile(r"fp8|mxfp4|nvfp4|bitnet|float-quantized", re.IGNORECASE)
_FORMAT_KEYS = ("quant_method", "quant_algo", "format", "store_dtype", "moe_quant_format")
_CARRIED_MODULES = ("Transformer", "Pooling", "Dense", "Normalize", "Dropout")


class Configuration:
    """`name` is the model's, for messages."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._config = self._read(CONFIG, dict)
        self._sections = list(_sections(self._config))
        #: The steps of a sentence-transformers model: each one's kind, and its folder.
        self.modules = [self._module(each) for each in self._read(MODULES, list)]

    @property
    def indexed_weights(self) -> list[str]:
        weights = self._read(INDEX, dict).get("weight_map")
        files = sorted(set(map(str, weights.values()))) if isinstance(weights, dict) else []
        if not all(map(_is_within, files)):
            raise self._damaged(INDEX, "it names a file outside the model's folder")
        return files

    @property
    def architectures(self) -> set[str]:
        lists = (section.get("architectures") for section in self._sections)
        return {str(name) for names in lists if isinstance(names, list) for name in names}

    @property
    def has_encoder(self) -> bool:
        """Whether it describes an encoder of images or sound, at any depth."""
        return any(
            _ENCODER.search(key) and value and isinstance(value, dict)
            for section in self._sections
            for key, value in section.items()
        )

    @property
    def width(self) -> object:
        text = self._config.get("text_config")
        return (text if isinstance(text, dict) else self._config).get("hidden_size")

    @property
    def has_tokenizer_code(self) -> bool:
        """Older files list the tokenizer's classes, and newer ones map them."""
        classes = self._read(TOKENIZER, dict).get("auto_map")
        if isinstance(classes, dict):
            classes = classes.get("AutoTokenizer")
        return bool(classes)

    @property
    def quantization(self) -> str | None:
        """The formats of weights that are not plain numbers, in the words of the source."""
        words = (each.get(key) for each in self._quantization_sections() for key in _FORMAT_KEYS)
        return " ".join(dict.fromkeys(str(word) for word in words if word)) or None

    @property
    def is_fp4(self) -> bool:
        """The converter keeps these formats, and widens the others."""
        return bool(re.search(r"(?i)(mx|nv)fp4", self.quantization or ""))

    @property
    def stored_bits(self) -> float:
        """Roughly what a weight takes in the safetensors, scales included."""
        if self.is_fp4:
            return 4.5
        for section in self._quantization_sections():
            bits = section.get("bits", section.get("num_bits"))
            if isinstance(bits, int) and bits > 0:
                return bits
        if self.quantization:
            return 2 if "bitnet" in self.quantization else 8
        types = [each.get(key) for each in self._sections for key in ("dtype", "torch_dtype")]
        return 32 if "float32" in types else 16

    def _quantization_sections(self) -> Iterator[dict[str, Any]]:
        """A model with several formats names them in groups or by layer."""
        found = [section.get("quantization_config") for section in self._sections]
        found.append(self._read(QUANTIZATION, dict).get("quantization"))
        for settings in found:
            if isinstance(settings, dict):
                yield from _sections(settings)

    @property
    def is_requantizing(self) -> bool:
        """The converter widens GPTQ and the like, so its output does not tell."""
        return bool(self.quantization and not _NATIVE_FORMATS.search(self.quantization))

    def folders_of(self, kind: str) -> list[str]:
        return [folder for each, folder in self.modules if each == kind]

    def require_modules(self, converted: ModelHeader) -> None:
        """The converter drops in silence whatever it has no place for."""
        weights = [name for name in converted.tensors if re.fullmatch(r"dense_\d+\.weight", name)]
        for kind, folder in self.modules:
            settings = self._read(f"{folder}/{CONFIG}", dict) if folder else {}
            carried = kind in _CARRIED_MODULES
            if kind == "Pooling":
                modes = [key for key in settings if "pooling_mode" in key and settings[key]]
                pools = f"{converted.architecture}.pooling_type" in converted.metadata
                carried = pools and len(modes) == 1
            elif kind == "Dense":
                weight = weights.pop(0) if weights else ""
                biased = weight.replace(".weight", ".bias") in converted.tensors
                linear = str(settings.get("activation_function", "Identity")).endswith("Identity")
                carried = bool(weight) and linear and (biased or not settings.get("bias"))
            if not carried:
                raise ModelError(
                    f"{self._name} has the module {folder or kind} in its {MODULES}, which this "
                    "llama.cpp does not carry over, so its embeddings would be wrong; a newer "
                    "llama.cpp may know it."
                )

    def _module(self, listed: object) -> tuple[str, str]:
        if isinstance(listed, dict) and isinstance(folder := listed.get("path", ""), str):
            path = PurePosixPath(folder.replace("\\", "/"))
            if _is_within(folder):
                return str(listed.get("type")).rpartition(".")[2], "/".join(path.parts)
        raise self._damaged(MODULES, "a module has no folder within the model's")

    def _read(self, file: str, kind: type) -> Any:
        """Empty if there is no such file."""
        try:
            value = json.loads((self._folder / file).read_bytes())
        except FileNotFoundError:
            return kind()
        except (OSError, ValueError, RecursionError) as error:
            raise self._damaged(file, str(error)) from None
        if not isinstance(value, kind):
            raise self._damaged(file, "it holds something else")
        return value

    def _damaged(self, file: str, cause: str) -> ModelError:
        return ModelError(f"The {file} of {self._name} cannot be read: {cause}; fetch it again.")


def _is_within(name: str) -> bool:
    path = PurePosixPath(name.replace("\\", "/"))
    return not (path.is_absolute() or ".." in path.parts or "\0" in name)


def _sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield config
    for value in config.values():
        if isinstance(value, dict):
            yield from _sections(value)

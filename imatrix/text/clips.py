"""The images and sounds that records hold or name. Nothing is fetched, and nothing decoded."""

import base64
import hashlib
import io
import os
import re
import uuid
import wave
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from imatrix.errors import ModelError
from imatrix.formats.model import ModelHeader, read_model
from imatrix.text.faults import MediaError

IMAGE = "an image"
SOUND = "a sound"
MOST_BYTES = 50_000_000
SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp", ".wav", ".mp3", ".flac", ".ogg")

# A clip's place in a text, with its number. Digits pass unchanged through a template's filters.
_KEY = str(uuid.uuid4().int | 1 << 127)
MARKER = re.compile(_KEY + r"(\d{6})")
_TAG = re.compile("<(image|audio)>")
_PART_TYPE = re.compile(r"(input_)?(image|audio)(_url)?")
_COLUMN = re.compile(r"(image|img|audio)(s|_urls?|_paths?|_files?|_bytes|_base64|_\d)?", re.I)
_PAYLOADS = (
    "bytes", "data", "base64", "source", "url", "path",
    "image", "image_url", "audio", "audio_url", "input_audio",
)  # fmt: skip
_ADDRESS = re.compile(r"[a-z][-+.\w]*://|[/\\]{2}", re.IGNORECASE)
_BASE64 = re.compile(r"[-\w+/\s]{48,}+=?=?\s*", re.ASCII)
_STARTS = {
    IMAGE: re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|BM"),
    SOUND: re.compile(rb"RIFF....WAVE|ID3|\xff[\xe0-\xff]|fLaC", re.DOTALL),
}


def read_projector(name: str | None) -> ModelHeader | None:
    header = read_model(name) if name else None
    if header and header.architecture != "clip":
        raise ModelError(f"{name} is no projector; give --mmproj the model's mmproj file.")
    return header


@dataclass(frozen=True)
class Clip:
    """An image or a sound: a file's bytes, or a file that a record is allowed to name."""

    place: str
    source: bytes | Path

    def read(self) -> tuple[str, bytes]:
        """Whether it is an `IMAGE` or a `SOUND`, and its bytes."""
        data = self._bytes()
        if len(data) > MOST_BYTES:
            cause = f"has an image or a sound of more than {MOST_BYTES // 10**6} MB"
            raise MediaError(self.place, cause, "make it smaller")
        kind = next((kind for kind, start in _STARTS.items() if start.match(data)), None)
        if kind is None:  # llama.cpp would hand it to ffmpeg, which opens whatever a file names.
            cause = "has an image or a sound that is no PNG, JPEG, GIF, BMP, WAV, MP3 or FLAC file"
            raise MediaError(self.place, cause, "convert it")
        if data.startswith(b"\xff\xd8") and _is_cut_off(data):
            raise MediaError(self.place, "has an image that is damaged", "fetch it again")
        return kind, data

    def digest(self) -> str:
        return hashlib.sha256(self._bytes()).hexdigest()

    def _bytes(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        try:
            with self.source.open("rb") as file:
                return file.read(MOST_BYTES + 1)
        except OSError as error:
            cause = f"names a file that cannot be read ({error.strerror})"
            raise MediaError(self.place, cause, "check it") from None


class Folder(NamedTuple):
    """Where a file of records lies, and the dataset's own folder, which is that or above it."""

    own: Path
    root: Path

    def find(self, name: str, place: str) -> Path:
        real_root = os.path.realpath(self.root)
        outside = MediaError(
            place, f"names a file outside its dataset's folder ({name!r:.80})", "copy it there"
        )
        for start in self:
            # By its spelling first, since even looking at another place may open a connection.
            path = os.path.abspath(start / name)  # noqa: PTH100
            if not PurePath(path).is_relative_to(os.path.abspath(self.root)):  # noqa: PTH100
                raise outside
            real = Path(os.path.realpath(path))
            if not real.is_relative_to(real_root):
                raise outside
            if os.path.isfile(real):  # noqa: PTH113 (Path.is_file may raise.)
                return real
        raise MediaError(place, f"names a file that is missing ({name!r:.80})", "put it there")


@dataclass(frozen=True)
class Column:
    """Stands in a record for a column of images or sounds, so that it is never taken for text."""

    is_sound: bool
    values: list[Any]

    @property
    def rank(self) -> int:
        """0 for bytes, 1 for names and 2 for addresses."""
        first = self.values[0]
        if not isinstance(first, str):
            return 0
        return 2 if _ADDRESS.match(first.removeprefix("file://")) else 1


def is_clip(part: Mapping[str, Any]) -> bool:
    return bool(_PART_TYPE.fullmatch(part["type"]))


def media_columns(record: Mapping[Any, Any], spared: Collection[str]) -> dict[Any, Column]:
    """By their names, or by the form that the datasets library gives them."""
    found: dict[Any, Column] = {}
    for key, value in record.items():
        name = str(key)
        if isinstance(value, str) and not (_COLUMN.fullmatch(name) or name == "file_name"):
            continue
        values = value if isinstance(value, list) else [value]
        values = [each for each in values if _may_be_media(each)]
        if not values or key in spared:
            continue
        first = values[0]
        stored = isinstance(first, Mapping) and {"bytes"} <= first.keys() <= {"bytes", "path"}
        listed = name == "file_name" and str(first).lower().endswith(SUFFIXES)
        if stored or listed or _COLUMN.fullmatch(name):
            found[key] = Column("audio" in name.lower(), values)
    # Many datasets also say which file or address their bytes came from.
    return {
        key: column
        for key, column in found.items()
        if not any(o.is_sound == column.is_sound and o.rank < column.rank for o in found.values())
    }


class Clips:
    """Those of one record. Each is given a marker, which stands in the record's words."""

    def __init__(self, record: Mapping[Any, Any], folder: Folder | None) -> None:
        self._folder = folder
        columns = [value for value in record.values() if isinstance(value, Column)]
        self._unplaced = [(each.is_sound, value) for each in columns for value in each.values]
        self.found: list[Clip] = []

    def of_part(self, part: Mapping[str, Any], place: str) -> str:
        """One that is empty stands for the next in the record's columns."""
        if _payload(part) is not None:
            return self._marker(part, place)
        if marker := self._next("audio" in part["type"], place):
            return marker
        raise MediaError(place, f"has an empty part of type {part['type']}", "fill it")

    def place_rest(self, messages: list[dict[str, Any]], place: str) -> None:
        """Each goes where the user's words have a tag such as <image>, or else before them."""
        if not self._unplaced:
            return

        def marker(tag: re.Match[str]) -> str:
            return self._next(tag[1] == "audio", place) or tag[0]

        users = [message for message in messages if message["role"] == "user"]
        for message in users:
            message["content"] = _TAG.sub(marker, message["content"])
        first = (users or messages)[0]
        rest = "".join(self._marker(value, place) for _, value in self._unplaced)
        first["content"] = rest + first["content"]

    def _next(self, is_sound: bool, place: str) -> str | None:
        for index, (its_kind, value) in enumerate(self._unplaced):
            if its_kind == is_sound:
                del self._unplaced[index]
                return self._marker(value, place)
        return None

    def _marker(self, value: Any, place: str) -> str:
        try:
            source = self._source(value, place)
        except (ValueError, TypeError, OSError, wave.Error):
            raise MediaError(place, "has an image or a sound that is damaged", "mend it") from None
        self.found.append(Clip(place, source))
        return f"{_KEY}{len(self.found) - 1:06}"

    def _source(self, value: Any, place: str) -> bytes | Path:
        if isinstance(value, Mapping):
            if "array" in value and "sampling_rate" in value:
                return _as_wave(value["array"], value["sampling_rate"])
            return self._source(_payload(value), place)
        if isinstance(value, bytes | bytearray):
            return bytes(value)
        if isinstance(value, Path):  # Only a program can give one, and it may name any file.
            return value
        if hasattr(value, "save") and hasattr(value, "convert"):  # An image of Pillow's.
            file = io.BytesIO()
            value.convert("RGB").save(file, "BMP")
            return file.getvalue()
        if not isinstance(value, str):
            raise TypeError
        if value.startswith("data:"):
            return base64.b64decode(value.partition(";base64,")[2])
        if _BASE64.fullmatch(value):
            return base64.b64decode(value, b"-_")
        name = value.removeprefix("file://")
        if _ADDRESS.match(name):
            cause = "has the address of an image or a sound, which is never fetched"
            raise MediaError(place, cause, "download it into the dataset's folder and name it")
        if self._folder is None:
            cause = "names a file, and has no folder on this machine to find it in"
            raise MediaError(place, cause, "embed its bytes")
        return self._folder.find(name, place)


def _may_be_media(value: Any) -> bool:
    if isinstance(value, str | bytes | Mapping):
        return bool(value)
    return not isinstance(value, int | float | list | None)


def _payload(part: Mapping[Any, Any]) -> Any:
    return next(filter(_may_be_media, map(part.get, _PAYLOADS)), None)


def _as_wave(samples: Any, rate: Any) -> bytes:
    values = np.asarray(samples, np.float32)
    if values.ndim != 1 or not 0 < rate < 1 << 24:
        raise ValueError
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.rint(np.nan_to_num(values).clip(-1, 1) * 32767).astype("i2").data)
    return file.getvalue()


def _is_cut_off(jpeg: bytes) -> bool:
    """llama.cpp would fill in what is missing, without a word."""
    start = 2
    # A segment may hold a thumbnail with an end of its own, so each is stepped over.
    while jpeg[start : start + 1] == b"\xff" and jpeg[start + 1 : start + 2] not in b"\xda\xff":
        start += 2 + int.from_bytes(jpeg[start + 2 : start + 4])
    return jpeg.find(b"\xff\xd9", start) < 0

"""Our JSON files. Each names its format and its version, and carries a checksum."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from imatrix.errors import FormatError
from imatrix.store import digests
from imatrix.store.outputs import replacing

MAX_BYTES = 64 << 20


class Damaged(Exception):
    """What is wrong with something that we stored."""


@contextlib.contextmanager
def trusting() -> Iterator[None]:
    """For work with stored values: whatever goes wrong in it is raised as `Damaged`."""
    try:
        yield
    except KeyError as error:
        raise Damaged(f"it lacks {error!s:.100}") from None
    except OSError as error:
        raise Damaged(error.strerror or error) from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise Damaged(f"{error!s:.100}") from None
    except RecursionError:
        raise Damaged("it is nested too deeply") from None


def write(path: Path, format: str, version: int, content: Mapping[str, Any], *copies: Path) -> None:
    """The `copies` are written first."""
    # JSON has no NaN, so that becomes null.
    document = {"format": format, "version": version}
    document |= json.loads(json.dumps(content), parse_constant=lambda _: None)
    document["checksum"] = digests.of_value(document)
    text = json.dumps(document, indent=1) + "\n"
    for each in (*copies, path):
        with replacing(each) as file:
            file.write_text(text, "utf-8")


def parse(path: Path) -> dict[str, Any]:
    """Any JSON object, in any of JSON's encodings."""
    with trusting():
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise Damaged(f"it has over {MAX_BYTES >> 20} MiB")
        document = json.loads(data)
    if not isinstance(document, dict):
        raise Damaged("it is other JSON")
    return document


def verified(path: Path, document: Mapping[str, Any], format: str, version: int) -> dict[str, Any]:
    """The content of the `document` that was parsed from `path`."""
    content = dict(document)
    checksum = content.pop("checksum", None)
    if content.get("format") != format:
        raise Damaged("it is other JSON")
    found = content.get("version")
    if isinstance(found, int) and found > version:
        raise FormatError(
            f"{path} has version {found!s:.20}, and this imatrix knows none past {version}; "
            "upgrade imatrix."
        )
    if checksum != digests.of_value(content):
        raise Damaged("it does not match its checksum")
    del content["format"], content["version"]
    return content

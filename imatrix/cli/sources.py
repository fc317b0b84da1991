"""Gives each -f the text options that follow it on the command line."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from imatrix.errors import OptionError
from imatrix.options.declaring import flag
from imatrix.options.text import LOCATING, SHARED, TextOptions, TextSource

#: The key under which a command's context keeps its words, since typer forgets their order.
WORDS = "imatrix.words"
#: The options that may belong to one source, by their flags.
PER_SOURCE = {
    declared.flags[0]: name
    for name, declared in TextOptions.declarations().items()
    if declared.value.cli is not bool and name not in SHARED
}


def attach(context: Any, values: dict[str, Any], options: dict[str, Any]) -> None:
    """Moves `options` to the sources among a command's `values` that they belong to.

    An option that stands in one place only serves every source, unless it is a weight.
    """
    name = next((each.name for each in context.command.params if "-f" in each.opts), "")
    holder = options if name in options else values
    files = list(holder.get(name) or ())
    # By place: 0 is before the first -f, and 1 after it.
    given: list[dict[str, Any]] = [{}]
    for spelling, value in _valued(context.meta.get(WORDS, ()), context.command.params):
        if spelling in ("-f", "--file"):
            given.append({})
        elif (option := PER_SOURCE.get(spelling)) in LOCATING:
            given[-1].setdefault(option, []).append(value)
        elif option and given[-1].setdefault(option, value) != value:
            raise OptionError(
                f"{spelling} is given twice for one source; "
                "put each after the -f that it belongs to."
            )
    for option in {option for place in given for option in place}:
        rivals = LOCATING if option in LOCATING else (option,)
        places = sum(bool(place.keys() & rivals) for place in given)
        if option in given[0] and (places > 1 or option == "weight"):
            raise OptionError(
                f"{flag(option)} before the first -f would be for all sources; "
                "put each after the -f that it belongs to."
            )
        if len(files) > 1 and (places > 1 or option == "weight"):
            del options[option]
    if len(files) == len(given) - 1 > 1:
        holder[name] = [_source(*pair) for pair in zip(files, given[1:], strict=True)]


def _source(path: str, own: Mapping[str, Any]) -> str | TextSource:
    return TextSource(path, **own) if own else path


def _valued(words: Sequence[str], parameters: Sequence[Any]) -> Iterator[tuple[str, str]]:
    """Each option that takes a value, with the value. Typer has found the words to be valid."""
    options = (each for each in parameters if each.param_type_name == "option")
    takes_value = {spelling: not each.is_flag for each in options for spelling in each.opts}
    rest = iter(words)
    for word in rest:
        spelling, joined, value = word.partition("=")
        if word == "--":
            return
        if takes_value.get(spelling):
            yield spelling, value if joined else next(rest, "")
        elif spelling not in takes_value and takes_value.get(word[:2]):  # As in -ftext.txt.
            yield word[:2], word[2:]

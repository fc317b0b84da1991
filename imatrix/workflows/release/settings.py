"""The settings that a release publishes, with which anyone can repeat it. They name no folder."""

from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from imatrix.formats.hub import Repository
from imatrix.options.engine_values import kv_text
from imatrix.options.plan import PlanOptions
from imatrix.options.recipe import Recipe
from imatrix.options.text import TextSource
from imatrix.options.values import FilePath
from imatrix.text.chunks import Corpus
from imatrix.workflows.release import config, summary
from imatrix.workflows.release.file_names import Wanted
from imatrix.workflows.release.inventory import Inventory
from imatrix.workflows.release.order import Order
from imatrix.workflows.release.sources import Source
from imatrix.workflows.release.steps import Steps


def write(order: Order, source: Source, steps: Steps, inventory: Inventory) -> Path:
    """With the chat template that they refer to."""
    options = order.options
    top: dict[str, Any] = {"model": _model(source, steps)}
    if order.imatrix:
        top["imatrix"] = steps.imatrix.files[0]
    if order.planning.sensitivities:
        top["sensitivities"] = steps.sensitivities.files[0]
    if options.files:
        top["files"] = _texts(options.files, order.corpus)
    if options.test_files:
        top["test_files"] = _texts(options.test_files, order.test.corpus)
    for name in ("test_chunks", "mmproj_types", "trust_remote_code"):
        if value := getattr(options, name):
            top[name] = value
    for group in (order.collecting, order.run.text, order.run.engine):
        top |= {
            name: value
            for name, value in group.given().items()
            if name in group.affecting_results()
        }
    top.pop("mmproj", None)  # The model's own is found again.
    if order.mmproj:
        top["mmproj"] = PurePath(order.mmproj).name
    if order.generate is not None:
        top["generate"] = order.generate
    top["matmul"] = order.run.matmul
    top |= _pins(order.common)
    if template := order.common.chat_template:
        top["chat_template_file"] = steps.template.files[0]
        summary.write_text(inventory, steps.template.name, steps.template.files[0], template)
    files = [_file(wanted, order.common) for wanted in order.wanted]
    text = config.written(top, files)
    return summary.write_text(inventory, steps.settings.name, steps.settings.files[0], text)


def _model(source: Source, steps: Steps) -> str:
    """The card names the base model too, so its address is no secret."""
    place = source.place
    if not isinstance(place, Repository):
        return (
            (source.credits.base_model or source.name)
            if source.converter
            else steps.header.paths[0].name
        )
    if not source.converter and place.address.name != source.credits.base_model:
        return PurePath(source.weights[0]).name  # The repository may be a private one.
    address = place.address._replace(revision=place.commit)
    return address.repository if source.converter else address.of_file(source.weights[0])


def _texts(files: Sequence[FilePath], corpus: Corpus) -> list[Any]:
    """By their public names, each with its own options."""
    if len(files) != len(corpus.names):  # One was named twice, or there are `texts` too.
        return list(corpus.names)
    found: list[Any] = []
    for file, name in zip(files, corpus.names, strict=True):
        own = dict(file.options) if isinstance(file, TextSource) else {}
        if "chat_template_file" in own:
            own["chat_template_file"] = PurePath(own["chat_template_file"]).name
        found.append({"path": name, **own} if own else name)
    return found


def _file(wanted: Wanted, common: Recipe) -> dict[str, Any]:
    table: dict[str, Any] = wanted.size.keywords() if wanted.size else {"type": wanted.label}
    if wanted.refined:
        table["refine"] = True
    if wanted.size:
        table |= PlanOptions(only_types=wanted.only_types).given()
    own = _pins(wanted.recipe)
    shared = _pins(common)
    table |= {name: value for name, value in own.items() if shared.get(name) != value}
    for name in shared.keys() - own.keys():  # It has undone what the others have.
        table[name] = type(shared[name])()
    if wanted.name:
        table["name"] = wanted.name
    return table


def _pins(recipe: Recipe) -> dict[str, Any]:
    pins = recipe.given()
    pins.pop("max_buffer_size", None)
    if recipe.tensor_type:
        pins["tensor_type"] = list(map("=".join, recipe.tensor_type))
    if recipe.override_kv:
        pins["override_kv"] = list(map(kv_text, recipe.override_kv))
    return pins

"""How a release's files are used: their task, the commands that run one, and their prompt."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from imatrix.errors import TextError
from imatrix.formats.model import ModelHeader
from imatrix.text.chat.dialect import RejectedError, learn, tool_variants
from imatrix.workflows.release import file_names
from imatrix.workflows.release.results import ReleasedModel

Purpose = Literal["chat", "completion", "encoder-decoder", "embedding", "ranking"]

_RANK_POOLING = 4
_SYSTEM = {"role": "system", "content": "{system_prompt}"}
_USER = {"role": "user", "content": "{prompt}"}


@dataclass(frozen=True)
class Usage:
    purpose: Purpose = "chat"
    projector: str | None = None
    """The name of the one that the commands take."""
    sees: bool = False
    hears: bool = False
    prompt: str | None = None

    def task(self, stated: str | None) -> str:
        """The Hub's `pipeline_tag`: the source's, if these files can do that."""
        if self.purpose == "ranking":
            tasks = ["text-ranking", "text-classification"]
        elif self.purpose == "embedding":
            tasks = ["feature-extraction", "sentence-similarity"]
        else:
            tasks = []
            if self.sees:
                tasks += ["image-text-to-text", "image-to-text", "visual-question-answering"]
            if self.hears:
                tasks += ["audio-text-to-text", "automatic-speech-recognition"]
            if self.sees and self.hears:
                tasks.append("any-to-any")
            tasks = [*(tasks or ["text-generation"]), "translation", "summarization"]
        return stated if stated in tasks else tasks[0]

    def llama_cpp(self, model: ReleasedModel, repo: str | None) -> list[list[str]]:
        file = ["-m", Path(model.path).name]
        projector = ["--mmproj", self.projector] if self.projector else []
        if repo:  # llama.cpp then fetches a projector by itself.
            file = ["-hf", f"{repo}:{model.tag}"]
            projector = []
        server = ["llama-server", *file, *projector]
        if self.purpose == "ranking":
            return [[*server, "--rerank"]]
        if self.purpose == "embedding":
            return [["llama-embedding", *file, "-p", "Your text"], [*server, "--embeddings"]]
        completion = ["llama-completion", *file, "-p", "Your text"]
        if self.purpose == "encoder-decoder":  # The server runs no encoder before a decoder.
            return [completion]
        commands = [["llama-cli", *file, *projector] if self.purpose == "chat" else completion]
        with_media = ["llama-mtmd-cli", *file, *projector]
        if self.sees:
            commands.append([*with_media, "--image", "picture.jpg", "-p", "What is this?"])
        if self.hears:
            commands.append([*with_media, "--audio", "sound.wav", "-p", "What is said here?"])
        return [*commands, server]

    def ollama(self, model: ReleasedModel, repo: str | None) -> list[list[str]]:
        label = file_names.hub_label(Path(model.path).name)
        is_split = len(model.parts) > 1
        if not (repo and label) or is_split or self.purpose in ("ranking", "encoder-decoder"):
            return []
        return [
            ["ollama", "pull" if self.purpose == "embedding" else "run", f"hf.co/{repo}:{label}"]
        ]

    def download(self, model: ReleasedModel, repo: str | None) -> list[list[str]]:
        if not repo:
            return []
        files = [Path(part).name for part in model.parts]
        if self.projector:
            files.append(self.projector)
        return [["hf", "download", repo, *files, "--local-dir", "."]]


def purpose_of(header: ModelHeader, embeds: bool, has_template: bool) -> Purpose:
    if header.metadata.get(f"{header.architecture}.pooling_type") == _RANK_POOLING:
        return "ranking"
    if embeds:
        return "embedding"
    if any(name.startswith("dec.") for name in header.tensors):
        return "encoder-decoder"
    return "chat" if has_template else "completion"


def has_encoder(projectors: Sequence[ModelHeader], kind: str) -> bool:
    return any(each.metadata.get(f"clip.has_{kind}_encoder") for each in projectors)


def prompt_format(template: str, token_names: Mapping[str, str]) -> str | None:
    """The text before the model's first answer, with a system prompt if the template takes one."""
    try:
        dialect = learn(template, tuple(token_names.items()))
    except TextError:
        return None
    for messages in ([_SYSTEM, _USER], [_USER]):
        for tools in tool_variants([]):
            with contextlib.suppress(RejectedError):
                text = dialect.run(messages, tools, False, add_generation_prompt=True)
                if all(message["content"] in text for message in messages):
                    return text
    return None

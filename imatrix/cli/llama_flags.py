"""What llama.cpp's users may type to any command: -m, -hf, ordered rules, and a fork's flags."""

import itertools
from collections.abc import Container, Iterable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from imatrix.errors import OptionError
from imatrix.formats.hub import Address
from imatrix.options.recipe import read_rules

_MODELS = ("MODEL", "BASE")  # What a command may call its model in --help.

_KINDS = "attn_q attn_k attn_v attn_qkv attn_output ffn_gate ffn_down ffn_up"
_LEAVE_OUT = "leave it out"

# The flags that only the fork ik_llama.cpp has, and what to do without them.
_OF_THE_FORK = {
    # Of its llama-quantize.
    "--custom-q": "give each rule with --tensor-type, or all in a --tensor-type-file",
    **{
        f"--{kind.replace('_', '-')}-type": f"use --tensor-type {kind}=TYPE"
        for kind in _KINDS.split()
    },
    "--ffn-gate-inp-type": "llama.cpp never quantizes the router, so leave it out",
    "--hide-imatrix": "only the names of the imatrix and of its text are recorded, not the folders",
    "--ignore-imatrix-rules": "`imatrix check --fix` fills in the entries that are missing",
    "--repack-pattern": "llama.cpp repacks weights as it loads them, so leave it out",
    "--repack": "llama.cpp repacks weights as it loads them, so leave it out",
    # Of its llama-imatrix.
    **dict.fromkeys(("--layer-similarity", "-lsim"), "`imatrix inspect` compares the layers"),
    "--output-tensor-name": "use --process-output for the output head",
    **dict.fromkeys(("--mla-use", "-mla", "--attention-max-batch", "-amb"), _LEAVE_OUT),
    **dict.fromkeys(("--fused-moe", "-fmoe", "--no-fused-moe", "-no-fmoe"), _LEAVE_OUT),
    **dict.fromkeys(("--run-time-repack", "-rtr", "--smart-expert-reduction", "-ser"), _LEAVE_OUT),
}


def refuse_fork_flags(words: Iterable[str], known: Container[str]) -> None:
    """Raises at the first of the fork's flags that is not among the `known` ones."""
    for word in itertools.takewhile(lambda word: word != "--", words):
        flag = word.partition("=")[0]
        if flag in _OF_THE_FORK and flag not in known:
            raise OptionError(
                f"{flag} is a flag of ik_llama.cpp, which llama.cpp and imatrix do not take; "
                f"{_OF_THE_FORK[flag]}."
            )


def _model_flags(
    m: Annotated[
        str | None,
        typer.Option("-m", "--model", metavar="FILE", help="The model, in place of the argument."),
    ] = None,
    hf_repo: Annotated[
        str | None,
        typer.Option(
            "-hf",
            "-hfr",
            "--hf-repo",
            metavar="OWNER/REPO[:TYPE]",
            help="Take the model from this repository on the Hub.",
        ),
    ] = None,
    hf_file: Annotated[
        str | None,
        typer.Option("-hff", "--hf-file", metavar="FILE", help="Its file there, whatever TYPE is."),
    ] = None,
) -> None:
    """Only declares them."""


class LlamaCommand(TyperCommand):
    """A command whose model is its first argument or its -m takes it in all of llama.cpp's ways."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        first = next((p for p in self.params if p.param_type_name == "argument"), None)
        by_flag = next((p for p in self.params if "-m" in p.opts), None)
        self._model = by_flag or (first if first and first.metavar in _MODELS else None)
        if self._model:
            holder = typer.Typer(add_completion=False)
            holder.command()(_model_flags)
            flags = typer.main.get_command(holder).params
            if by_flag:
                del flags[0]  # The command has its own -m.
            for flag in flags:
                flag.expose_value = False
            place = self.params.index(self._model) + 1
            self.params[place:place] = flags

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = {flag for parameter in self.get_params(ctx) for flag in parameter.opts}
        refuse_fork_flags(args, known)
        if self._model:
            args = [*self._model_words(ctx, args), *args]
        if "--tensor-type-file" in known:
            args = _rules_in_order(args)
        return super().parse_args(ctx, args)

    def _model_words(self, ctx: Any, args: list[str]) -> list[str]:
        """The model that the added flags name, as the command itself takes it."""
        assert self._model and self._model.name
        values = self.make_parser(ctx).parse_args(list(args))[0]
        is_argument = self._model.param_type_name == "argument"
        model = values.get("m" if is_argument else self._model.name)
        repository = values.get("hf_repo")
        file = values.get("hf_file")
        if repository is None:
            if file is not None:
                ctx.fail("--hf-file needs -hf OWNER/REPO.")
            if model is None or not is_argument:
                return []
            return [f"./{model}" if model.startswith("-") else model]
        if model is not None:
            ctx.fail("Give the model with -m or with -hf, not both.")
        address = f"hf://{repository}"
        if not Address.of(address):
            ctx.fail(f"-hf takes OWNER/REPO or OWNER/REPO:TYPE, not {repository!a}.")
        if file:
            address += f"/{file}"
        return [address] if is_argument else ["-m", address]


def _rules_in_order(args: list[str]) -> list[str]:
    """The first rule that matches wins, but typer forgets the order of two different flags.

    A recipe puts the rules of files last, so those that come before a --tensor-type are read here.
    """
    flags = [word.partition("=")[0] for word in args]
    last = max((i for i, flag in enumerate(flags) if flag == "--tensor-type"), default=0)
    words = []
    before = iter(args[:last])
    for word in before:
        flag, joined, value = word.partition("=")
        if flag == "--tensor-type-file":
            rules = read_rules(value if joined else next(before, ""))
            words += [f"--tensor-type={pattern}={kind}" for pattern, kind in rules]
        else:
            words.append(word)
    return [*words, *args[last:]]

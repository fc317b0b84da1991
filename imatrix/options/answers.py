"""The check of the answers that models write."""

from imatrix.options.declaring import Group, option
from imatrix.options.values import integer

MOST_PROMPTS = 32
RELEASE_PROMPTS = 4


class AnswerOptions(Group):
    # fmt: off
    generate: int | None = option(
        "--generate N", integer(0, MOST_PROMPTS),
        "Let the base answer N built-in prompts, some with tools, and judge each model's answers "
        "by them. 0 leaves that out. Default for evaluate: the answers that a saved base holds. "
        f"For release: {RELEASE_PROMPTS}, if the model can answer.",
        results=True)
    # fmt: on

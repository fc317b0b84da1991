"""Takes the chunks through the model as quantized so far, one window behind the original."""

from collections.abc import Callable, Mapping, MutableMapping

from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.drivers import Passage
from imatrix.pipeline.messages import Copy, Site, Trial
from imatrix.pipeline.observations import Observations
from imatrix.pipeline.session import ModelRunner

_CARRY = "quantized carry"


class Follower:
    """For one window. It stops before each weight, so that this is encoded before it is used.

    `files` are those of the run's state, and `copies` gives the weights encoded before a node.
    """

    def __init__(
        self,
        runner: ModelRunner,
        checkpoint: Checkpoint,
        files: MutableMapping[str, str],
        passage: Passage,
        copies: Callable[[int], Mapping[str, Copy]],
    ) -> None:
        self._runner, self._checkpoint, self._files = runner, checkpoint, files
        self._passage, self._copies = passage, copies
        self._node = passage.window.start
        self._carry = checkpoint.folder / files[_CARRY] if _CARRY in files else None

    def observe(self, site: Site, shifted: bool) -> Observations | None:
        """Goes up to a site. Gives its weight's inputs, unless the model multiplies by it again.

        Only for a weight that may be `shifted` do they include the original model's side.
        """
        graph, passage, files = self._runner.graph, self._passage, self._files
        places = [other.node for other in graph.sites if other.weight == site.weight]
        rows, original = self._checkpoint.new_file("inputs"), None
        files[f"rows at {site.node}"] = rows.name
        nodes = range(self._node, site.node)
        trials = [Trial(nodes, self._carry, self._copies(site.node), watched={site.node: rows})]
        # What takes no multiplication is quicker to do again than to keep.
        if any(other.node in nodes for other in graph.sites):
            self._node, self._carry = site.node, self._checkpoint.new_file("carry")
            trials[0] = trials[0]._replace(target=self._carry, cut=site.node)
        if shifted and not places[1:] and site.join == passage.window.stop - 1:
            further = range(nodes.start, passage.window.stop)
            trials[0] = trials[0]._replace(nodes=further, original=passage.target)
        elif shifted and not places[1:]:
            nodes, original = (
                range(passage.window.start, site.node),
                self._checkpoint.new_file("inputs"),
            )
            trials.append(Trial(nodes, passage.source, watched={site.node: original}))
        self._runner.replay(passage.chunks, passage.window, trials)
        if site.node != places[-1]:
            return None
        names = (files.pop(role) for node in places if (role := f"rows at {node}") in files)
        return Observations([self._checkpoint.folder / name for name in names], original)

    def finish(self) -> None:
        """Goes to the window's end, and leaves what the chunks carry there with the state."""
        window, carry = self._passage.window, self._checkpoint.new_file("carry")
        if window.stop < self._runner.graph.nodes:
            trial = Trial(
                range(self._node, window.stop), self._carry, self._copies(window.stop), carry
            )
            self._runner.replay(self._passage.chunks, window, [trial])
        self._files[_CARRY] = carry.name

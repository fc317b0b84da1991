"""The three things that Ray's public interface does not offer. A test fails if one goes."""

import ray._private.node
import ray._private.services
import ray._private.state

_reapers: list[object] = []  # Kept, since one strikes as soon as its pipe closes.


def leave_out_api_server() -> None:
    """Without the dashboard and usage statistics, that server has nothing to do but ask three
    clouds' metadata services where it is, and no setting leaves it out."""
    ray._private.node.Node.start_api_server = lambda *args, **keywords: None  # type: ignore[method-assign]


def start_reaper() -> None:
    """On Linux Ray does without its reaper, and then its agents outlive a kill -9."""
    _reapers.append(ray._private.services.start_reaper(fate_share=False))


def free_resources() -> dict[str, dict[str, float]]:
    """By node. The public function gives only their sum, and the state API needs the dashboard."""
    return dict(ray._private.state.available_resources_per_node())  # type: ignore[no-untyped-call]

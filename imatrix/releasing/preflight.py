"""What a release can refuse before it downloads or converts any weights."""

from pathlib import Path

from imatrix.releasing.order import Order
from imatrix.releasing.sources import Source


def refuse_early(order: Order, source: Source, private: Path) -> None:
    """Writes nothing to `private`, where an earlier run may have left a converted model."""
    if source.converter and not source.is_at_hand(private):
        source.converter.require_packages()

"""How an imatrix's entries fit a model's tensors."""

from imatrix.formats.model import ModelHeader, TensorInfo
from imatrix.matrix import Entry, Imatrix, holds_experts


def wanted_shape(tensor: TensorInfo) -> tuple[int, int]:
    return tensor.matrices, tensor.shape[0]


def fits(entry: Entry, tensor: TensorInfo) -> bool:
    """The quantizer counts the values, and no more."""
    return entry.squares.size == tensor.matrices * tensor.shape[0]


def shaped(entry: Entry, tensor: TensorInfo) -> Entry:
    """With a row for each expert or head, where the file did not tell them apart."""
    if entry.matrices == 1 < tensor.matrices and fits(entry, tensor):
        return entry.split(tensor.matrices, per_head=not holds_experts(tensor.name))
    return entry


def foreign_by_shapes(matrix: Imatrix, model: ModelHeader) -> str | None:
    """Why the entries cannot be this model's, if they cannot. A few misfits prove nothing."""
    fitting = [fits(matrix[name], model.tensors[name]) for name in matrix if name in model.tensors]
    if not fitting:
        return "none of its entries names one of the model's tensors"
    if 2 * sum(fitting) < len(fitting):
        return f"{fitting.count(False)} of its {len(matrix)} entries have the wrong size"
    return None

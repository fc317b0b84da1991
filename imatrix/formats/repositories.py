"""The names by which `releasing` imports these from `hub`."""

from imatrix.formats.hub import Address, Repository

__all__ = ["Address", "Repository"]

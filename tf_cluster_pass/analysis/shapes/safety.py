"""Which questions TensorFlow's shape functions can be trusted with."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tf_cluster_pass.analysis.shapes.values import MAX_RANK, PartialShape, Site, partial_shape
from tf_cluster_pass.tf_internals import AttrValue

# Far above any real tensor, and far enough below 2**63 for a product not to overflow.
_MAX_ELEMENTS = 2**48


def may_ask(
    site: Site, attributes: Mapping[str, AttrValue], operands: Sequence[tuple[PartialShape, Any]]
) -> bool:
    if site.kind.definition is None or site.kind.is_function or site.kind.function_attributes:
        return False
    shapes = [shape for shape, _ in operands]
    for value in attributes.values():
        shapes += map(partial_shape, [value.shape, *value.list.shape])
    return all(_is_modest(shape) for shape in shapes)


def _is_modest(shape: PartialShape) -> bool:
    sizes = [size or 1 for size in shape or ()]
    return len(sizes) <= MAX_RANK and math.prod(sizes) <= _MAX_ELEMENTS

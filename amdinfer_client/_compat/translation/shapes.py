"""Finding the declared shape that a script's flat or batch-less tensor stands for."""

from __future__ import annotations

import math
from typing import NamedTuple

Shape = tuple[int, ...]


class Fit(NamedTuple):
    shape: Shape
    added_batch: bool


def fit_shape(given: Shape, declared: Shape, *, batched: bool, any_layout: bool) -> Fit | None:
    """The shape to send, or None if the data cannot be one that the model takes.

    Axes of one may come and go, and flat data takes the declared shape. Other axes are regrouped only
    with `any_layout`, since that would also pass a channels-last image to a channels-first model.
    """
    if _matches(given, declared):
        return Fit(given, False)
    if _matches((1, *given), declared):
        return Fit((1, *given), bool(given))
    surplus = len(given) - len(declared)
    if surplus > 0 and set(given[:surplus]) == {1} and _matches(given[surplus:], declared):
        return Fit(given[surplus:], False)

    one_sample = declared[:1] == (-1,) and (batched or declared.count(-1) > 1)
    shape = _filled((1, *declared[1:]) if one_sample else declared, math.prod(given))
    if shape is None:
        return None
    if not (any_layout or len(_squeezed(given)) <= 1 or _squeezed(given) == _squeezed(shape)):
        return None
    gave_batch = len(given) > 1 and given[0] == 1
    return Fit(shape, len(shape) > 1 and shape[0] == 1 and not gave_batch)


def _matches(shape: Shape, declared: Shape) -> bool:
    return len(shape) == len(declared) and all(
        wanted in (-1, size) for size, wanted in zip(shape, declared, strict=True)
    )


def _squeezed(shape: Shape) -> Shape:
    return tuple(axis for axis in shape if axis != 1)


def _filled(template: Shape, size: int) -> Shape | None:
    """`template` with its free axis chosen to hold `size` elements, if there is just one such shape."""
    fixed = math.prod(axis for axis in template if axis != -1)
    free_axes = template.count(-1)
    if free_axes == 0:
        return template if fixed == size else None
    if free_axes > 1 or fixed == 0 or size % fixed:
        return None
    return tuple(size // fixed if axis == -1 else axis for axis in template)

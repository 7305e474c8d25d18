"""Resize, Upsample and GridSample."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ....layer import Array
from ... import builder as ncnn
from ...builder import Dim, Value
from ...builder.sizes import is_fixed
from .. import evaluator
from ..registry import operator, require

_MAX_MATRIX_VALUES = 2**24


@operator("Upsample", "Resize")
def upsample(x: Value, scales: Sequence[float], *, mode: str = "nearest") -> Value:
    return resize(x, None, scales, **evaluator.old_resize_settings(scales, mode))


@operator("Resize", since=11)
def resize(
    x: Value,
    roi: Array | None = None,
    scales: Sequence[float] = (),
    sizes: Sequence[Dim] = (),
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    grid = coordinate_transformation_mode
    require(grid != "tf_crop_and_resize", "crop and resize")
    require(not sizes or keep_aspect_ratio_policy == "stretch", "resize that keeps proportions")
    wanted: dict[int, Any] = dict(
        zip(map(x.axis, axes or range(x.ndim)), sizes or scales, strict=True)
    )
    targets = [wanted.get(axis, dim if sizes else 1.0) for axis, dim in enumerate(x.shape)]
    changed = [a for a, dim in enumerate(x.shape) if targets[a] != (dim if sizes else 1)]
    settings = {
        "antialias": antialias,
        "coordinate_transformation_mode": grid,
        "cubic_coeff_a": cubic_coeff_a,
        "exclude_outside": exclude_outside,
        "mode": mode,
        "nearest_mode": nearest_mode,
    }
    # The two axes that Interp works on: those that change, else the innermost.
    spare = [axis for axis in x.order[::-1] if axis not in changed]
    plane = sorted([*changed, *spare][:2], key=x.order.index)
    if not changed:
        return x
    if len(changed) <= len(plane) == 2 and all(
        _interp_agrees(x.shape[axis], targets[axis], bool(sizes), **settings) for axis in plane
    ):
        order = [*(axis for axis in x.order if axis not in plane), *plane]
        how: dict[str, Any] = {"sizes" if sizes else "scales": [targets[axis] for axis in plane]}
        y = ncnn.resize(
            ncnn.transpose(x, order), mode, align_corners=grid == "align_corners", **how
        )
        return ncnn.transpose(y, np.argsort(order).tolist())
    for axis in changed:
        x = _by_matrix(x, axis, targets[axis], bool(sizes), settings)
    return x


def _interp_agrees(size: Dim, target: Any, is_size: bool, **settings: Any) -> bool:
    """Whether ncnn's Interp samples this axis where ONNX does."""
    mode, grid = settings["mode"], settings["coordinate_transformation_mode"]
    fixed = is_fixed(size, target)
    factor = (target / size if fixed else None) if is_size else target
    whole = factor is not None and factor % 1 == 0
    if mode == "nearest":
        rounding = settings["nearest_mode"]
        if grid in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"):
            return whole and rounding.startswith("round")
        return rounding == "floor" and (
            grid == "asymmetric" or (whole and grid == "tf_half_pixel_for_nn")
        )
    if settings["antialias"] or settings["exclude_outside"]:
        return False
    if mode == "cubic" and settings["cubic_coeff_a"] != -0.75:
        return False
    if fixed:
        length = target if is_size else target * size
        # Interp reads outside an input that is narrower than its filter.
        if length % 1 or length == 1 or int(size) < (4 if mode == "cubic" else 2):
            return False
    elif not (is_size or whole):
        return False
    return grid in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners")


def _by_matrix(x: Value, axis: int, target: Any, is_size: bool, settings: dict[str, Any]) -> Value:
    """Any other resize of an axis is a product with the matrix that it makes of the identity."""
    size = int(x.shape[axis])
    if size == 1:
        count = target if is_size else int(target)
        return ncnn.tile(x, [count if other == axis else 1 for other in range(x.ndim)])
    length = int(target) if is_size else size * target
    require(size * max(size, length) <= _MAX_MATRIX_VALUES, "such resize of so long an axis")
    how = (None, np.array([size, length])) if is_size else (np.array([1, target], np.float32),)
    matrix = evaluator.resize(np.eye(size, dtype=np.float32), *how, **settings)
    order = [*(other for other in x.order if other != axis), axis]
    # As a MatMul it stays float, as a resize does.
    y = ncnn.matmul(ncnn.transpose(x, order), ncnn.as_value(x.builder, matrix))
    return ncnn.transpose(y, np.argsort(order).tolist())


@operator("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    require(x.ndim == 4 and x.shape[0] == 1, "GridSample but that of one image")
    require(mode != "nearest", "nearest GridSample that agrees with ONNX")
    require(padding_mode != "reflection", "reflecting GridSample that agrees with ONNX")
    groups = [(1,), (2,), (3,)]
    return ncnn.emit(
        "GridSample",
        [ncnn.arrange(x, groups), ncnn.arrange(grid, groups)],
        (*x.shape[:2], *grid.shape[1:3]),
        groups,
        sample_type=3 if "cubic" in mode else 1,
        padding_mode=("zeros", "border").index(padding_mode) + 1,
        align_corner=align_corners,
    )

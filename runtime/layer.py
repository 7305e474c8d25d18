"""How a layer type is declared: its parameters, its weights and its NumPy reference."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from enum import Flag, auto
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from .errors import ModelError, suggestion

Array = NDArray[Any]
Shape = tuple[int, ...]
# A shape with None for each size that may vary. It is empty where even the rank is unknown.
PartialShape = tuple[int | None, ...]
ParamValue = int | float | str | tuple[int, ...] | tuple[float, ...]
T = TypeVar("T", bound=ParamValue)

FLOAT_MAX = float(np.finfo(np.float32).max)
# Phones hold blobs and input scales in fp16.
FP16_MAX = float(np.finfo(np.float16).max)
FP16_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)


class Param(Generic[T]):
    """A named parameter, stored under ncnn's numeric `key`.

    Unless set, it has the value of the parameter that it `follows`, or else `default`.
    """

    kind: ClassVar[str]
    empty: ClassVar[Any]

    def __init__(self, key: int, default: T | None = None, *, follows: str | None = None) -> None:
        self.key = key
        self.default: T = self.empty if default is None else self.convert(default)
        self.follows = follows

    def convert(self, value: Any) -> T:
        raise NotImplementedError

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, layer: None, owner: type) -> Self: ...
    @overload
    def __get__(self, layer: "Layer", owner: type) -> T: ...
    def __get__(self, layer: "Layer | None", owner: type) -> Any:
        if layer is None:
            return self
        if self.key in layer.params:
            return layer.params[self.key]
        return getattr(layer, self.follows) if self.follows else self.default

    def __set__(self, layer: "Layer", value: Any) -> None:
        try:
            layer.params[self.key] = self.convert(value)
        except (TypeError, ValueError, OverflowError):
            raise layer.error(
                f"{self.name} (key {self.key}) must be {self.kind}, not {value!r}"
            ) from None

    def __delete__(self, layer: "Layer") -> None:
        layer.params.pop(self.key, None)


def _whole(value: Any) -> int:
    if int(value) != value or not -(2**31) <= value < 2**31:
        raise ValueError(value)
    return int(value)


def as_float32(value: Any) -> float:
    """The float that ncnn holds for `value`. It cannot read infinities, so they become finite."""
    if math.isnan(value):
        raise ValueError(value)
    return float(np.float32(min(max(float(value), -FLOAT_MAX), FLOAT_MAX)))


def _items(value: Any) -> Iterable[Any]:
    # The array spelling without a count cannot tell one element from a scalar.
    return value if isinstance(value, Iterable) else (value,)


class Int(Param[int]):
    kind, empty = "a whole number", 0

    def convert(self, value: Any) -> int:
        return _whole(value)


class Float(Param[float]):
    kind, empty = "a number", 0.0

    def convert(self, value: Any) -> float:
        return as_float32(value)


class Ints(Param[tuple[int, ...]]):
    kind, empty = "a list of whole numbers", ()

    def convert(self, value: Any) -> tuple[int, ...]:
        return tuple(map(_whole, _items(value)))


class Floats(Param[tuple[float, ...]]):
    kind, empty = "a list of numbers", ()

    def convert(self, value: Any) -> tuple[float, ...]:
        return tuple(map(as_float32, _items(value)))


class Text(Param[str]):
    kind, empty = "text", ""

    def convert(self, value: Any) -> str:
        if not isinstance(value, str):
            raise TypeError(value)
        return value


class Weight(NamedTuple):
    """One array of the .bin. A `tagged` one starts with its storage type; the rest are fp32.

    A `packed` one is bytes, which hold weights of a few bits each.
    """

    name: str
    shape: Shape
    tagged: bool = False
    packed: bool = False


class Passes(Flag):
    """The changes to a layer's inputs that come out of it unchanged, so that int8 can use them."""

    NOTHING = 0
    # A positive gain on each channel of the first input.
    GAIN = auto()
    # The same, through a layer that cuts, joins or shuffles channels.
    MOVED_GAIN = auto()
    # Anything: the output is the first input in another shape or order.
    VALUES = auto()
    # The gains that all of its terms share; or those of any one of its factors.
    SUM = auto()
    PRODUCT = auto()


class Layer:
    """One layer of a graph. A subclass declares a layer type; `register` makes it known.

    Blobs are arrays in ncnn's order, without a batch axis: (w,), (h, w), (c, h, w), (c, d, h, w).
    Weight arrays are shared between copies, so replace one rather than write into it.
    """

    # The fewest and the most blobs that the layer takes and gives. None: any number.
    input_count: ClassVar[tuple[int, int | None]] = (1, 1)
    output_count: ClassVar[tuple[int, int | None]] = (1, 1)
    # `forward` is pure and uses only the NumPy that the compiler traces, so it becomes a kernel.
    traced: ClassVar[bool] = False
    # The output's shape depends on the input's values, as a list of detections does.
    shape_follows_data: ClassVar[bool] = False

    # The number of axes that its first input must have, if that is fixed.
    input_rank: ClassVar[int | None] = None
    # Whether its outputs have the first input's shape, or at least its number of axes.
    keeps_shape: ClassVar[bool] = False
    keeps_rank: ClassVar[bool] = False
    # Whether it has `to_int8`, and whether that takes an input scale, which samples must show.
    has_int8_form: ClassVar[bool] = False
    needs_calibration: ClassVar[bool] = False

    declared_params: ClassVar[dict[int, Param[Any]]]

    shape_hints = Ints(30)
    feature_mask = Int(31)

    def __init_subclass__(cls, name: str = "") -> None:
        """`name` is for a type such as rife.Warp, which no class statement can spell."""
        cls.__name__ = name or cls.__name__
        members: dict[str, object] = {}
        for base in reversed(cls.__mro__):
            members.update(vars(base))
        cls.declared_params = {x.key: x for x in members.values() if isinstance(x, Param)}

    def __init__(
        self,
        name: str,
        inputs: Sequence[str] = (),
        outputs: Sequence[str] = (),
        weights: Mapping[str, Array] | None = None,
        **params: Any,
    ) -> None:
        self.name = name
        self.inputs = list(inputs)
        self.outputs = list(outputs)
        self.weights = dict(weights or {})
        # Only what was set, unknown keys included, so that a file is written back whole.
        self.params: dict[int, ParamValue] = {}
        for param_name, value in params.items():
            if not isinstance(getattr(type(self), param_name, None), Param):
                raise TypeError(f"{self.type_name} has no parameter {param_name}")
            setattr(self, param_name, value)

    @property
    def type_name(self) -> str:
        return type(self).__name__

    def check(self) -> None:
        """Raise `self.error(...)` if the parameters contradict each other."""

    def weight_layout(self) -> list[Weight]:
        """The layer's arrays, in the order of the .bin."""
        return []

    def forward(self, *inputs: Array) -> Array | Sequence[Array]:
        """The outputs, as float32 (or int8 where ncnn has it). It leaves `inputs` unchanged."""
        raise self.error("this layer type can be read and written, but not run")

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        """What is known of each output's shape at every input size. In doubt, nothing."""
        if not inputs or not all(inputs):
            return ()
        if self.keeps_rank:
            return (None,) * len(inputs[0])
        return inputs[0] if self.keeps_shape else ()

    def multiply_adds(self, inputs: Sequence[Shape], output: Shape) -> int:
        return 0

    @property
    def passes(self) -> Passes:
        return Passes.NOTHING

    def channel_axis(self, shape: Shape) -> int | None:
        """The axis of such an input along which its stored weights read, if they read one."""
        return None

    @property
    def output_terms(self) -> tuple[str, str] | None:
        """The names of the weights that scale and shift each channel of its output, if any do."""
        return None

    @property
    def activation(self) -> int:
        """The `Activation` that is fused onto it."""
        return 0

    @property
    def is_quantized(self) -> bool:
        """In int8, or with weights in blocks."""
        return self.is_int8

    @property
    def is_int8(self) -> bool:
        return False

    def gives_int8(self, takes_int8: bool) -> bool:
        return takes_int8 and not self.has_int8_form

    def weight_scales(self) -> list[Array]:
        """Its rows of a table: the scales that take its weights' peaks to 127."""
        return []

    def to_int8(self, scales: Sequence[Array], input_scale: float | None = None) -> Self:
        """Its int8 form, which takes and gives floats, from rows such as `weight_scales` gives."""
        raise self.error("this layer type has no int8 form")

    def check_finite(self) -> None:
        for name, array in self.weights.items():
            if not np.isfinite([array.min(initial=0), array.max(initial=0)]).all():
                raise self.error(f"its {name} holds NaN or infinity")

    def copy(self) -> Self:
        duplicate = copy.copy(self)
        duplicate.inputs, duplicate.outputs = list(self.inputs), list(self.outputs)
        duplicate.params, duplicate.weights = dict(self.params), dict(self.weights)
        return duplicate

    def error(self, message: str) -> ModelError:
        return ModelError(f"layer {self.name} ({self.type_name}): {message}")

    def validate(self) -> None:
        """Check the blob counts and the parameters."""
        for word, blobs, (fewest, most) in (
            ("inputs", self.inputs, self.input_count),
            ("outputs", self.outputs, self.output_count),
        ):
            if len(blobs) < fewest or (most is not None and len(blobs) > most):
                allowed = f"{fewest}" if fewest == most else f"{fewest} to {most or 'any number'}"
                raise self.error(f"it has {len(blobs)} {word}, but takes {allowed}")
        self.check()

    def __repr__(self) -> str:
        return f"<{self.type_name} {self.name}: {self.inputs} -> {self.outputs}>"


LAYER_TYPES: dict[str, type[Layer]] = {}
LayerType = TypeVar("LayerType", bound=type[Layer])


def register(layer_class: LayerType) -> LayerType:
    """Make a layer type known under its class name. It replaces a type of the same name."""
    LAYER_TYPES[layer_class.__name__] = layer_class
    return layer_class


def layer_type(name: str) -> type[Layer]:
    if name not in LAYER_TYPES:
        raise ModelError(
            f"unknown layer type {name}{suggestion(name, LAYER_TYPES)}. "
            "A custom layer must be registered first: see --plugin."
        )
    return LAYER_TYPES[name]

"""From PNNX's operators to a Graph."""

import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...compatibility.releases import DEFAULT_RELEASE
from ...errors import ModelError
from ...files import Readable, source_name
from ...graph import Graph
from ...layer import Array, Shape
from ..builder import Builder, Dim, NeedsShape, Operand, Size, Value, as_numbers, as_value, finish
from ..imported import Shapes, shapes_by_name
from .expression import unknown_functions
from .registry import OPERATORS
from .text import Archive, Node, Output, read_nodes

_STRUCTURE = ("pnnx.Input", "pnnx.Output")
# Parameters that repeat what the weights say, or that matter only in training.
_REDUNDANT = {
    *("in_channels", "out_channels", "in_features", "out_features", "num_features", "kernel_size"),
    *("num_channels", "num_parameters", "affine", "elementwise_affine", "track_running_stats"),
    *("inplace", "momentum", "memory_format", "dropout_p", "dropout"),
    *("embedding_dim", "num_embeddings", "sparse", "padding_idx", "scale_grad_by_freq"),
}
_SEQUENCES = ("nn.RNN", "nn.GRU", "nn.LSTM", "nn.MultiheadAttention")
_LOOKUPS = ("nn.Embedding", "F.embedding")
# These hand token ids on as they are. To all others, ids have to be turned into floats.
_KEEP_IDS = {
    *(*_LOOKUPS, "Tensor.reshape", "Tensor.view", "torch.squeeze", "torch.unsqueeze"),
    *("torch.flatten", "Tensor.contiguous", "Tensor.to", "Tensor.size", "pnnx.Expression"),
}
_LONGEST_ID_PATH = 16
_NAMES_SHOWN = 5


def read_pnnx(
    param: Readable, weights: Readable, shapes: Shapes | None = None, release: int = DEFAULT_RELEASE
) -> Graph:
    """Convert a model. As in pnnx's own ncnn files, its blobs are in0, in1... and out0, out1...

    `shapes`, in ncnn's order, replaces the input sizes that the file states. Sizes that the file
    leaves open stay so, if ncnn can express the model that way.
    """
    name = source_name(param, "param")
    nodes = read_nodes(param)
    _check_supported(name, nodes)
    archive = Archive(weights)
    for keep_open in (True, False):
        conversion = _Conversion(nodes, archive, shapes, keep_open, release)
        try:
            with np.errstate(all="ignore"):
                return conversion.graph()
        except NeedsShape as error:
            message = f"{error}. Give the input size with --shape."
            if shapes:
                continue
        except ModelError as error:
            message = str(error)
        except Exception as error:
            # Arguments come untyped from the file, so a bad one can fail in any way.
            message = f"its arguments do not fit its inputs ({error})"
        break
    raise ModelError(f"{name}{conversion.place}: {message}")


def _check_supported(name: str, nodes: list[Node]) -> None:
    missing: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        if node.kind not in OPERATORS and node.kind not in _STRUCTURE:
            missing[node.kind].append(node.name)
        for function in unknown_functions(node.params.get("expr", "")):
            missing[f"{function}() in {node.kind}"].append(node.name)
    if "Input" in missing:
        raise ModelError(f"{name}: this is an ncnn .param, so it should not be named .pnnx.param")
    lines = [
        f"  {kind}: {', '.join(names[:_NAMES_SHOWN])}"
        + (f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else "")
        for kind, names in missing.items()
    ]
    if lines:
        raise ModelError("\n".join([f"{name}: these operators cannot be converted:", *lines]))


def _lookups_first(nodes: list[Node]) -> list[Node]:
    """The inputs and their embeddings first, so that all others know which inputs are ids."""
    early: dict[str, list[Node]] = {}
    first = [node for node in nodes if node.kind == "pnnx.Input"]
    for node in nodes:
        is_ready = node.kind in _KEEP_IDS and all(operand in early for operand in node.inputs)
        if node.kind in ("pnnx.Input", "pnnx.Attribute") or is_ready:
            path = {x.line: x for operand in node.inputs for x in early.get(operand, ())}
            if node.kind in _LOOKUPS:
                first += [*path.values(), node]
            elif len(path) < _LONGEST_ID_PATH:
                early |= {operand: [*path.values(), node] for operand in node.outputs}
    return list({node.line: node for node in (*first, *nodes)}.values())


class _Conversion:
    def __init__(
        self,
        nodes: list[Node],
        archive: Archive,
        shapes: Shapes | None,
        keep_open: bool,
        release: int,
    ) -> None:
        self.nodes = nodes
        self.keep_open = keep_open
        # Where in the file the work is, for messages.
        self.place = ""
        # The file's own shapes hold only at the input sizes that it states.
        self.checks_shapes = True
        self.builder = Builder(release)
        self.archive = archive
        self.readers = Counter(operand for node in nodes for operand in node.inputs)
        fed = [operand for node in nodes if node.kind == "pnnx.Input" for operand in node.outputs]
        self.input_names = {operand: f"in{index}" for index, operand in enumerate(fed)}
        self.shapes = shapes_by_name(shapes, list(self.input_names.values()))
        self.takes_images = any(node.kind.lower().endswith("conv2d") for node in nodes)
        self.free_sizes = map(Size.free, itertools.count())
        self.batched = False
        self.operands: dict[str, Any] = {}
        self.outputs: list[Value] = []

    def _add(self, node: Node) -> None:
        self.builder.scope = node.name
        if dangling := [operand for operand in node.inputs if operand not in self.operands]:
            raise ModelError(f"no earlier operator makes its input {dangling[0]}")
        if node.kind == "pnnx.Input":
            results = [self._input(node, operand) for operand in node.outputs]
        elif node.kind == "pnnx.Output":
            self.outputs += self._tensors(tuple(self.operands[name] for name in node.inputs))
            return
        else:
            result = self._call(node)
            results = result if isinstance(result, list) else [result]
        if unmade := [name for name in node.outputs[len(results) :] if self.readers[name]]:
            raise ModelError(f"ncnn cannot give its output {unmade[0]}")
        for operand, result in zip(node.outputs, results, strict=False):
            if operand in self.operands:
                raise ModelError(f"its output {operand} is already made by an earlier operator")
            self.operands[operand] = result
            if isinstance(result, Value):
                if self.checks_shapes:
                    _check_shape(node, operand, result)
                self.builder.label(result, operand, self.readers[operand])

    def graph(self) -> Graph:
        for node in _lookups_first(self.nodes):
            self.place = f":{node.line}: {node.name} ({node.kind})"
            self._add(node)
        self.place = ""
        if not self.outputs or not self.input_names:
            raise ModelError("a model needs a pnnx.Input and a pnnx.Output")
        named = {f"out{index}": value for index, value in enumerate(self.outputs)}
        return finish(self.builder, named, self.batched)

    def _input(self, node: Node, operand: str) -> Value:
        name = self.input_names[operand]
        given: Shape = self.shapes.get(name, ())
        if operand in node.operand_types:
            stated = node.operand_types[operand].shape
        elif given or self.takes_images:
            stated = (None,) * (1 + len(given) if given else 4)
        else:
            raise ModelError("it has no shape: export with inputshape=, or give --shape")
        first = int(self._starts_with_batch(stated))
        self.batched |= bool(first)
        if given and len(given) != len(stated) - first:
            raise ModelError(f"it has {len(stated) - first} axes besides the batch, not {given}")
        sizes: list[Dim] = []
        for axis, size in enumerate(stated[first:]):
            wanted = given[axis] if given else size
            self.checks_shapes &= size in (None, wanted)
            is_open = size is None and self.keep_open
            sizes.append(next(self.free_sizes) if wanted is None or is_open else wanted)
        return self.builder.input(name, [1] * first + sizes, range(first, len(stated)))

    def _starts_with_batch(self, shape: tuple[int | None, ...]) -> bool:
        """An open first axis is the batch, unless it is the steps of a sequence or of a mask."""
        if len(shape) < 2 or shape[0] is not None:
            return len(shape) > 1 and shape[0] == 1
        if shape == (None, None):
            inputs = (x for x in self.nodes if x.kind == "pnnx.Input")
            return not any(1 in t.shape[:2] for x in inputs for t in x.operand_types.values())
        steps_first = any(
            x.kind in _SEQUENCES and not x.params.get("batch_first") for x in self.nodes
        )
        return not (steps_first and len(shape) == 3 and shape[1] == 1)

    def _call(self, node: Node) -> Any:
        converter = OPERATORS[node.kind]
        accepted = inspect.signature(converter).parameters
        settings = {
            key: value
            for key, value in node.params.items()
            if key in accepted or key not in _REDUNDANT
        }
        # In a module, bias=True only says that an array follows.
        if isinstance(settings.get("bias"), bool):
            del settings["bias"]
        arrays = {
            key.replace(".", "_"): self.archive.array(f"{node.name}.{key}", stated)
            for key, stated in node.arrays.items()
        }
        settings |= {"arrays": arrays} if "arrays" in accepted else arrays
        if "outputs" in accepted:
            settings["outputs"] = [
                Output(node.operand_types.get(x), self.readers[x] > 0) for x in node.outputs
            ]
        if "booleans" in accepted:
            typed = (x for x, stated in node.operand_types.items() if stated.dtype == "bool")
            flags = (self.operands.get(operand) for operand in typed)
            settings["booleans"] = {x.blob for x in flags if isinstance(x, Value)}
        positional: list[Any] = []
        keywords = list(node.keywords)
        for operand in node.inputs:
            key = keywords.pop(0)[0] if keywords and keywords[0][1] == operand else ""
            item = self.operands[operand]
            item = item if node.kind in _KEEP_IDS else as_numbers(item)
            if key and positional:
                settings[key] = item
            elif len(node.inputs) == 1 or not _is_tied(item, arrays):
                positional.append(item)
        if unknown := settings.keys() - accepted.keys():
            raise ModelError(f"it has the unknown arguments {', '.join(sorted(unknown))}")
        has_blob = any(isinstance(item, Value) for item in positional)
        if next(iter(accepted.values())).annotation == Operand:
            has_blob |= any(isinstance(item, Value) for item in settings.values())
        if positional and isinstance(positional[0], np.ndarray) and not has_blob:
            positional[0] = as_value(self.builder, positional[0])
        return converter(*positional, **settings)

    def _tensors(self, item: Any) -> Iterator[Value]:
        if isinstance(item, tuple):
            for part in item:
                yield from self._tensors(part)
        elif isinstance(item, Value | np.ndarray):
            yield as_value(self.builder, item)
        else:
            raise ModelError("ncnn gives only tensors as outputs")


def _is_tied(item: Any, arrays: dict[str, Array]) -> bool:
    """pnnx gives a module its own weight as an input too, if another module shares it."""
    return isinstance(item, np.ndarray) and any(np.array_equal(item, x) for x in arrays.values())


def _check_shape(node: Node, operand: str, value: Value) -> None:
    """PyTorch's own shapes are in the file, so a conversion that goes astray is caught."""
    if operand not in node.operand_types:
        return
    stated = node.operand_types[operand].shape
    if len(stated) != value.ndim or any(
        isinstance(ours, int) and theirs not in (None, ours)
        for theirs, ours in zip(stated, value.shape, strict=True)
    ):
        raise ModelError(f"it gives the shape {value.shape}, but the file states {stated}")

import math
import random
import re
from contextlib import suppress

import numpy as np
import pytest

from ncnnq.runtime import Net
from ncnnq.runtime.errors import ModelError, NcnnqError
from ncnnq.runtime.execution.reference import evaluate
from ncnnq.runtime.formats import encode_ncnn, load_graph
from ncnnq.runtime.formats.pnnx import read_pnnx
from support.corpus import model_path, needs_corpus
from support.graphs import noise
from support.pnnx import pnnx_files
from support.wheel import assert_close, run_wheel

ARRAYS = {"weight": noise((4, 4, 3, 3)), "bias": noise(4)}
CONV = "nn.Conv2d x > c bias=True groups=1 padding=(1,1) stride=(1,1) @bias @weight"
BLOCK = [
    f"{CONV} #c=(1,4,6,8)f32",
    "nn.ReLU c > r",
    "pnnx.Expression r x > e expr=add(mul(@0,0.5),@1)",
    "nn.MaxPool2d e > p ceil_mode=False kernel_size=(2,2) padding=(0,0) stride=(2,2)",
    "F.upsample_nearest p > u scale_factor=(2.0,2.0) $input=p",
    "F.pad u > v mode=circular pad=(1,1,0,0)",
    "torch.chunk v > a b chunks=2 dim=1",
    "torch.cat b a > j dim=2",
    "Tensor.reshape j > s shape=(1,2,3,-1)",
    "Tensor.permute s > t dims=(0,3,1,2)",
    "torch.mean t > y dim=(2) keepdim=False",
]


def failure(param, weights, shapes=None):
    with pytest.raises(ModelError) as caught:
        read_pnnx(param, weights, shapes)
    return str(caught.value)


def as_pnnx_stores(weight):
    """fp16 with ties rounded up, and without subnormals."""
    rounded = ((weight.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return np.where(np.abs(weight) < 2**-14, 0, rounded)


@needs_corpus
def test_a_real_export_matches_its_ncnn_files():
    path = model_path("mobilenetv3_small")
    inputs = {"in0": noise((3, 224, 224))}
    expected = run_wheel(load_graph(path), inputs)["out0"]
    net = Net.load(path.with_name("model.pnnx.param"), threads=1)
    assert_close(net.run(inputs)["out0"], expected, 5e-3)
    # That difference is the ncnn files' fp16: with the same rounding, it is gone.
    rounded = net.graph.copy()
    for layer in rounded:
        if "weight" in layer.weights:
            layer.weights["weight"] = as_pnnx_stores(layer.weights["weight"])
    assert_close(run_wheel(rounded, inputs)["out0"], expected, 5e-5)


def test_a_tuple_gives_numbered_outputs():
    graph = read_pnnx(*pnnx_files(["nn.ReLU x > a", "prim::TupleConstruct a x a > y"]))
    assert (graph.input_names, graph.output_names) == (["in0"], ["out0", "out1", "out2"])
    x = noise((4, 6, 8))
    np.testing.assert_array_equal(
        [*run_wheel(graph, {"in0": x}).values()], [x.clip(0), x, x.clip(0)]
    )


@pytest.mark.parametrize("shape", ["(1,4,?,?)", "(?,4,%h,%w)", None])
@pytest.mark.parametrize("shapes", [None, (4, 6, 8)])
def test_open_sizes_stay_open(shape, shapes):
    lines = [
        CONV,
        "F.avg_pool2d c > p kernel_size=(2,2)",
        "pnnx.Expression x > s expr=[size(@0,2),int(size(@0,3))]",
        "F.upsample_nearest p s > u $input=p $size=s",
        "torch.flatten u > y end_dim=-1 start_dim=2",
    ]
    graph = read_pnnx(*pnnx_files(lines, ARRAYS, shape), shapes)
    for height, width in ((6, 8), (11, 5)):
        fixed = read_pnnx(*pnnx_files(lines, ARRAYS, f"(1,4,{height},{width})"))
        inputs = {"in0": noise((4, height, width))}
        assert_close(run_wheel(graph, inputs)["out0"], run_wheel(fixed, inputs)["out0"], 1e-5)


def test_a_shape_is_asked_for_where_it_is_needed():
    files = pnnx_files(["torch.var x > y dim=(3)"], shape="(1,4,?,?)")
    assert "--shape" in failure(*files)
    x = noise((4, 6, 8))
    assert_close(run_wheel(read_pnnx(*files, x.shape), {"in0": x})["out0"], x.var(2, ddof=1))
    assert "inputshape" in failure(*pnnx_files(["nn.ReLU x > y"], shape=None))


def test_a_given_shape_replaces_the_stated_one():
    files = pnnx_files(["Tensor.slice x > y dim=3 end=None start=1 step=1 #y=(1,4,6,7)f32"])
    x = noise((4, 6, 20))
    assert_close(run_wheel(read_pnnx(*files, x.shape), {"in0": x})["out0"], x[..., 1:])


def test_all_unsupported_operators_are_listed_at_once():
    lines = [
        "torch.topk x > a",
        "torch.topk a > b",
        "pnnx.Expression b > y expr=xor(@0,fmod(@0,1))",
    ]
    message = failure(*pnnx_files(lines))
    for line in ("torch.topk: op0, op1", "xor() in pnnx.Expression: op2", "fmod() in"):
        assert line in message


@pytest.mark.parametrize(
    "line, message",
    [
        ("nn.ReLU z > y", "no earlier operator makes its input z"),
        ("nn.ReLU x > x", "already made"),
        ("nn.ReLU x > y leak=1", "unknown arguments leak"),
        ("nn.ReLU x > y #y=(1,4,6,9)f32", "the file states (1, 4, 6, 9)"),
        ("nn.AvgPool2d x > y divisor_override=3 kernel_size=(2,2)", "divisor_override"),
        ("nn.MaxPool2d x > v y kernel_size=(2,2) return_indices=True", "cannot give its output y"),
        ("F.interpolate x > y mode=area size=(2,2)", "area interpolation"),
        ("F.conv2d x x > y $input=x $weight=x", "computed weights"),
        ("F.pad x > y mode=circular pad=(2000000000,0)", "padding this wide"),
        ("Tensor.repeat x > y sizes=(1,99999,99999,1)", "has over"),
        ("Tensor.reshape x > y shape=(1,7)", "cannot take the shape"),
        ("F.softmax x > y dim=last", "do not fit"),
        ("pnnx.Expression x > y expr=add(@0,@0.blob)", "cannot read the expression"),
        (f"pnnx.Expression x > y expr={'neg(' * 1500}@0{')' * 1500}", "do not fit"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_operator_is_named_with_its_line(line, message):
    text = failure(*pnnx_files([line]))
    assert text.startswith("param:4: op0")
    assert message in text


def test_files_that_do_not_belong_are_refused():
    param, weights = pnnx_files(BLOCK, ARRAYS)
    other = pnnx_files(BLOCK, ARRAYS | {"bias": noise(5)})[1]
    assert "has no array op0.bias of 16 bytes" in failure(param, other)
    assert "not a .pnnx.bin" in failure(param, weights[:-30])
    assert "damaged" in failure(param, weights[:200] + b"\0\1\2\3" + weights[204:])
    assert "must count the 12 operators" in failure(param.rpartition(b"\n")[0], weights)
    assert "is an ncnn .param" in failure(encode_ncnn(read_pnnx(param, weights))[0], weights)
    with pytest.raises(NcnnqError, match=r"\.pnnx\.param"):
        read_pnnx(weights, param)


def test_a_file_saved_on_windows_reads_the_same():
    param, weights = pnnx_files(BLOCK, ARRAYS)
    saved = b"\xef\xbb\xbf" + param.replace(b" ", b"\t ").replace(b"\n", b" \r\n\r\n")
    assert encode_ncnn(read_pnnx(saved, weights)) == encode_ncnn(read_pnnx(param, weights))


def mutated(rng, param, weights):
    if rng.random() < 0.2:
        place = rng.randrange(len(weights))
        return param, weights[:place] + rng.randbytes(2) + weights[place + 2 :]
    pieces = re.findall(rb"[\w.]+|.", param, re.DOTALL)
    odd = b"0 -1 3 7 99999 2147483647 -233 1e99 nan None True ? ( , () x \xff".split()
    for _ in range(rng.randint(1, 2)):
        numbers = [index for index, piece in enumerate(pieces) if piece[:1].isdigit()]
        place = rng.choice(numbers) if rng.random() < 0.7 else rng.randrange(len(pieces))
        pieces[place] = rng.choice([*odd, b"", rng.choice(pieces)])
    return b"".join(pieces), weights


def test_damaged_files_load_and_run_or_get_a_message():
    rng, files, ran = random.Random(0), pnnx_files(BLOCK, ARRAYS), 0
    for _ in range(1500):
        with suppress(NcnnqError):
            graph = read_pnnx(*mutated(rng, *files))
            encode_ncnn(graph)
            shape = graph.producer("in0").shape or (4, 6, 8)
            sizes = Net(graph).shapes({"in0": shape}).values()
            if max(map(math.prod, sizes)) < 10**5:
                evaluate(graph, {"in0": noise(shape)}, graph.output_names)
                ran += 1
    assert ran > 50

"""Objects are linked by the system's C compiler, and must give what `Net` gives."""

import ctypes
import functools
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ncnnq.quant import calibrate
from ncnnq.quant.convert import convert
from ncnnq.runtime import DataError, ModelError, Net, load_graph, write_ncnn
from ncnnq.runtime.aot import PLATFORMS, compile_model
from ncnnq.runtime.aot.cpu import ARM_PROBES, X86_PROBES
from ncnnq.runtime.kernels.target import current_target, host_targets
from ncnnq.runtime.layer import layer_type
from ncnnq.runtime.layers.convolution import ConvolutionDepthWise
from support.graphs import graph_of, noise
from support.linking import (
    TOOLCHAINS,
    end_to_end,
    link_program,
    load_library,
    pointers,
    require,
    run_program,
    save,
)
from support.pipeline import conv

INPUTS = [{"x": noise((3, 24, 28))}, {"x": noise((3, 9, 7))}]
SHAPES = [{"x": each["x"].shape} for each in INPUTS]


def layer(type_name, inputs, output, **params):
    return layer_type(type_name)(output, inputs, [output], **params)


@functools.cache
def float_model():
    return graph_of(
        conv("first", "x", 3, 32, 3, activation_type=1),
        conv("wide", "first", 32, 48, 3),
        conv("depthwise", "wide", 48, 48, 3, ConvolutionDepthWise, group=48),
        conv("last", "depthwise", 48, 5),
    )


@functools.cache
def int8_model():
    return convert(float_model(), calibrate(float_model(), INPUTS[:1], method="minmax"))


@functools.cache
def compiled(platform=None):
    return compile_model(int8_model(), SHAPES, platform=platform)


def check_near_net(outputs):
    """Another instruction set may round a float otherwise, and so move a few int8 values by one."""
    expected = end_to_end(Net(int8_model()), INPUTS)
    assert np.linalg.norm(outputs - expected) < 1e-3 * np.linalg.norm(expected)


def test_it_takes_the_best_instruction_set_and_equals_net(tmp_path):
    link_program(compiled(), tmp_path)
    for threads in (1, 3):
        name, outputs = run_program(tmp_path, INPUTS, threads=threads)
        assert name == host_targets()[0].name
        np.testing.assert_array_equal(outputs, end_to_end(Net(int8_model()), INPUTS))


def test_valgrind_finds_nothing(tmp_path):
    require("valgrind")
    link_program(compiled(), tmp_path)
    options = "-q", "--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=all"
    _, outputs = run_program(tmp_path, INPUTS, ["valgrind", "--fair-sched=try", *options])
    check_near_net(outputs)


@pytest.mark.parametrize(
    ("cpu", "expected"), [("cortex-a53", "neon"), ("cortex-a76", "sdot"), ("max", "i8mm")]
)
def test_each_arm_cpu_gets_its_instruction_set(tmp_path, cpu, expected):
    require("qemu-aarch64", TOOLCHAINS["linux-arm64"][0][0])
    link_program(compiled("linux-arm64"), tmp_path, "linux-arm64")
    name, outputs = run_program(tmp_path, INPUTS, ["qemu-aarch64", "-cpu", cpu])
    assert name == expected
    check_near_net(outputs)


@pytest.mark.skipif("WINEPREFIX" not in os.environ, reason="set WINEPREFIX to run it under Wine")
def test_windows(tmp_path):
    link_program(compiled("windows-x86_64"), tmp_path, "windows-x86_64")
    check_near_net(run_program(tmp_path, INPUTS, ["wine"])[1])


def test_an_old_x86_cpu_runs_it_or_is_refused(tmp_path):
    require("qemu-x86_64")
    if compiled().platform != "linux-x86_64":
        pytest.skip("this machine is not x86-64 Linux")
    old = ["qemu-x86_64", "-cpu", "Nehalem"]
    link_program(compiled(), tmp_path)
    name, outputs = run_program(tmp_path, INPUTS, old)
    assert name == "portable"
    check_near_net(outputs)
    link_program(compile_model(int8_model(), SHAPES, instruction_sets=["avx2"]), tmp_path)
    with pytest.raises(subprocess.CalledProcessError, match="exit status 2"):
        run_program(tmp_path, INPUTS, old)


@pytest.mark.parametrize("platform", PLATFORMS.values(), ids=PLATFORMS)
def test_each_platform_exports_only_its_prefix(tmp_path, platform):
    features = {name for target in platform.targets() for name in target.features}
    assert features <= {*ARM_PROBES, *X86_PROBES, *platform.baseline.features}
    require("llvm-nm")
    graph = graph_of(layer("Sigmoid", ["x"], "y"))
    save(compile_model(graph, SHAPES[:1], "own", platform=platform.name), tmp_path)
    listed = subprocess.check_output(["llvm-nm", "-gj", "--defined-only", tmp_path / "net.o"])
    functions = {"create", "run", "destroy", "select_shape", "instruction_set"}
    assert {name.lstrip("_") for name in listed.decode().split()} == {f"own_{f}" for f in functions}


def test_fp16_weights_stay_small_and_shapes_share_them(tmp_path):
    write_ncnn(graph_of(conv("y", "x", 256, 256, 3)), tmp_path / "half.param", fp16=True)
    graph = load_graph(tmp_path / "half.param")
    inputs = [{"x": noise((256, size, size))} for size in (2, 12)]
    shapes = [{"x": each["x"].shape} for each in inputs]
    model = compile_model(graph, shapes, instruction_sets=[current_target().name])
    assert len(model.object_file) < 1.1 * (tmp_path / "half.bin").stat().st_size
    link_program(model, tmp_path)
    np.testing.assert_array_equal(run_program(tmp_path, inputs)[1], end_to_end(Net(graph), inputs))


def test_a_sequence_model_with_several_inputs_and_odd_names(tmp_path):
    odd = 'a"b\\c??/*/é'
    graph = graph_of(
        layer("Embed", ["ids"], "rows", num_output=48, input_dim=99, weight_data_size=48 * 99),
        layer("GRU", ["rows"], "states", num_output=6, weight_data_size=3 * 6 * 48),
        layer("CopyTo", ["states", odd], "patched", woffset=1, hoffset=2),
        layer("MemoryData", [], "fixed", w=3),
    )
    table = graph.producer("rows").weights
    table["weight"] = table["weight"].astype(np.float16).astype(np.float32)
    inputs = [{"ids": np.float32([3, 98, -1, 1e20, np.nan]), odd: noise((2, 3))}]
    shapes = [{name: array.shape for name, array in inputs[0].items()}]
    link_program(compile_model(graph, shapes, instruction_sets=[current_target().name]), tmp_path)
    np.testing.assert_array_equal(run_program(tmp_path, inputs)[1], end_to_end(Net(graph), inputs))


def test_instances_and_models_run_side_by_side(tmp_path):
    other = compile_model(float_model(), SHAPES, "other", instruction_sets=[current_target().name])
    library = load_library(tmp_path, net=compiled(), other=other)

    def use(prefix, graph):
        create, run, destroy = (library[f"{prefix}_{n}"] for n in ("create", "run", "destroy"))
        create.restype = library.net_create.restype
        expected, instance = Net(graph, 1).run(INPUTS[0])["last"], create(2)
        for _ in range(20):
            output = np.zeros_like(expected)
            assert run(instance, pointers(INPUTS[0]["x"]), pointers(output)) == 0
            np.testing.assert_array_equal(output, expected)
        destroy(instance)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(use, ["net", "net", "other"], [int8_model(), int8_model(), float_model()]))


def test_bad_arguments_are_errors(tmp_path):
    library = load_library(tmp_path, net=compiled())
    instance, arrays = library.net_create(-5), pointers(INPUTS[0]["x"])
    assert library.net_run(None, arrays, arrays) == 1
    assert library.net_run(instance, None, arrays) == 1
    assert library.net_run(instance, arrays, (ctypes.c_void_p * 1)()) == 1
    assert [library.net_select_shape(instance, index) for index in (-1, 2, 1)] == [1, 1, 0]
    library.net_destroy(instance)
    library.net_destroy(None)


FAILING = """
#include <errno.h>
#include <stdlib.h>
#include "net.h"
static int left, held;
void *__real_calloc(size_t, size_t);
void __real_free(void *);
int __real_pthread_create(void *, void *, void *, void *), __real_pthread_join(void *, void *);
void *__wrap_calloc(size_t n, size_t size) { return left-- ? held++, __real_calloc(n, size) : 0; }
void __wrap_free(void *block) { held -= block != 0; __real_free(block); }
int __wrap_pthread_create(void *a, void *b, void *c, void *d) {
    return left-- ? held++, __real_pthread_create(a, b, c, d) : EAGAIN;
}
int __wrap_pthread_join(void *a, void *b) { held--; return __real_pthread_join(a, b); }
int main(void) {
    for (int allowed = 0;; allowed++) {
        left = allowed;
        net *model = net_create(3);
        net_destroy(model);
        if (held || model) return held ? 99 : allowed;
    }
}
"""


def test_create_gives_all_back_when_memory_or_threads_run_out(tmp_path):
    if not (shutil.which("cc") and compiled().platform.startswith("linux")):
        pytest.skip("it needs a C compiler and a linker with --wrap")
    save(compiled(), tmp_path)
    (tmp_path / "main.c").write_text(FAILING)
    wraps = [f"-Wl,--wrap={name}" for name in ("calloc", "free", "pthread_create", "pthread_join")]
    subprocess.run(["cc", "main.c", "net.o", "-pthread", *wraps], cwd=tmp_path, check=True)
    # Two blocks and two workers.
    assert subprocess.run([tmp_path / "a.out"]).returncode == 4


def test_a_layer_that_does_not_trace_is_refused_with_the_cut():
    graph = graph_of(
        conv("trunk", "x", 3, 4),
        conv("side", "trunk", 4, 4),
        layer("CumulativeSum", ["trunk"], "sums"),
        layer("ReLU", ["sums"], "after"),
    ).with_splits()
    with pytest.raises(ModelError, match=r"sums \(CumulativeSum\).* --outputs side,trunk, and"):
        compile_model(graph, SHAPES)
    cut = compile_model(graph, SHAPES, outputs=["side", "trunk"], platform="ios-arm64")
    assert '{"trunk", 3, {4, 9, 7}, 252}' in cut.header


@pytest.mark.parametrize("prefix", ["3d", "float", "a;b", "pthread", ""])
def test_a_prefix_must_be_a_name_in_c(prefix):
    with pytest.raises(DataError, match="cannot be a name in C"):
        compile_model(float_model(), SHAPES, prefix)

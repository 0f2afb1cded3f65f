"""Products, convolutions and attention, in each layout that the libraries are handed."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import passlab
from passlab.devices.cuda import cublaslt
from tests.emulator import nvrtc
from tests.support import assert_no_fallback, assert_runs, noise, normal, parse

TOLERANCES = {"fp32": 1e-5, "tf32": 3e-3, "fp16": 3e-3, "bf16": 3e-2}


def graph(inputs, nodes, opset=17, **weights):
    listed = ", ".join(f"float[{shape}] {name}" for name, shape in inputs.items())
    return parse(f"({listed}) => (float[] y) {{ {nodes} }}", opset, **weights)


PRODUCT = "y = MatMul(a, b)"
GRAPHS = {
    "matrices": graph({"a": "5,7", "b": "7,3"}, PRODUCT),
    "vector on the left": graph({"a": "7", "b": "2,7,3"}, PRODUCT),
    "vector on the right": graph({"a": "2,5,7", "b": "7"}, PRODUCT),
    "outer product": graph({"a": "5,1", "b": "1,3"}, PRODUCT),
    "batches": graph({"a": "2,3,5,7", "b": "2,3,7,4"}, PRODUCT),
    "one left for all": graph({"a": "5,7", "b": "6,7,4"}, PRODUCT),
    "crossed broadcasts": graph({"a": "2,1,5,7", "b": "1,3,7,4"}, PRODUCT),
    "heads": graph(
        {"q": "2,5,3,8", "k": "2,6,3,8"},
        "a = Transpose<perm=[0,2,1,3]>(q) b = Transpose<perm=[0,2,3,1]>(k) " + PRODUCT,
    ),
    "slices at odd offsets": graph(
        {"x": "9,11", "b": "6,3"},
        "a = Slice(x, starts, ends) " + PRODUCT,
        starts=np.int64([1, 3]),
        ends=np.int64([6, 9]),
    ),
    "gemm with a matrix": graph(
        {"a": "7,5", "b": "3,7", "c": "5,3"},
        "y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(a, b, c)",
    ),
    "gemm with a row": graph({"a": "5,7", "b": "7,3", "c": "3"}, "y = Gemm(a, b, c)"),
    "conv 1-D": graph(
        {"x": "2,4,19"},
        "y = Conv<strides=[2], dilations=[3], pads=[2,1]>(x, w, b)",
        w=normal(6, 4, 3),
        b=normal(6),
    ),
    "conv grouped": graph(
        {"x": "2,6,7,9", "r": "2,4,4,5"},
        """c = Conv<group=2, strides=[2,2], auto_pad="SAME_LOWER">(x, w, b)
        s = Add(c, r) y = Relu(s)""",
        w=normal(4, 3, 2, 3),
        b=normal(4),
    ),
    "conv of a slice at an odd offset": graph(
        {"z": "2,1,3,3"},
        "x = Slice(z, starts, ends) y = Conv(x, w)",
        starts=np.int64([1]),
        ends=np.int64([2]),
        w=normal(2, 1, 2, 2),
    ),
    "conv depthwise": graph({"x": "1,8,5,5"}, "y = Conv<group=8>(x, w)", w=normal(8, 1, 3, 3)),
    "conv 3-D of computed weights": graph({"x": "1,2,4,5,6", "w": "3,2,2,2,3"}, "y = Conv(x, w)"),
}


@pytest.mark.parametrize(
    ("precision", "level"), [("fp32", "none"), ("tf32", "kernels"), ("fp16", "kernels")]
)
@pytest.mark.parametrize("name", GRAPHS)
def test_library_calls(name, precision, level, cuda):
    model, options = GRAPHS[name], {"precision": precision, "optimize": level}
    program = assert_runs(model, noise(model), cuda, TOLERANCES[precision], **options)
    assert_no_fallback(program)
    assert ("cudnn" if "conv" in name else "cublaslt") in set(program.steps.implementation)


def attention(queries=37, keys=70, size=16, width=None, groups=4, mask=None, **attributes):
    inputs = {"q": f"2,4,{queries},{size}", "k": f"2,{groups},{keys},{size}"}
    inputs["v"] = f"2,{groups},{keys},{width or size}"
    listed = ", ".join(f"{name}={value}" for name, value in attributes.items())
    call = f"y = Attention{f'<{listed}>' if listed else ''}"
    if mask is None:
        return graph(inputs, f"{call}(q, k, v)", 23)
    # ONNX Runtime wants a mask that has a row for each query.
    nodes = f"rows = Expand(mask, shape) {call}(q, k, v, rows)"
    return graph(inputs, nodes, 23, mask=mask, shape=np.int64([queries, keys]))


PADDING = np.where(np.arange(70) < np.reshape([70, 20], (2, 1, 1, 1)), 0, np.finfo("f").min)
ATTENTIONS = {  # With whether cuDNN takes it in 16 bits.
    "plain": (attention(), True),
    "causal and grouped": (attention(70, 70, groups=2, is_causal=1, scale=0.3), True),
    "padded": (attention(mask=PADDING.astype("f")), True),
    "a mask for each head": (attention(mask=normal(4, 37, 70)), True),
    "one query": (attention(queries=1, groups=1), True),
    "a boolean mask": (attention(mask=normal(37, 70) > -0.5), False),
    "odd sizes": (attention(5, 3, size=7, width=41), False),
    "large heads": (attention(3, 33, size=250), False),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_one_launch(name, precision, cuda):
    model, suits_cudnn = ATTENTIONS[name]
    program = assert_runs(model, noise(model), cuda, TOLERANCES[precision], precision=precision)
    (how,) = program.steps[program.steps.operators == "Attention"].implementation
    assert how == ("cudnn-attention" if suits_cudnn and precision != "fp32" else "fused-attention")
    assert_no_fallback(program)


def test_attention_with_many_rows_for_each_warp(cuda):
    model = attention(queries=1100, keys=40, size=8)
    (source,) = assert_runs(model, noise(model), cuda, 1e-5).kernels.values()
    assert "ROWS = 8" in source


def _kernels_of_whole_models():
    sources = {}
    models = [passlab.datasets.load(f"tiny_{name}") for name in ("cnn", "encoder", "decoder")]
    shapes = [(2000, 64, 64), (2000, 64, 128), (600, 64, 192), (3, 33, 250)]
    for model in (*models, *(attention(*shape) for shape in shapes)):
        for precision in ("fp32", "bf16") if model in models else ("fp32",):
            sources |= passlab.compile(model, dry_run=True, precision=precision).kernels
    odd = ATTENTIONS["odd sizes"][0]
    return sources | passlab.compile(odd, dry_run=True, precision="fp16").kernels


def test_the_kernels_of_whole_models_compile_without_spills():
    sources = _kernels_of_whole_models()
    nvrtc.assert_compiles_without_spills(sources)
    alone = next(text for text in reversed(sources.values()) if "__half" in text)
    assert "0 bytes spill stores" in nvrtc.nvrtc_log(alone, "sm_90")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_the_kernels_of_whole_models_compile_with_nvcc(tmp_path):
    nvrtc.assert_compiles_with_nvcc(_kernels_of_whole_models(), tmp_path)


def test_our_enumeration_values_are_those_of_the_headers():
    pathfinder = pytest.importorskip("cuda.pathfinder")
    folders = {pathfinder.find_nvidia_header_directory(name) for name in ("cublas", "cudart")}
    names = ("cublasLt.h", "cublas_api.h", "library_types.h")
    paths = [Path(folder, name) for folder in folders if folder for name in names]
    text = "".join(path.read_text() for path in paths if path.exists())
    if "CUBLASLT_EPILOGUE" not in text:
        pytest.skip("the headers of cuBLASLt are not installed")
    values = {name: int(number) for name, number in re.findall(r"(\w+) *= *(\d+)\b", text)}
    prefixes = {"COMPUTE": "CUBLAS", "DESC": "CUBLASLT_MATMUL", "LAYOUT": "CUBLASLT_MATRIX"}
    prefixes |= {"PREF": "CUBLASLT_MATMUL", "REDUCTION": "CUBLASLT", "EPILOGUE": "CUBLASLT"}
    ours = {
        f"{prefixes[name.split('_')[0]]}_{name}": value
        for name, value in vars(cublaslt).items()
        if name.split("_")[0] in prefixes
    }
    suffixes = {
        "float32": "32F",
        "float16": "16F",
        "bfloat16": "16BF",
        "int8": "8I",
        "int32": "32I",
    }
    ours |= {f"CUDA_R_{suffixes[dtype.name]}": code for dtype, code in cublaslt.DATA_TYPES.items()}
    assert len(ours) > 20 and ours == {name: values[name] for name in ours}

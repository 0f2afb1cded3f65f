"""What benchmarks/gpu.py measures.

Every variant gets inputs that are already on the device, and is timed by the wall clock over whole
calls, each of which waits for its result.
"""

import copy
import functools
import importlib.util
import time

import numpy as np
import onnx.parser
import torch
import transformers

import passlab
from passlab.checks.agreement import relative_error
from passlab.datasets.export import export, seeded
from passlab.experiments import timing

LENGTH = 128
TORCH_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
SMOLLM2 = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
SMOLLM2 |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
ARCHITECTURES = {
    "bert": (transformers.BertConfig, "encoder", {}),
    "vit": (transformers.ViTConfig, "image", {"num_labels": 1000}),
    "distilgpt2": (transformers.GPT2Config, "decoder", {"n_layer": 6}),
    "smollm2": (transformers.LlamaConfig, "decoder", SMOLLM2 | {"tie_word_embeddings": True}),
    "resnet50": (transformers.ResNetConfig, "image", {"num_labels": 1000}),
}
_TINY = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 3, "vocab_size": 1027}
SMALL = {
    "bert": _TINY | {"intermediate_size": 72},
    "vit": _TINY | {"intermediate_size": 72, "image_size": 48},
    "distilgpt2": {"n_layer": 1, "n_embd": 48, "n_head": 3, "vocab_size": 1027},
    "smollm2": _TINY | {"intermediate_size": 72, "num_key_value_heads": 1},
    "resnet50": {"depths": [1, 1], "hidden_sizes": [16, 24], "embedding_size": 8, "image_size": 37},
}
MEMORY_BOUND = {
    "bias and GELU": "a = Add(x, row) y = Gelu(a)",
    "gated activation": "s = Sigmoid(x) a = Mul(x, s) y = Mul(a, z)",
    "residual and LayerNorm": "a = Add(x, z) y = LayerNormalization(a, row, row)",
    "softmax": "y = Softmax(x)",
}


def device_name():
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU (smoke test)"


def architecture(name, small):
    """The module with PyTorch's fused attention, and the same one as it is exported."""
    config, task, settings = ARCHITECTURES[name]
    settings = settings | SMALL[name] if small else settings
    fused = "eager" if name == "resnet50" else "sdpa"
    return seeded(config(**settings), task, fused), seeded(config(**settings), task)


def _waiting(call, smoke):
    def run():
        with torch.inference_mode():
            result = call()
        if not smoke:
            torch.cuda.synchronize()
        return result

    return run


def _timed(call):
    start = time.perf_counter()
    result = call()
    return result, time.perf_counter() - start


def _as_numpy(x):
    return torch.from_dlpack(x).float().cpu().numpy()


def _for_passlab(tensor):
    return importlib.import_module("cupy").from_dlpack(tensor) if tensor.is_cuda else tensor.numpy()


def _onnxruntime_variants(path, feeds, precision):
    """Its CUDA and TensorRT providers, where they are installed."""
    if not importlib.util.find_spec("onnxruntime") or precision == "bf16":
        return
    ort = importlib.import_module("onnxruntime")
    providers = {
        "onnxruntime": ("CUDAExecutionProvider", {"use_tf32": int(precision != "fp32")}),
        "tensorrt": ("TensorrtExecutionProvider", {"trt_fp16_enable": precision == "fp16"}),
    }
    for name, provider in providers.items():
        if provider[0] in ort.get_available_providers():
            source = path
            if name == "onnxruntime" and precision == "fp16":
                source = path.with_name("half.onnx")
                passlab.passes.to_float16.run(path).save(source)
            session = ort.InferenceSession(source, providers=[provider])
            binding = session.io_binding()
            for key, tensor in feeds.items():
                there = ort.OrtValue.ortvalue_from_numpy(tensor.cpu().numpy(), "cuda")
                binding.bind_ortvalue_input(key, there)
            binding.bind_output(session.get_outputs()[0].name, "cuda")
            yield name, functools.partial(session.run_with_iobinding, binding)


def _medians(calls, seconds):
    watches = [timing.wall_clock(call) for call in calls.values()]
    estimate = timing.measure([*watches, watches[0]], seconds)
    return dict(zip(calls, map(float, estimate.median_ms), strict=False))


def _allow_tf32(allowed):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def model(name, precision, smoke, folder):
    device, dtype = "cpu" if smoke else "cuda", TORCH_TYPES.get(precision, torch.float32)
    exact, exported = architecture(name, smoke)
    path = folder / "model.onnx"
    export(exported, "torchscript", path)
    module = copy.deepcopy(exact.to(device)).to(dtype)
    if name == "resnet50":
        module = module.to(memory_format=torch.channels_last)
    torch.backends.cudnn.benchmark = True
    compiled = torch.compile(module, mode="reduce-overhead", dynamic=False)
    if smoke:  # Inductor would spend minutes in a C++ compiler.
        compiled = torch.compile(module, backend="eager", dynamic=False)

    def passlab_call(feeds):
        arrays = {key: _for_passlab(tensor) for key, tensor in feeds.items()}
        program = passlab.compile(path, device=device, precision=precision)
        call = _waiting(lambda: program(arrays)[exact.output_name], smoke)
        call()
        return call, program

    contests = []
    for batch in (1, 3) if smoke else (1, 32):
        tensors = [x.to(device) for x in exact.example(batch, 13 if smoke else LENGTH)]
        feeds = dict(zip(exact.input_names, tensors, strict=True))
        cast = [x.to(dtype) if x.is_floating_point() else x for x in tensors]
        _allow_tf32(False)
        want = _as_numpy(_waiting(functools.partial(exact, *tensors), smoke)())
        _allow_tf32(precision == "tf32")
        (ours, program), our_seconds = _timed(functools.partial(passlab_call, feeds))
        calls = {"passlab": ours, "eager": _waiting(functools.partial(module, *cast), smoke)}
        calls["compile"] = _waiting(functools.partial(compiled, *cast), smoke)
        _, their_seconds = _timed(calls["compile"])
        facts = {"batch": batch, "launches": len(program.steps)}
        facts["fallbacks"] = int((program.steps.note != "").sum())
        facts["error"] = relative_error(_as_numpy(ours()), want)
        facts["torch_error"] = relative_error(_as_numpy(calls["eager"]()), want)
        if batch == 1:
            facts |= {"first_result_s": our_seconds, "sooner": their_seconds / our_seconds}
        calls |= dict(_onnxruntime_variants(path, feeds, precision))
        contests.append((calls, facts))
    yield None
    for calls, facts in contests:
        times = _medians(calls, 0.1 if smoke else 1)
        ratios = {
            f"over_{key}": ms / times["passlab"] for key, ms in times.items() if key != "passlab"
        }
        yield {"kind": "speed", **facts, "ms": times["passlab"], **ratios}


def _elementwise_model(nodes, rows):
    shape = f"float16[{rows},1024]"
    inputs = ", ".join([f"{shape} x", *[f"{shape} z"] * ("z)" in nodes)])
    text = f'<ir_version: 10, opset_import: ["": 20]> g ({inputs}) => ({shape} y) {{ {nodes} }}'
    proto = onnx.parser.parse_model(text)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1024, np.float16), "row"))
    return passlab.load(proto)


def kernels(name, precision, smoke, folder):
    """Generated kernels on large tensors against a plain copy, and the cost of a call."""
    device, rows = ("cpu", 64) if smoke else ("cuda", 1 << 17)
    x = torch.randn(rows, 1024, device=device, dtype=torch.float16)
    y, watches = torch.empty_like(x), {}
    for title, nodes in MEMORY_BOUND.items():
        source = _elementwise_model(nodes, rows)
        program = passlab.compile(source, device=device)
        watch = program.stopwatch(dict.fromkeys(source.inputs, _for_passlab(x)))
        watches[title] = watch, program.steps.bytes.sum()
    small = passlab.compile(_elementwise_model("y = Relu(x)", 1), device=device)
    feeds = {"x": np.ones((1, 1024), np.float16)}
    replay = small.stopwatch(feeds)
    yield None
    copies = _waiting(lambda: [y.copy_(x) for _ in range(20)], smoke)
    copy_rate = 20 * 2 * x.nbytes / min(timing.wall_clock(copies)(1) for _ in range(5))
    for title, (watch, nbytes) in watches.items():
        share = float(nbytes / min(watch(20) for _ in range(5)) / copy_rate)
        yield {"kind": "bandwidth", "kernel": title, "of_copy": share, "copy_GB_s": copy_rate / 1e6}
    call = min(timing.wall_clock(lambda: small(feeds))(200) for _ in range(5))
    yield {"kind": "overhead", "call_us": call * 1e3, "graph_us": replay(200) * 1e3}

"""Turns a `transformers` model into ONNX with either of PyTorch's exporters."""

from __future__ import annotations

import os
import warnings
from typing import Any, Literal

import onnx_ir as ir
import torch
import transformers

Task = Literal["image", "encoder", "decoder"]
Exporter = Literal["torchscript", "dynamo"]

_AUTO_CLASSES: dict[Task, Any] = {
    "image": transformers.AutoModelForImageClassification,
    "encoder": transformers.AutoModel,
    "decoder": transformers.AutoModelForCausalLM,
}


class TensorsOnly(torch.nn.Module):
    """Gives a `transformers` model positional inputs and one tensor as its result."""

    def __init__(self, model: Any, task: Task) -> None:
        super().__init__()
        self.model = model
        self.task = task
        self.input_names = ["pixel_values"] if task == "image" else ["input_ids", "attention_mask"]
        self.output_name = "last_hidden_state" if task == "encoder" else "logits"
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> Any:
        options = {"use_cache": False} if self.task == "decoder" else {}
        named = dict(zip(self.input_names, tensors, strict=True))
        return self.model(**named, **options)[self.output_name]

    def example(self, batch: int, length: int) -> tuple[torch.Tensor, ...]:
        """Seeded inputs. `length` counts tokens; images have the size that the model asks for."""
        generator = torch.Generator().manual_seed(0)
        if self.task == "image":
            side = getattr(self.model.config, "image_size", 224)
            return (torch.randn(batch, 3, side, side, generator=generator),)
        ids = torch.randint(self.model.config.vocab_size, (batch, length), generator=generator)
        mask = torch.ones_like(ids)
        mask[-1, length - length // 4 :] = 0  # Padding keeps a tracer from dropping the mask.
        return ids, mask


def pretrained(repository: str, revision: str, task: Task) -> TensorsOnly:
    model = _AUTO_CLASSES[task].from_pretrained(
        repository, revision=revision, attn_implementation="eager", dtype=torch.float32
    )
    return TensorsOnly(model, task)


def seeded(config: Any, task: Task, attention: str = "eager") -> TensorsOnly:
    """Builds a model from its configuration, with the same random weights every time."""
    torch.manual_seed(0)
    model = _AUTO_CLASSES[task].from_config(config, attn_implementation=attention)
    # Fresh biases and norm statistics are all 0 or 1, which would hide mistakes in folding them.
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and name.endswith(("weight", "bias", "running_mean", "running_var")):
            tensor += 0.1 * torch.randn_like(tensor)
    return TensorsOnly(model, task)


def export(module: TensorsOnly, exporter: Exporter, path: str | os.PathLike[str]) -> None:
    """Writes the graph as the exporter makes it, with its own optimizations switched off."""
    dynamic = {0: "batch"} if module.task == "image" else {0: "batch", 1: "length"}
    names: dict[str, Any] = {
        "input_names": module.input_names,
        "output_names": [module.output_name],
    }
    example = module.example(batch=2, length=16)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        if exporter == "torchscript":
            axes = dict.fromkeys([*module.input_names, module.output_name], dynamic)
            torch.onnx.export(
                module,
                example,
                os.fspath(path),
                dynamo=False,
                opset_version=17,
                do_constant_folding=False,
                dynamic_axes=axes,
                **names,
            )
            return
        shapes = (tuple(dynamic for _ in example),)
        program: Any = torch.onnx.export(
            module, example, dynamic_shapes=shapes, optimize=False, verbose=False, **names
        )
    for node in program.model.graph.all_nodes():
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)  # It holds local paths.
    ir.save(program.model, path)

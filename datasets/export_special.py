"""Rebuilds the channels-last, quantized and control-flow models that ship with passlab.

Needs the `export` and `lab` extras.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from onnxruntime import quantization
from torch import nn

FOLDER = Path(__file__).parents[1] / "passlab" / "datasets" / "bundled"


class ChannelsLast(nn.Sequential):
    """Layers between two Transposes, which is how converters bring a Keras layer to ONNX."""

    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Block(nn.Module):
    """MobileNet's inverted residual, with squeeze and excitation."""

    def __init__(self, channels, wide):
        super().__init__()
        self.expand = ChannelsLast(nn.Conv2d(channels, wide, 1))
        self.depthwise = ChannelsLast(nn.Conv2d(wide, wide, 3, padding=1, groups=wide))
        self.excite = ChannelsLast(nn.Conv2d(wide, wide, 1))
        self.project = ChannelsLast(nn.Conv2d(wide, channels, 1))
        self.scale = nn.Parameter(1 + 0.1 * torch.randn(channels))

    def forward(self, x):
        y = self.depthwise(self.expand(x).relu()).relu()
        y = y * self.excite(y.mean((1, 2), keepdim=True)).sigmoid()
        return x + self.project(y) * self.scale


class MobileNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = ChannelsLast(nn.Conv2d(3, 16, 3, stride=2, padding=1))
        self.first, self.second = Block(16, 48), Block(16, 48)
        self.pool = ChannelsLast(nn.MaxPool2d(2))
        self.classifier = nn.Linear(16, 10)

    def forward(self, x):
        x = self.second(self.pool(self.first(self.stem(x).relu())))
        return self.classifier(x.mean((1, 2)))


class Recurrent(nn.Module):
    """A loop over the sequence, and then a branch on the data."""

    def __init__(self):
        super().__init__()
        self.read, self.mix = nn.Linear(16, 32), nn.Linear(32, 32)
        self.warm, self.cold = nn.Linear(32, 10), nn.Linear(32, 10)

    def forward(self, x):
        state = torch.zeros(x.size(0), 32)
        for step in range(x.size(1)):
            state = torch.tanh(self.read(x[:, step]) + self.mix(state))
        return self.warm(state.relu()) if bool(x.sum() > 0) else self.cold(state)


def export(module, example, name, input_name, axes):
    torch.onnx.export(
        module.eval(),
        (example,),
        FOLDER / f"{name}.onnx",
        dynamo=False,
        opset_version=17,
        do_constant_folding=False,
        input_names=[input_name],
        output_names=["logits"],
        dynamic_axes={input_name: axes, "logits": {0: "batch"}},
    )


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        images = np.random.default_rng(0).normal(size=(8, 2, 3, 64, 64)).astype(np.float32)
        self.batches = ({"pixel_values": batch} for batch in images)

    def get_next(self):
        return next(self.batches, None)


def quantize():
    with tempfile.TemporaryDirectory() as folder:
        folded = Path(folder, "folded.onnx")
        quantization.quant_pre_process(FOLDER / "tiny_cnn.onnx", folded, skip_symbolic_shape=True)
        target = FOLDER / "tiny_quantized.onnx"
        quantization.quantize_static(folded, target, Calibration(), per_channel=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    export(MobileNet(), torch.randn(2, 64, 64, 3), "tiny_channels_last", "image", {0: "batch"})
    recurrent, axes = torch.jit.script(Recurrent()), {0: "batch", 1: "length"}
    export(recurrent, torch.randn(2, 5, 16), "tiny_control_flow", "sequence", axes)
    quantize()

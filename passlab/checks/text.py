"""Small models, written in ONNX's text format without its header."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import onnx

from passlab.graph.loading import explaining, parse_text
from passlab.graph.model import Model, load
from passlab.graph.shapes import Facts, annotate

DEFAULT_OPSET = 20


def parse(text: str, opset: int = DEFAULT_OPSET, **weights: Any) -> Model:
    """A model from text such as `(float[n,4] x) => (y) { y = Add(x, w) }`.

    `weights` become initializers. Outputs without a type get the one that they turn out to have.
    """
    if text.lstrip().startswith("("):
        text = f"example {text}"
    if not text.lstrip().startswith("<"):
        domains = dict.fromkeys(re.findall(r"=\s*([\w.]+)\.\w+\s*[<(]", text))
        imports = "".join(f', "{domain}": 1' for domain in domains)
        text = f'<ir_version: 10, opset_import: ["": {opset}{imports}]> {text}'
    with explaining("the given text"):
        proto = parse_text(text)
    for name, weight in weights.items():
        array = np.asarray(weight)
        if array.dtype == np.float64 and not isinstance(weight, np.ndarray | np.generic):
            array = array.astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    model = load(proto)
    facts = Facts(model.ir)
    for value in model.ir.graph.outputs:
        if value.type is None:
            annotate(value, facts[value])
    return model


def is_text(source: Any) -> bool:
    return isinstance(source, str) and "=>" in source


def as_model(source: Any, opset: int = DEFAULT_OPSET) -> Model:
    """Takes text, or anything that `load` takes."""
    return parse(source, opset) if is_text(source) else load(source)

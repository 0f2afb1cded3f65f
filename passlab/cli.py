"""The `passlab` command: thin wrappers over the functions of the same names."""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Sequence
from typing import Any

import passlab

_MODEL_HELP = "an .onnx or .onnxtxt file, or dataset:NAME for a model of the catalog"


def _model(argument: str) -> Any:
    name = argument.removeprefix("dataset:")
    return passlab.load(argument) if name == argument else passlab.datasets.load(name)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, equals, sizes = text.rpartition("=")
    if not equals or not all(size.strip().isdecimal() for size in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=1,3,224,224")
    return name, tuple(map(int, sizes.split(",")))


def _optimize(arguments: argparse.Namespace) -> int:
    run = passlab.optimize(
        _model(arguments.model),
        opset=arguments.opset,
        shapes=dict(arguments.shape),
        outputs=arguments.keep,
        verify=arguments.verify,
    )
    run.save(arguments.output)
    print(f"{run}\nSaved {arguments.output}")
    return 0


def _compare(arguments: argparse.Namespace) -> int:
    variants = {name: _model(name) for name in arguments.models}
    if len(variants) == 1:
        (model,) = variants.values()
        run = passlab.optimize(model)
        variants = {"exported": model, "optimized": run}
        if arguments.device != "onnxruntime":
            variants["compiled"] = passlab.compile(run, device=arguments.device)
        print(run)
    comparison = passlab.compare(variants, device=arguments.device)
    print(comparison)
    return 0 if comparison.frame.agrees.all() else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="passlab", description="Optimize and compare ONNX models."
    )
    parser.add_argument("--version", action="version", version=passlab.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    optimize = commands.add_parser("optimize", help="run the default pipeline and save the result")
    optimize.set_defaults(command=_optimize)
    optimize.add_argument("model", help=_MODEL_HELP)
    optimize.add_argument("-o", "--output", required=True, help="the file to write")
    optimize.add_argument("--verify", action="store_true", help="check the result before saving")
    optimize.add_argument("--opset", type=int, help="convert to this opset")
    optimize.add_argument(
        "--shape", type=_shape, action="append", default=[], metavar="NAME=1,3", help="pin an input"
    )
    optimize.add_argument("--keep", action="append", metavar="NAME", help="keep only these outputs")

    compare = commands.add_parser("compare", help="time models against the first of them")
    compare.set_defaults(command=_compare)
    compare.add_argument(
        "models", nargs="+", help=f"{_MODEL_HELP}. One alone meets its optimized and compiled forms"
    )
    compare.add_argument("--device", default="auto", help="auto, cpu, cuda or onnxruntime")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # Our own message follows its warnings.
    try:
        return int(arguments.command(arguments))
    except passlab.PasslabError as error:
        print(f"passlab: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130

"""The `passlab` command: thin wrappers over the functions of the same names."""

from __future__ import annotations

import argparse
import atexit
import gc
import logging
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import passlab
from passlab.core.collector import collector_paused

_MODEL_HELP = "an .onnx or .onnxtxt file, or dataset:NAME for a model of the catalog"


def _source(argument: str) -> Any:
    from passlab.datasets.sources import resolved

    return resolved(argument)


def _model(argument: str) -> Any:
    return passlab.load(_source(argument))


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, equals, sizes = text.rpartition("=")
    if not equals or not all(size.strip().isdecimal() for size in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=1,3,224,224")
    return name, tuple(map(int, sizes.split(",")))


def _optimize(arguments: argparse.Namespace) -> int:
    run = passlab.optimize(
        _source(arguments.model),
        opset=arguments.opset,
        shapes=dict(arguments.shape),
        outputs=arguments.keep,
        verify=arguments.verify,
    )
    run.save(arguments.output)
    print(f"{run}\nSaved {arguments.output}")
    return 0


def _compare(arguments: argparse.Namespace) -> int:
    names, variants = arguments.models, {}
    for position, name in enumerate(names, 1):
        variants[f"{name} ({position})" if name in variants else name] = _model(name)
    if len(variants) == 1:
        (model,) = variants.values()
        run = passlab.optimize(model)
        variants = {"exported": model, "optimized": run}
        if arguments.device != "onnxruntime":
            variants["compiled"] = passlab.compile(run, device=arguments.device)
        print(run)
    comparison = passlab.compare(variants, device=arguments.device, **_measuring(arguments))
    print(comparison)
    return 0 if comparison.frame.agrees.all() else 1


def _measuring(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {"shapes": dict(arguments.shape), "optimize": arguments.optimize}
    options["seconds"] = arguments.seconds
    return {name: value for name, value in options.items() if value not in (None, {})}


def _report(arguments: argparse.Namespace) -> int:
    models, output, options = arguments.models, arguments.output, _measuring(arguments)
    if arguments.rerun is None:
        if not models or output is None:
            arguments.error("give MODEL and -o DIR, or --rerun MANIFEST")
        made = passlab.report(models, output, device=arguments.device or "auto", **options)
        print(made)
        return 0 if made.frame.agrees.all() else 1
    if options:
        arguments.error("a rerun takes its shapes, level and time budget from the manifest")
    options = {"allow_code": arguments.allow_code, "device": arguments.device}
    outcome = passlab.rerun(arguments.rerun, output, models=models or None, **options)
    print(outcome)
    return 0 if outcome else 1


def _inspect(arguments: argparse.Namespace) -> int:
    model = _model(arguments.model)
    costs = passlab.cost(model, shapes=dict(arguments.shape))
    if arguments.output:
        passlab.view(model).save(arguments.output)
    counts = costs.op_type.value_counts()
    listed = ", ".join(f"{count:,}\xa0{operator}" for operator, count in counts.items())
    flops, unknown = costs.flops.dropna().sum(), costs.flops.isna().sum()
    print(model)
    print(f"Parameters: {costs.parameters.sum():,}")
    print(f"FLOPs: {int(flops):,}" if hasattr(flops, "__int__") else f"FLOPs: {flops}", end="")
    print(f", and unknown in {unknown:,} nodes" if unknown else "")
    lines = textwrap.fill(f"Operators: {listed or 'none'}", 100, subsequent_indent="  ")
    print(lines.replace("\xa0", " "))  # It only kept each count with its operator.
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    verdict = passlab.verify(_model(arguments.first), _model(arguments.second))
    print(verdict)
    return 0 if verdict else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="passlab", description="Optimize, check and measure ONNX models."
    )
    parser.add_argument("--version", action="version", version=passlab.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[..., int], summary: str, shapes: bool = True) -> Any:
        """Adds a command, and returns the function that adds its arguments."""
        own = commands.add_parser(function.__name__[1:], help=summary, description=summary)
        own.set_defaults(command=function, error=own.error)
        if shapes:
            repeated: dict[str, Any] = {"action": "append", "default": [], "metavar": "NAME=1,3"}
            own.add_argument("--shape", type=_shape, help="an input's shape", **repeated)
        return own.add_argument

    def measuring(add: Any, device: str | None) -> None:
        add("--device", default=device, help="auto (the default), cpu, cuda or onnxruntime")
        add("--optimize", metavar="LEVEL", help="build at none (the default), kernels or full")
        add("--seconds", type=float, help="the time budget for each comparison")

    add = command(_optimize, "run the default pipeline and save the result")
    add("model", help=_MODEL_HELP)
    add("-o", "--output", required=True, help="the file to write")
    add("--verify", action="store_true", help="check the result before saving")
    add("--opset", type=int, help="convert to this opset")
    add("--keep", action="append", metavar="NAME", help="keep only these outputs")

    add = command(_inspect, "describe a model, and draw it")
    add("model", help=_MODEL_HELP)
    add("-o", "--output", help="an .html explorer or an .svg picture to write")

    add = command(_verify, "check that two models give the same results", shapes=False)
    add("first", help=_MODEL_HELP)
    add("second", help="likewise")

    add = command(_compare, "time models against the first of them")
    add("models", nargs="+", help=f"{_MODEL_HELP}. One alone meets its optimized forms")
    measuring(add, "auto")

    add = command(_report, "write a report that others can rerun, or rerun one")
    add("models", nargs="*", help=_MODEL_HELP)
    add("-o", "--output", metavar="DIR", help="the folder to write")
    add("--rerun", metavar="MANIFEST", help="repeat a report, and say what differs")
    add("--allow-code", action="store_true", help="run the passes whose source the manifest holds")
    measuring(add, None)
    return parser


def _spare_the_collector() -> None:
    """It would walk all that is imported many times over, and all that is left at the exit."""
    with collector_paused():
        passlab.load  # noqa: B018  This imports onnx.
        gc.freeze()
    atexit.register(gc.freeze)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if argv is None:  # The process is ours.
        _spare_the_collector()
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # Our own message follows its warnings.
    try:
        return int(arguments.command(arguments))
    except passlab.PasslabError as error:
        print(f"passlab: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("passlab: There is not enough memory.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130

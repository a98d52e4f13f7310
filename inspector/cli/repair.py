"""Find the cheapest change that makes a .pt2, .onnx or .tflite file right on a target, and print its code."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from inspector.cli import deployment, options
from inspector.exceptions import InspectorError, warn
from inspector.render.exports import FORMATS, export


def configure(parser: ArgumentParser) -> None:
    deployment.add_arguments(parser)
    parser.add_argument("--check-inputs", metavar="FILE", help="inputs that the search does not see, for the figure")
    parser.add_argument(
        "--float-model", metavar="FILE", type=Path, help="that a quantized or float16 file was made from"
    )
    parser.add_argument("--goal", metavar="ERROR", type=float, help="the relative error to get under")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="write the repaired .onnx file there")
    parser.add_argument(
        "--format", choices=("table", *FORMATS), default="table", type=str.lower, help="the others give the trials"
    )


def run(arguments: Namespace) -> int:
    from inspector.render.repair import NOTHING_TO_REPAIR, REPAIRED
    from inspector.repairing.repair import repair

    if arguments.output and arguments.model.suffix.lower() != ".onnx":
        raise InspectorError("--output is for an .onnx file; for other models, paste the code that is printed")
    model, target = deployment.model_and_target(arguments)
    repaired = repair(
        model,
        deployment.inputs_of(model, arguments.inputs),
        on=target,
        goal=arguments.goal,
        check_inputs=arguments.check_inputs and deployment.inputs_of(model, arguments.check_inputs),
        float_model=arguments.float_model,
        **deployment.limits(arguments),
    )
    print(repaired, file=sys.stdout if arguments.format == "table" else sys.stderr)
    if arguments.format != "table":
        print(export(repaired.trials, arguments.format))
    if arguments.output and repaired.code:
        repaired.save(arguments.output)
    elif arguments.output:
        warn(f"{arguments.output}: was not written, since nothing was changed")
    return options.OK if repaired.verdict in (REPAIRED, NOTHING_TO_REPAIR) else options.FINDING

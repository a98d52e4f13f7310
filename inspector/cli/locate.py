"""Run a .pt2, .onnx or .tflite file on a target, and find the layer that goes wrong. No code in the file is run."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from inspector.cli import deployment, diagnose, options


def configure(parser: ArgumentParser) -> None:
    deployment.add_arguments(parser)
    parser.add_argument("-o", "--output", metavar="FOLDER", type=Path, help="keep the captures there")
    options.add_policy(parser)
    diagnose.add_output(parser)


def run(arguments: Namespace) -> int:
    from inspector.locating.locate import located

    policy, (model, target) = options.policy(arguments), deployment.model_and_target(arguments)
    inputs = deployment.inputs_of(model, arguments.inputs)
    findings, _ = located(model, inputs, target, arguments.output, **deployment.limits(arguments), **policy)
    return diagnose.finish(arguments, findings, [str(arguments.model), arguments.inputs])

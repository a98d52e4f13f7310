"""Compare each operator's output on the device with the graph replayed on torch."""

from argparse import ArgumentParser, Namespace

from inspector.cli import options
from inspector.dump import session_of
from inspector.exceptions import InspectorError
from inspector.numerics.names import COMPARED
from inspector.render.errors import errors_text, outputs_text
from inspector.render.exports import export

_ORDERS = (*options.ERROR_COLUMNS, "instruction")


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_run(parser)
    parser.add_argument(
        "--sort", choices=_ORDERS, default="rel_l2", metavar="COLUMN", help=f"of the table: {', '.join(_ORDERS)}"
    )
    parser.add_argument(
        "--outputs", action="store_true", help="compare the model's outputs, with the bundled test case if there is one"
    )
    options.add_reference(parser)
    options.add_policy(parser)
    options.add_table(parser)


def run(arguments: Namespace) -> int:
    if arguments.outputs and (arguments.allowed or arguments.precision):
        raise InspectorError("--allowed and --precision judge operators, not the model's outputs; leave out --outputs")
    dump = options.open_dump(arguments)
    if arguments.outputs:
        frame = dump.output_errors(arguments.run, **options.reference(arguments))
    else:
        frame = dump.errors(arguments.run, **options.reference(arguments), **options.policy(arguments))
    if arguments.format != "table":
        print(export(frame, arguments.format))
    elif arguments.outputs:
        print(outputs_text(frame, arguments.top))
    else:
        is_float = arguments.reference == "float" if arguments.reference else arguments.float_model
        against = "the float model" if is_float else "reference"
        recording = session_of(dump).recording
        print(errors_text(frame, recording.words, arguments.sort, arguments.top, against))
        if recording.run_count > 1:
            print(f"\nThis is one of {recording.run_count:,} runs. --run chooses another, and diagnose checks all.")
    return options.OK if (frame["status"] == COMPARED).any() else options.INCONCLUSIVE

"""Rank the quantizers by what they cost in accuracy, and suggest layers to keep in float."""

from argparse import ArgumentParser, Namespace

from inspector.cli import options
from inspector.exceptions import InspectorError
from inspector.render.exports import export
from inspector.render.quantization import quantization_text


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_float_model(parser)
    parser.add_argument("--by", choices=("quantizer", "layer", "module"), default="quantizer", help="what a row is")
    fix = parser.add_argument_group("trying a fix", "With --target or --layers, --format gives the suggested layers.")
    fix.add_argument("--keep-float", metavar="A,B", action="append", default=[], help="predict with these in float")
    fix.add_argument("--target", metavar="ERROR", type=float, help="suggest the fewest layers that reach this error")
    fix.add_argument("--layers", metavar="N", type=options.count, help="suggest at most so many (default: 6)")
    options.add_table(parser, top=12)


def run(arguments: Namespace) -> int:
    kept = [name.strip() for names in arguments.keep_float for name in names.split(",") if name.strip()]
    asks_suggestion = arguments.target is not None or arguments.layers is not None
    if kept and asks_suggestion:
        raise InspectorError("--keep-float tries your layers, and --target and --layers look for some; give one kind")
    dump, given = options.open_dump(arguments), {"float_model": arguments.float_model}
    frame = dump.quantization(by=arguments.by, keep_float=kept, **given)
    suggestion = None
    if asks_suggestion or (arguments.format == "table" and not kept):
        suggestion = dump.suggest_float(target=arguments.target, layers=arguments.layers, **given)
    if arguments.format == "table":
        print(quantization_text(frame, suggestion, kept, arguments.top))
    else:
        print(export(frame if suggestion is None else suggestion, arguments.format))
    return options.OK

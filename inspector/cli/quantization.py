"""Rank the quantizers by what they cost in accuracy, and suggest changes to the recipe. Of float16, the headroom."""

from argparse import ArgumentParser, Namespace

from inspector.cli import options, values
from inspector.dump import session_of
from inspector.exceptions import InspectorError
from inspector.render.exports import export
from inspector.render.quantization import changes_card, headroom_card, quantization_text
from inspector.render.text import card_text


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_float_model(parser)
    parser.add_argument("--by", choices=("quantizer", "layer", "module"), default="quantizer", help="what a row is")
    fix = parser.add_argument_group("trying a fix", "With --target or --layers, --format gives the suggested layers.")
    fix.add_argument("--keep-float", metavar="A,B", action="append", default=[], help="predict with these in float")
    fix.add_argument("--target", metavar="ERROR", type=float, help="suggest the fewest layers that reach this error")
    fix.add_argument("--layers", metavar="N", type=values.count, help="suggest at most so many to keep in float")
    fix.add_argument("--suggest", action="store_true", help="only the changes to the recipe, each with its code")
    parser.add_argument("--headroom", action="store_true", help="how near each layer comes to overflowing float16")
    options.add_table(parser, top=12)


def run(arguments: Namespace) -> int:
    kept = [name.strip() for names in arguments.keep_float for name in names.split(",") if name.strip()]
    asks_suggestion = arguments.target is not None or arguments.layers is not None
    if sum([bool(kept), asks_suggestion, arguments.suggest, arguments.headroom]) > 1:
        raise InspectorError(
            "--keep-float tries your layers, --target and --layers look for some, and --suggest and --headroom ask "
            "other questions; give one kind"
        )
    dump, given = options.open_dump(arguments), {"float_model": arguments.float_model}
    is_plain = not (kept or asks_suggestion or arguments.suggest)
    session = session_of(dump)
    if arguments.headroom or (is_plain and session.is_plain_float16 and not session.has_layers_to_rank(**given)):
        frame = dump.headroom()
        text = card_text(headroom_card(frame), arguments.top)
    elif arguments.suggest:
        frame = dump.suggest_quantization(**given)
        text = card_text(changes_card(frame), arguments.top)
    else:
        ranked = dump.quantization(by=arguments.by, keep_float=kept, **given)
        layers = (
            dump.suggest_float(target=arguments.target, layers=arguments.layers, **given) if asks_suggestion else None
        )
        frame, text = ranked if layers is None else layers, quantization_text(ranked, layers, kept, arguments.top)
        if is_plain and arguments.format == "table":
            text += f"\n\n{card_text(changes_card(dump.suggest_quantization(**given), most_code=1), arguments.top)}"
    print(text if arguments.format == "table" else export(frame, arguments.format))
    return options.OK

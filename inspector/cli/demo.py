"""Look into a small real dump with a planted fault."""

from argparse import ArgumentParser, Namespace

from inspector.cli import options
from inspector.dump import DEMO_FOLDER, demo, session_of
from inspector.ir.words import EXECUTORCH_WORDS
from inspector.profiling.profile import Query
from inspector.render.errors import errors_text
from inspector.render.profile import profile_text
from inspector.render.text import paragraph

_STORY = (
    "A small CNN ran on the ExecuTorch runtime with a planted fault: one output channel of the convolution "
    "blocks.0.conv2 has its weights negated. The record describes the sound model."
)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--path", action="store_true", help="only print the demo's folder, for trying other verbs")


def run(arguments: Namespace) -> int:
    if arguments.path:
        print(DEMO_FOLDER)
        return options.OK
    dump = demo()
    print(paragraph(_STORY))
    print('\n$ inspector profile "$(inspector demo --path)" --top 5\n')
    profile = dump.profile()
    print(profile_text(session_of(dump).profile_card(profile, Query()), profile, EXECUTORCH_WORDS, "ms", top=5))
    print('\n$ inspector errors "$(inspector demo --path)" --sort instruction --top 10\n')
    print(errors_text(dump.errors(), EXECUTORCH_WORDS, "instruction", top=10))
    print('\n$ inspector diagnose "$(inspector demo --path)"\n')
    print(dump.diagnose())
    return options.OK

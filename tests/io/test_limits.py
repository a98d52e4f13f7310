"""Small files that ask for a great deal are refused, in a process that has little memory and little time."""

import gzip
import io
import json
import pickle
import resource
import subprocess
import sys
import zipfile

import dump_builder
import flatbuffers
import torch
from cases import GRAPH, edit_nodes, members, rewrite_record
from dump_builder import wire

ASK = """
import sys, inspector
for folder in sys.argv[1:]:
    try:
        print(*set(inspector.load(folder).errors()["status"]), sep="|")
    except inspector.InspectorError as error:
        print(error)
"""


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))


def shared_tables(folder):
    """60,000 runs are all one table, whose 60,000 events are all one too."""
    builder = flatbuffers.Builder()

    def repeated(table):
        builder.StartVector(4, 60_000, 4)
        for _ in range(60_000):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()

    events = repeated(dump_builder.span("OPERATOR_CALL", 0, 1, 0).Pack(builder))
    wire.RunDataStart(builder)
    wire.RunDataAddEvents(builder, events)
    runs = repeated(wire.RunDataEnd(builder))
    wire.ETDumpStart(builder)
    wire.ETDumpAddRunData(builder, runs)
    builder.FinishSizePrefixed(wire.ETDumpEnd(builder), b"ED00")
    (folder / "model.etdp").write_bytes(builder.Output())


def logged(sizes):
    value = dump_builder.value("Tensor", 0, tensor=dump_builder.tensor(6, sizes, [1] * len(sizes)))
    return lambda folder: (folder / "model.etdp").write_bytes(dump_builder.dump(dump_builder.block(value)))


def zip_bomb(folder):
    with zipfile.ZipFile(folder / "model.etrecord", "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("reference_outputs_", bytes(100 << 20))


def gzip_bomb(folder):
    (folder / "model.etdp").write_bytes(gzip.compress(bytes(16 << 20)) * 400)


def nested_graphs(folder):
    program = json.loads(members(folder)[GRAPH])
    graph = program["graph_module"]["graph"]
    node = graph["nodes"][0]
    for _ in range(40):
        body = {"name": "", "arg": {"as_graph": {"name": "body", "graph": graph}}}
        graph = graph | {"nodes": [node | {"inputs": [body]}]}
    program["graph_module"]["graph"] = graph
    rewrite_record(folder, {GRAPH: json.dumps(program).encode()})


def huge_result(folder):
    def edit(nodes):
        (padding,) = (given for given in nodes["aten_convolution_default"]["inputs"] if given["name"] == "padding")
        padding["arg"] = {"as_ints": [30_000, 30_000]}

    edit_nodes(folder, edit)


def saved(content):
    def write(folder):
        torch.save(content, file := io.BytesIO())
        rewrite_record(folder, {f"{GRAPH}_constants": file.getvalue()})

    return write


def doubled(times):
    content = []
    for _ in range(times):
        content = [content, content]
    return content


def vast_memo(folder):
    rewrite_record(folder, {f"{GRAPH}_constants": b"\x80\x02N" + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f."})


REFUSALS = [
    (shared_tables, "its vectors overlap"),
    (logged([1] * 65), "over the limit of 64 dimensions"),
    (logged([1 << 30, 1 << 30]), "1,099,511,627,776 elements"),
    (zip_bomb, "unpacks to"),
    (gzip_bomb, "over the limit of 2 GiB"),
    (nested_graphs, "32 levels of nesting"),
    (huge_result, "over the limit of 4 GiB"),
    (saved({"w": torch.zeros(1).expand(1 << 20, 1 << 20)}), "and not its elements"),
    (saved(doubled(30)), "over the limit of 1,000,000 items"),
    (vast_memo, "damaged"),
]


def test_each_is_refused_under_a_cap(copy_of, tmp_path):
    folders = []
    for index, (spoil, _) in enumerate(REFUSALS):
        folders.append(copy_of("cnn").rename(tmp_path / str(index)))
        spoil(folders[-1])
        assert sum(file.stat().st_size for file in folders[-1].iterdir()) < 10 << 20
    done = subprocess.run([sys.executable, "-c", ASK, *folders], preexec_fn=cap, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for (_, message), line in zip(REFUSALS, done.stdout.splitlines(), strict=True):
        assert message in line

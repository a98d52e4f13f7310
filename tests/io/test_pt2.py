"""A .pt2 file gives what torch.export.load gives, and nothing in it runs as code."""

import copy
import io
import json
import os
import sys
import zipfile
from collections import namedtuple
from dataclasses import dataclass
from functools import cache

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from inspector.exceptions import InspectorError
from inspector.io import limits
from inspector.io.pt2 import read_program
from inspector.io.source import Source

GRAPH, EXAMPLE = "models/model.json", "data/sample_inputs/model.pt"
WEIGHTS, CONSTANTS = "data/weights/model_weights_config.json", "data/constants/model_constants_config.json"
ROWS = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))

Pair = namedtuple("Pair", ["first", "second"])
pytree._register_namedtuple(Pair, serialized_type_name="test_pt2.Pair")


@dataclass
class Box:
    value: torch.Tensor


torch.export.register_dataclass(Box, serialized_type_name="test_pt2.Box")


class Calls(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


class Keywords(nn.Module):
    def forward(self, x, nested, *, scale, mode, shift=None):
        return {"sum": x * scale + nested["a b"][0] + nested[3], "rest": [x.relu() if mode == "relu" else x, None]}


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("scratch", torch.ones(4), persistent=False)
        self.register_buffer("nothing", torch.ones(0, 4))
        self.table = torch.arange(4.0)

    def forward(self, x):
        self.count.add_(1)
        return torch.cat([x * self.count + self.scratch * self.table + torch.tensor([1.0, 2, 3, 4]), self.nothing])


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("whole", torch.randn(5, 6))
        self.register_buffer("part", self.whole[1:, 2:].t())

    def forward(self, x):
        return self.second(self.first(x)) @ self.part + self.whole.sum()


def regions(self, x):
    with torch.no_grad():
        x = self.layer(x)
    with torch.autocast("cpu", torch.bfloat16):
        return self.layer(x)


def quantized(self, x):
    operators, parameters = torch.ops.quantized_decomposed, (0.1, 0, -128, 127, torch.int8)
    return operators.dequantize_per_tensor(operators.quantize_per_tensor(x, *parameters), *parameters)


def data_dependent(self, x):
    count = (x > 0).sum().item()
    torch._check(count >= 1)
    return x[x > 0].sum() + torch.ones(count).sum()


def resized(self, x):
    rows = x.shape[0]
    return x.reshape(-1)[: rows // 2 + 1] * (rows / 3), x.new_ones(rows * rows, torch.sym_max(rows, 5))


def branches(self, x):
    return torch.cond(x.sum() > 0, lambda y: self.layer(y), lambda y: y.cos(), (x,))


def loop(self, x):
    return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), (torch.tensor(0), x))


def odd_keys(self, x):
    for layer in self.layers.values():
        x = layer(x)
    return x


def export(model, x=ROWS, **options):
    return torch.export.export(model, (x,), **options)


ODD = ("a-b", "with space", "it's", "größe", "0/1:2")
DYNAMIC = {"dynamic_shapes": ({0: Dim.DYNAMIC},)}
PROGRAMS = {
    "sequential": lambda: export(nn.Sequential(nn.Linear(4, 4), nn.GELU("tanh"))),
    "strict": lambda: export(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), strict=True),
    "keywords": lambda: torch.export.export(
        Keywords(), (ROWS, {"a b": [ROWS + 1], 3: ROWS + 2}), {"mode": "relu", "scale": 2.5, "shift": None}
    ),
    "dynamic": lambda: export(Calls(resized), **DYNAMIC),
    "derived": lambda: export(nn.ReLU(), dynamic_shapes=({0: 2 * Dim("half", max=50)},)),
    "data-dependent": lambda: export(Calls(data_dependent)),
    "cond": lambda: export(Calls(branches, layer=nn.Linear(4, 4))),
    "loop": lambda: export(Calls(loop)),
    "regions": lambda: export(Calls(regions, layer=nn.Linear(4, 4))),
    "vmap": lambda: export(Calls(lambda self, x: torch.vmap(torch.sum)(x))),
    "buffers": lambda: export(Stateful()),
    "decomposed": lambda: export(Stateful()).run_decompositions(),
    "shared": lambda: export(Shared()),
    "float16": lambda: export(nn.Linear(4, 4).half(), ROWS.half()),
    "bfloat16": lambda: export(nn.Linear(4, 4).bfloat16(), ROWS.bfloat16()),
    "quantized": lambda: export(Calls(quantized)),
    "literals": lambda: export(Calls(lambda self, x: torch.einsum("...i,ji->...j", x, x).clamp(-torch.inf, 1))),
    "odd keys": lambda: export(Calls(odd_keys, layers=nn.ModuleDict({key: nn.Linear(4, 4) for key in ODD}))),
}


def save(program):
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


@cache
def saved(name):
    return save(PROGRAMS[name]())


def read(data):
    return read_program(Source.named("model.pt2", data))


def run(program):
    arguments, keywords = program.example_inputs
    return program.module()(*arguments, **keywords)


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


class Altered:
    """The members of a saved program, with its JSON parsed, for a test to change."""

    def __init__(self, name):
        with zipfile.ZipFile(io.BytesIO(saved(name))) as archive:
            stored = {path.partition("/")[2]: archive.read(path) for path in archive.namelist()}
        self.members = {path: json.loads(data) if path.endswith(".json") else data for path, data in stored.items()}
        self.module = self.members[GRAPH]["graph_module"]
        self.nodes = self.module["graph"]["nodes"]
        self.signature = self.module["module_call_graph"][0]["signature"]

    def node(self, target):
        return next(node for node in self.nodes if target in node["target"])

    def rename(self, old, new):
        for path in (GRAPH, WEIGHTS, CONSTANTS):
            text = json.dumps(self.members[path])
            self.members[path] = json.loads(text.replace(json.dumps(old), json.dumps(new)))

    def data(self):
        with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for path, content in self.members.items():
                archive.writestr(f"model/{path}", json.dumps(content) if path.endswith(".json") else content)
        return file.getvalue()

    def assert_refused(self, cause):
        with pytest.raises(InspectorError, match=rf"^model\.pt2: .*{cause}.*torch\.export\.(load|save)"):
            run(read(self.data()))


class Marker:
    """Makes a folder when it is unpickled, or when its `code` is evaluated."""

    def __init__(self, path):
        self.path = path
        # Without quotes or dots, it fits into a string or a path.
        source = f"import os; os.makedirs({str(path)!r}, exist_ok=True)"
        self.code = f"exec(bytes({list(source.encode())}))"

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def marker(tmp_path):
    marker = Marker(tmp_path / "marker")
    yield marker
    assert not marker.path.exists(), "the file's code ran"


class TestOrdinaryFiles:
    @pytest.mark.parametrize("name", PROGRAMS)
    def test_match_what_torch_loads(self, name):
        actual, expected = read(saved(name)), torch.export.load(io.BytesIO(saved(name)))
        for _ in range(2):  # the second run sees what the first did to the buffers
            torch.testing.assert_close(run(actual), run(expected), rtol=0, atol=0)
        assert actual.graph_signature == expected.graph_signature
        assert str(actual.range_constraints) == str(expected.range_constraints)
        for ours, theirs in zip(actual.graph.nodes, expected.graph.nodes, strict=True):
            assert (ours.name, ours.target) == (theirs.name, theirs.target)
            for key in ("nn_module_stack", "stack_trace", "torch_fn"):
                assert ours.meta.get(key) == theirs.meta.get(key)

    def test_dynamic_sizes_stay_dynamic_and_bounded(self):
        module = read(saved("derived")).module()
        assert module(torch.ones(20, 4)).shape == (20, 4)
        with pytest.raises((AssertionError, RuntimeError), match="100"):
            module(torch.ones(102, 4))

    def test_views_share_their_storage(self):
        model = Shared()
        state = read(save(export(model))).state_dict
        torch.testing.assert_close(state, dict(model.state_dict()), rtol=0, atol=0)
        assert state["first.weight"].data_ptr() == state["second.weight"].data_ptr()
        state["whole"].zero_()
        assert not state["part"].any()

    def test_named_tuples_become_tuples(self):
        program = read(save(export(Calls(lambda self, x: Pair(x.second, x.first + 1)), Pair(ROWS, -ROWS))))
        assert (type(program.example_inputs[0][0]), type(run(program))) == (tuple, tuple)
        torch.testing.assert_close(run(program), (-ROWS, ROWS + 1))

    def test_an_output_class_with_keys_becomes_a_dict(self):
        file = Altered("keywords")
        file.signature["out_spec"] = file.signature["out_spec"].replace("builtins.dict", "absent.ModelOutput")
        assert list(run(read(file.data()))) == ["sum", "rest"]

    def test_another_output_class_becomes_a_tuple(self):
        torch.testing.assert_close(run(read(save(export(Calls(lambda self, x: Box(-x)))))), (-ROWS,))

    def test_without_an_example(self):
        program = export(nn.ReLU())
        program.example_inputs = None
        assert read(save(program)).example_inputs is None

    def test_the_layout_of_torch_2_8(self):
        file, expected = Altered("buffers"), read(saved("buffers"))
        del file.members[WEIGHTS], file.members[CONSTANTS]
        file.members["data/weights/model.pt"] = pickled(expected.state_dict)
        file.members["data/constants/model.pt"] = pickled(expected.constants)
        torch.testing.assert_close(run(read(file.data())), run(expected))


class TestPickles:
    @pytest.mark.parametrize("member", [EXAMPLE, "data/weights/model.pt", "data/constants/model.pt"])
    def test_a_member(self, marker, member):
        file = Altered("buffers")
        file.members[member] = pickled(marker)
        file.assert_refused("mkdir")

    def test_an_example_that_claims_named_tuples(self, marker):
        file = Altered("keywords")
        file.signature["in_spec"] = file.signature["in_spec"].replace("builtins.list", "collections.namedtuple")
        file.members[EXAMPLE] = pickled(marker)
        file.assert_refused("mkdir")

    @pytest.mark.parametrize("config", [WEIGHTS, CONSTANTS])
    def test_a_weight_or_constant(self, marker, config):
        file = Altered("buffers")
        entry = next(iter(file.members[config]["config"].values()))
        entry["use_pickle"] = True
        file.members[f"{os.path.dirname(config)}/{entry['path_name']}"] = pickled(marker)
        file.assert_refused("pickled object")

    def test_other_models_are_not_loaded(self, marker):
        file = Altered("sequential")
        file.members["data/aotinductor/model/model.so"] = b"not a library"
        file.members["models/other.json"] = file.members[GRAPH]
        file.members["data/sample_inputs/other.pt"] = pickled(marker)
        run(read(file.data()))

    def test_text_in_place_of_a_tensor(self):
        file = Altered("sequential")
        file.members[EXAMPLE] = pickled((("%c",), {}))
        file.assert_refused("not a plain tensor")

    def test_a_key_that_only_the_example_has(self, marker):
        file = Altered("keywords")
        (x, nested), keywords = read(saved("keywords")).example_inputs
        file.members[EXAMPLE] = pickled(((x, {f'"+str({marker.code})+"': nested["a b"], 3: x}), keywords))
        file.assert_refused("damaged")


class TestGraph:
    @pytest.mark.parametrize(
        "size",
        [
            "{code}",
            "Max('{code}', Integer(1))",
            "Symbol('{code}')",
            "Symbol('s0', integer={code})",
            "Float('{code}', precision=53)",
            "Integer(1).func",
            "Pow(Integer(9), Integer(99999999999))",
            "Pow(Pow(Integer(9), Integer(60)), Integer(60))",
        ],
    )
    def test_a_size(self, marker, size):
        file = Altered("dynamic")
        expression = file.module["graph"]["tensor_values"]["x"]["sizes"][0]["as_expr"]
        expression["expr_str"] = size.format(code=marker.code)
        file.assert_refused("not plain arithmetic")

    @pytest.mark.parametrize(
        "target",
        [
            "torch.os.mkdir",
            "_operator.attrgetter",
            "torch.ops.aten.save.default",
            "torch.ops.aten.from_file.default",
            "torch.ops.aten._print.default",
            "torch.ops.higher_order.print",
            "torch.ops.absent.custom.default",
        ],
    )
    def test_an_operator(self, marker, target):
        file = Altered("sequential")
        path = {"name": "", "arg": {"as_string": marker.path.as_posix()}, "kind": 1}
        file.nodes.append({"target": target, "inputs": [path], "outputs": [], "metadata": {}})
        file.assert_refused("not among the operators")

    @pytest.mark.parametrize(
        ("callee", "cause"),
        [({"as_operator": "torch.os.mkdir"}, "not among the operators"), ({"as_tensor": {"name": "x"}}, "wrong kinds")],
    )
    def test_what_a_wrapper_calls(self, marker, callee, cause):
        file = Altered("regions")
        inputs = file.node("wrap_with_set_grad_enabled")["inputs"]
        inputs[1:] = [{"name": "", "arg": given} for given in (callee, {"as_string": marker.path.as_posix()})]
        file.assert_refused(cause)

    def test_a_graph_outside_a_call(self):
        file = Altered("cond")
        file.signature["inputs"].append(file.node("cond")["inputs"][1]["arg"])
        file.assert_refused("a graph or an operator in")

    def test_arithmetic_on_text(self):
        file = Altered("dynamic")
        file.node("_operator.")["inputs"][0]["arg"] = {"as_string": "%c"}
        file.assert_refused("wrong kinds")

    def test_a_custom_object(self):
        file = Altered("sequential")
        file.nodes[0]["inputs"][0]["arg"] = {"as_custom_obj": {"name": "object", "class_fqn": "some.Class"}}
        file.assert_refused("custom object")

    def test_text_in_place_of_a_number(self, marker):
        file = Altered("sequential")
        file.nodes[0]["inputs"][0]["arg"] = {"as_int": marker.code}
        file.assert_refused("wrong type")

    def test_a_field_without_a_rule(self, marker):
        file = Altered("sequential")
        file.nodes[0]["inputs"][0]["arg"] = {"as_string_to_argument": {marker.code: {"as_int": 1}}}
        file.assert_refused("not known to be plain data")

    def test_guards_are_dropped(self, marker):
        file = Altered("sequential")
        file.members[GRAPH]["guards_code"] = [f"{marker.code} is None"]
        run(read(file.data()))

    def test_notes_cannot_end_a_comment(self, marker):
        file = Altered("sequential")
        file.nodes[0]["metadata"] |= {
            "stack_trace": f'File "a.py", line 1, in f\n  x\r{marker.code}"""',
            "source_fn_stack": "name,torch.os.mkdir",
            "custom": '{"compile_with_inductor": {}}',
        }
        program = read(file.data())
        node = next(node for node in program.graph.nodes if node.op == "call_function")
        assert node.stack_trace.endswith(f"x {marker.code}'''")
        assert not node.meta.keys() & {"source_fn_stack", "custom"}
        copy.deepcopy(program.module())(ROWS)

    def test_an_assertion_loses_its_quotes(self):
        file = Altered("data-dependent")
        file.node("_assert_scalar")["inputs"][1]["arg"] = {"as_string": 'a"b\\c\nd'}
        assert "'a b c d'" in read(file.data()).graph_module.code


class TestNames:
    @pytest.mark.parametrize(("program", "name"), [("cond", "x"), ("cond", "true_graph_0"), ("keywords", "scale")])
    def test_a_variable(self, marker, program, name):
        file = Altered(program)
        file.rename(name, f"{name}={marker.code}")
        file.assert_refused("not an identifier")

    def test_a_variable_that_hides_another(self):
        file = Altered("cond")
        file.rename("x", "torch")
        file.assert_refused("reserved")

    def test_an_argument_of_forward(self, marker):
        file = Altered("sequential")
        file.signature["forward_arg_names"] = [f"input={marker.code}"]
        file.assert_refused("not an identifier")

    def test_a_keyword_of_a_wrapper(self, marker):
        file = Altered("regions")
        given = {"name": f"a={marker.code}, b", "arg": {"as_int": 1}, "kind": 2}
        file.node("wrap_with_autocast")["inputs"].append(given)
        file.assert_refused("not an identifier")

    @pytest.mark.parametrize(
        ("path", "cause"),
        [
            ('layer.weight" if {code} else "bias', "quotes"),
            ("forward.__func__", "attribute of torch's own"),
            ("layer.__class__", "attribute of torch's own"),
            ("graph.python_code", "attribute of torch's own"),
            ("layer.bias.numpy", "leads into"),
            ("true_graph_0.graph", "leads into"),
        ],
    )
    def test_a_path(self, marker, path, cause):
        file = Altered("cond")
        file.rename("layer.weight", path.format(code=marker.code))
        file.assert_refused(cause)

    def test_a_text_input(self, marker):
        file = Altered("keywords")
        spec = next(given for given in file.module["graph"]["inputs"] if "as_string" in given)
        spec["as_string"] = f"relu' or {marker.code} or '"
        file.assert_refused("quotes")


class TestContainers:
    @pytest.mark.parametrize(("key", "new"), [("a b", '"+str({code})+"'), ("scale", "scale={code}")])
    def test_an_input_key(self, marker, key, new):
        file = Altered("keywords")
        escaped = json.dumps(json.dumps(new.format(code=marker.code))[1:-1])[1:-1]
        file.signature["in_spec"] = file.signature["in_spec"].replace(key, escaped)
        file.assert_refused("not (plain text|an identifier)")

    @pytest.mark.parametrize(
        ("kind", "context"),
        [
            ("builtins.dict", json.dumps([{"__enum__": True, "fqn": "planted:Kind", "name": "A"}])),
            ("builtins.tuple", json.dumps({"__enum__": True, "fqn": "planted:Kind", "name": "A"})),
            ("collections.defaultdict", {"default_factory_module": "planted", "default_factory_name": "Kind"}),
        ],
    )
    def test_a_context_imports_nothing(self, marker, tmp_path, monkeypatch, kind, context):
        (tmp_path / "planted.py").write_text(marker.code)
        monkeypatch.syspath_prepend(tmp_path)
        file = Altered("sequential")
        protocol, leaf = json.loads(file.signature["out_spec"])
        file.signature["out_spec"] = json.dumps([protocol, {"type": kind, "context": context, "children_spec": [leaf]}])
        assert type(run(read(file.data()))) is tuple
        assert "planted" not in sys.modules

    def test_an_input_class(self):
        with pytest.raises(InspectorError, match=r"takes a 'test_pt2\.Box'.*inspector\.locate"):
            read(save(export(Calls(lambda self, x: -x.value), Box(ROWS))))


class TestDamage:
    @pytest.mark.parametrize("data", [b"", b"text", pickled(ROWS)], ids=["empty", "text", "tensor"])
    def test_another_file(self, data):
        with pytest.raises(InspectorError, match=r"^model\.pt2: .*torch\.export\.save"):
            read(data)

    def test_a_cut_file(self):
        data = saved("sequential")
        for size in range(0, len(data), 97):
            with pytest.raises(InspectorError, match=r"torch\.export\.save"):
                read(data[:size])

    @pytest.mark.parametrize("size", [0, 8])
    def test_missing_elements_do_not_become_zeros(self, size):
        file = Altered("sequential")
        member = file.members[WEIGHTS]["config"]["0.weight"]["path_name"]
        file.members[f"data/weights/{member}"] = bytes(size)
        file.assert_refused("lacks the elements of '0.weight'")

    def test_a_vast_weight_in_a_few_bytes(self):
        file = Altered("sequential")
        meta = file.members[WEIGHTS]["config"]["0.weight"]["tensor_meta"]
        meta |= {"sizes": [{"as_int": 1 << 20}] * 2, "strides": [{"as_int": 0}] * 2}
        file.assert_refused("lacks the elements")

    def test_a_file_that_unpacks_out_of_proportion(self, monkeypatch):
        monkeypatch.setattr(limits, "ALWAYS_UNPACKED", 1 << 10)
        file = Altered("sequential")
        file.members["extra/zeros"] = bytes(4 << 20)
        with pytest.raises(InspectorError, match="over the limit"):
            read(file.data())

    @pytest.mark.parametrize(("limit", "program"), [("NODES", "sequential"), ("NESTING", "keywords")])
    def test_limits(self, monkeypatch, limit, program):
        monkeypatch.setattr(limits, limit, 1)
        Altered(program).assert_refused("limit of 1 ")

    def test_a_size_with_a_vast_number(self):
        file = Altered("sequential")
        file.members[GRAPH]["range_constraints"]["u99999999999999"] = {"min_val": 0, "max_val": 1}
        file.assert_refused("beyond the limits")

    def test_another_format(self):
        file = Altered("sequential")
        file.members[GRAPH]["schema_version"]["major"] = 99
        file.assert_refused("format 99")

"""The plain run is what the user ships, and no later step may clear what it shows."""

import contextlib
import copy
import random
import time
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import inspector
from inspector import InspectorError
from inspector.targets import compiled, eager

X = inspector.testing.make_tensor((8, 16), low=-2, high=2, seed=0)


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.count = function, 0

    def forward(self, x):
        return self.function(self, x)


def around(function):
    """The function is module 1, between two sound layers."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 16), Step(function), nn.Linear(16, 16)).eval()


def unexportable(model):
    return nn.Sequential(*model, Step(lambda self, x: x if x.abs().nan_to_num().sum() >= 0 else -x))


def plain(program):
    return program.module()


def places(diagnosis):
    return diagnosis.findings[["stage", "module", "cause"]].values.tolist()


def negating(name):
    def target(program):
        program.state_dict[name].data.neg_()
        return program.module()

    return target


def rms_norm(upcasts):
    def norm(self, x):
        wide = x.to(torch.float32) if upcasts else x
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    return norm


class TestAnotherType:
    half = eager(dtype=torch.float16)

    @pytest.mark.parametrize("form", ["module", "program", "wrapped", "unexportable"])
    def test_the_models_own_casts_stay(self, form):
        def located(model):
            if form == "program":
                model = torch.export.export(model, (X,))
            target = (lambda program: self.half(program)) if form == "wrapped" else self.half
            return inspector.locate(unexportable(model) if form == "unexportable" else model, X * 500, on=target)

        assert located(around(rms_norm(upcasts=True))).verdict == "healthy"
        assert located(around(rms_norm(upcasts=False))).findings["module"].tolist() == ["1"]

    def test_the_capture_is_of_the_converted_model(self, tmp_path):
        model = around(rms_norm(upcasts=True))
        dump = inspector.capture(model, X, tmp_path, on=self.half)
        expected = copy.deepcopy(model).half()(X.half())
        assert torch.equal(dump.outputs()[0], expected)
        error = (expected - model(X)).norm() / model(X).norm()
        assert dump.output_errors()["rel_l2"].item() == pytest.approx(error.item(), rel=1e-3)

    def test_a_bfloat16_model_is_run_in_float16(self):
        model = around(lambda self, x: x * 1e5).bfloat16()
        assert places(inspector.locate(model, X.bfloat16(), on=self.half)) == [["precision", "1", "overflow"]]

    def test_an_overflow_that_the_model_clamps(self):
        def clamped(self, x):
            return (x * 1e5).clamp(-torch.finfo(x.dtype).max, torch.finfo(x.dtype).max) / 1e5

        assert places(inspector.locate(around(clamped), X, on=self.half)) == [["precision", "1", "overflow"]]

    def test_an_overflow_between_two_modules_of_a_model_with_no_export(self, capfd):
        model = around(lambda self, x: self.inner(x * 1e5) / 1e5)
        model[1].inner = nn.Linear(16, 16)
        diagnosis = inspector.locate(unexportable(model), X, on=self.half)
        assert places(diagnosis) == [["precision", "1", "overflow"]]
        errors, shown = diagnosis.dump.errors(), str(diagnosis.dump.show("1"))
        assert errors.dropna(subset="finding")[["module", "finding"]].values.tolist() == [["1", "precision"]]
        assert (errors["faulty"].any(), "FAULTY" in shown, "PRECISION FINDING" in shown) == (False, False, True)
        assert capfd.readouterr().err == ""

    def test_a_weight_that_does_not_fit(self):
        model = around(lambda self, x: x)
        model[2].weight.data[0, 0] = 1e5
        assert places(inspector.locate(model, X, on=self.half)) == [["precision", "2", "overflow"]]

    def test_a_mask_in_the_output_is_no_error(self):
        model = Step(lambda self, x: x.masked_fill(x < 0, torch.finfo(x.dtype).min))
        assert inspector.locate(model, X, on=self.half).verdict == "healthy"

    def test_a_choice_is_judged_by_the_floats_behind_it(self):
        near_ties = nn.Sequential(nn.Linear(16, 4000), Step(lambda self, x: x > 0))
        assert inspector.locate(near_ties, X, on=eager(dtype=torch.bfloat16)).verdict == "healthy"
        lost = Step(lambda self, x: ((x + 3000) - 3000).argmax(-1))
        assert inspector.locate(lost, X, on=self.half).verdict == "faulty"

    def test_a_loss_can_be_allowed(self):
        model, target = around(lambda self, x: (x + 100) - 100), eager(dtype=torch.bfloat16)
        assert places(inspector.locate(model, X, on=target)) == [["precision", "1", "rounding"]]
        assert inspector.locate(model, X, on=target, allowed=0.5).verdict == "healthy"

    def test_a_model_that_cannot_run_in_it_fails(self):
        matrix = torch.eye(16)
        assert places(inspector.locate(around(lambda self, x: x @ matrix), X, on=self.half))[0][0] == "failure"


class TestCompiled:
    def test_a_fault_that_the_export_loses(self):
        def wrong_when_compiled(self, x):
            return x * 1.01 if torch.compiler.is_dynamo_compiling() else x

        diagnosis = inspector.locate(around(wrong_when_compiled), X, on=compiled(backend="eager"))
        assert places(diagnosis) == [["kernel", "1", "wrong scale"]]
        assert diagnosis.findings["source"][0].endswith(f"test_plain_run.py:{Step.forward.__code__.co_firstlineno}")

    def test_a_fault_that_every_look_inside_hides(self):
        def backend(graph, examples):
            is_whole = len(graph.graph.output_node().args[0]) == 1
            return lambda *inputs: [-output if is_whole else output for output in graph(*inputs)]

        diagnosis = inspector.locate(unexportable(around(lambda self, x: x.tanh())), X, on=compiled(backend=backend))
        assert diagnosis.verdict == "faulty"

    def test_a_module_that_masks_its_own_wrong_result(self):
        def masking(self, x):
            x = x * 1.2 if torch.compiler.is_dynamo_compiling() else x
            return x.masked_fill(torch.arange(16) < 4, -1e9)

        model = unexportable(nn.Sequential(nn.Tanh(), Step(masking), nn.Softmax(-1)))
        assert inspector.locate(model, X, on=compiled(backend="eager")).findings["module"].tolist() == ["1"]

    def test_a_compiler_that_rounds_less_than_the_model_is_not_blamed(self):
        def cancelling(self, x):
            wide = x.float() if torch.compiler.is_dynamo_compiling() else x
            return ((wide + 100) - 100).to(x.dtype)

        model = unexportable(around(cancelling)).bfloat16()
        diagnosis = inspector.locate(model, X.bfloat16(), on=compiled(backend="eager"))
        assert (diagnosis.verdict, "own rounding can move it" in repr(diagnosis)) == ("inconclusive", True)

    def test_it_goes_on_compiling_after_torchs_limit(self):
        def backend(graph, examples):
            return lambda *inputs: [-output for output in graph(*inputs)]

        with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=1):
            verdicts = {
                inspector.locate(nn.Tanh(), X[:rows], on=compiled(backend=backend)).verdict for rows in (1, 2, 3)
            }
        assert verdicts == {"faulty"}

    def test_sizes_become_dynamic_by_this_searchs_runs_alone(self):
        def negates_if_dynamic(graph, examples):
            sign = -1 if any(isinstance(example, torch.SymInt) for example in examples) else 1
            return lambda *inputs: [sign * output for output in graph(*inputs)]

        def verdict(*rows):
            runs = [(X[:count].clone(),) for count in rows]
            return inspector.locate(nn.Sequential(nn.Tanh()), runs, on=compiled(backend=negates_if_dynamic)).verdict

        assert [verdict(2), verdict(3), verdict(2, 3), verdict(4)] == ["healthy", "healthy", "faulty", "healthy"]

    def test_a_model_whose_file_was_never_imported(self):
        scope = {"__name__": "<run_path>", "torch": torch}
        exec("class Net(torch.nn.Module):\n def forward(self, x): return torch.tanh(x)", scope)
        assert inspector.locate(nn.Sequential(scope["Net"]()), X, on=compiled(backend="eager")).verdict == "healthy"
        assert scope["__name__"] == "<run_path>"

    def test_the_compilers_own_reason_is_given(self):
        def backend(graph, examples):
            raise ValueError("no kernel for tanh")

        assert "no kernel for tanh" in repr(inspector.locate(nn.Tanh(), X, on=compiled(backend=backend)))


class TestWrongExport:
    @staticmethod
    def counting(self, x):
        self.count += 1
        return x * self.count

    def test_it_is_named_at_its_module_in_the_runs_that_show_it(self):
        model = around(self.counting)
        findings = inspector.locate(model, [X, X], on=plain).findings
        assert findings[["stage", "run", "module", "cause"]].values.tolist() == [["export", 1, "1", "tracing"]]
        assert model[1].count == 0

    def test_a_call_that_export_leaves_out_is_its_callers_fault(self):
        model = around(lambda self, x: x.sin() if torch.compiler.is_exporting() else self.norm(x).sin())
        model[1].norm = nn.LayerNorm(16)
        assert places(inspector.locate(model, X, on=plain)) == [["export", "1", "tracing"]]

    def test_an_operator_that_export_adds_is_not_the_next_modules_fault(self):
        model = around(lambda self, x: x.sin().clamp(max=0.1) if torch.compiler.is_exporting() else x.sin())
        findings = inspector.locate(model, X, on=plain).findings
        assert findings[["module", "op"]].values.tolist() == [["1", "aten.clamp.default"]]

    @pytest.mark.parametrize(
        "function",
        [
            lambda self, x: x * 2 if torch.compiler.is_exporting() else x,
            lambda self, x: x if torch.compiler.is_exporting() else x * 2,
            lambda self, x: self.inner(x * 2 if torch.compiler.is_exporting() else x),
            lambda self, x: self.inner(x) * 2 if torch.compiler.is_exporting() else self.inner(x),
        ],
    )
    @pytest.mark.parametrize("layers", [2, 3], ids=["last", "in the middle"])
    def test_no_child_or_neighbour_is_named_for_it(self, function, layers):
        model = around(function)[:layers]
        model[1].inner = nn.Linear(16, 16)
        assert places(inspector.locate(model, X, on=plain)) == [["export", "1", "tracing"]]

    def test_a_random_operator_after_it_does_not_hide_it(self):
        noise = Step(lambda self, x: x + 0.01 * torch.randn_like(x))
        assert inspector.locate(nn.Sequential(*around(lambda self, x: x), noise), X, on=plain).verdict == "healthy"
        model = nn.Sequential(*around(lambda self, x: x.sin() if torch.compiler.is_exporting() else x.cos()), noise)
        assert places(inspector.locate(model, X, on=plain)) == [["export", "1", "tracing"]]

    def test_it_is_no_fault_of_a_target_that_needs_none(self):
        diagnosis = inspector.locate(around(self.counting), [X, X], on=eager())
        assert diagnosis.verdict == "healthy"
        assert "its export departs from it in 1" in diagnosis.notes[0]

    def test_an_untapped_target_gets_the_export_with_no_rewrite(self):
        def mishandles_in_place(program):
            for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.relu_.default):
                node.target = torch.ops.aten.abs_.default
            return program.module()

        assert inspector.locate(around(lambda self, x: x.relu_()), X, on=mishandles_in_place).verdict == "faulty"


class TestResults:
    @pytest.mark.parametrize(
        ("spoil", "cause"),
        [
            (lambda y: y.double(), "wrong type"),
            (lambda y: y[:2], "wrong shape"),
            (lambda y: y.flatten(), "wrong shape"),
        ],
    )
    def test_another_form_is_never_cast_into_agreement(self, spoil, cause):
        def target(program):
            module = program.module()
            return lambda x: [spoil(module(x)[0]), *module(x)[1:]]

        assert places(inspector.locate(around(lambda self, x: x.tanh()), X, on=target)) == [["output", "2", cause]]

    class Writes(nn.Module):
        def __init__(self, result):
            super().__init__()
            self.result, self.seen, self.unseen = result, nn.Linear(16, 16), nn.Linear(16, 16)
            self.register_buffer("state", torch.zeros(8, 16))

        def forward(self, x, out):
            if self.result == "number":
                return self.seen(x), self.unseen(x).sum().item()
            (self.state if self.result == "buffer" else out).copy_(self.unseen(x))
            return self.seen(x)

    @pytest.mark.parametrize("result", ["number", "buffer", "argument"])
    def test_a_result_that_is_no_returned_tensor(self, result):
        model, inputs = self.Writes(result), (X, torch.zeros(8, 16))
        assert inspector.locate(model, inputs, on=plain).verdict == "healthy"
        assert inspector.locate(model, inputs, on=negating("unseen.weight")).findings["module"].tolist() == ["unseen"]

    def test_a_write_that_the_target_drops_is_not_healthy(self):
        def target(program):
            module = program.module()
            return lambda x, out: module(x, out.clone())

        diagnosis = inspector.locate(self.Writes("argument"), (X, torch.zeros(8, 16)), on=target)
        assert diagnosis.verdict == "inconclusive"
        assert "writes to its input out" in repr(diagnosis)

    def test_a_wrong_move_is_not_blamed_on_the_layer_that_reads_it(self):
        def target(program):
            for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.flip.default):
                node.args = node.args[0], [0]
            return program.module()

        assert inspector.locate(around(lambda self, x: x.flip(1)), X, on=target).findings["module"].tolist() == ["1"]

    @pytest.mark.parametrize("form", ["module", "program", "unexportable"])
    def test_a_mask_in_the_output_hides_no_fault(self, form):
        def backend(graph, examples):
            for node in graph.graph.find_nodes(op="call_method", target="tanh"):
                node.target = "sin"
            graph.recompile()
            return graph

        mask = Step(lambda self, x: x.masked_fill(torch.arange(16) < 12, -1e9))
        model, target = nn.Sequential(*around(lambda self, x: x.tanh()), mask), negating("0.bias")
        if form == "program":
            model = torch.export.export(model, (X,))
        if form == "unexportable":
            model, target = unexportable(model), compiled(backend=backend)
        assert inspector.locate(model, X, on=target).findings["module"].tolist() == [
            "1" if form == "unexportable" else "0"
        ]

    def test_a_layer_before_a_dropout_that_is_on(self):
        model = around(lambda self, x: nn.functional.dropout(x, training=True))
        assert inspector.locate(model, X, on=negating("0.weight")).findings["module"].tolist() == ["0"]

    def test_a_tensor_that_the_model_puts_in_its_argument(self):
        model = Step(lambda self, batch: batch.update(y=self.layer(batch["x"])) or batch["x"] + 1)
        model.layer, batch = nn.Linear(16, 16), {"x": X}
        assert inspector.locate(model, (batch,), on=negating("layer.weight")).findings["module"].tolist() == ["layer"]
        assert list(batch) == ["x"]

    def test_the_same_fault_on_the_same_inputs_is_no_stale_data(self):
        findings = inspector.locate(around(lambda self, x: x), [X, X], on=negating("2.bias")).findings
        assert findings["cause"].tolist() == ["wrong offset"] * 2

    def test_a_wrong_truth_value_with_no_taps(self, tmp_path):
        model = nn.Sequential(nn.Linear(16, 16), Step(lambda self, x: x > 0))
        assert inspector.capture(model, X, tmp_path, on=negating("0.weight")).diagnose().verdict == "faulty"

    def test_a_fault_after_uninitialised_memory_that_the_export_does_not_have(self):
        model = around(lambda self, x: x / torch.Tensor(x.size()).fill_(1).sum())  # dynamo takes the sizes for data
        diagnosis = inspector.locate(model, X, on=inspector.targets.compiled(backend="eager"))
        assert diagnosis.findings["module"].tolist() == ["1"]

    def test_a_fault_beside_a_random_draw(self):
        model = around(lambda self, x: x + torch.randn(16))
        assert inspector.locate(model, X, on=eager()).verdict == "healthy"
        assert inspector.locate(model, X, on=negating("2.weight")).findings["module"].tolist() == ["2"]


class Cache:
    def __init__(self):
        self.keys = None


@dataclass
class Output:
    hidden: torch.Tensor
    cache: Cache


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.out = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x, cache):
        cache.keys = self.key(x) if cache.keys is None else torch.cat([cache.keys, self.key(x)])
        return Output(self.out(x), cache)


class TestCalls:
    def test_a_cache_is_a_result_and_the_users_stays_as_it_is(self):
        cache = Cache()
        assert inspector.locate(Decoder(), (X, cache), on=negating("key.weight")).findings["module"].tolist() == ["key"]
        assert cache.keys is None

    def test_a_cache_that_runs_share_carries_on(self):
        diagnosis = inspector.locate(Decoder(), [(X, cache := Cache()), (X, cache)], on=eager())
        assert (diagnosis.verdict, diagnosis.dump.outputs(1)[1].shape) == ("healthy", (16, 16))
        with pytest.raises(InspectorError, match="the runs pass other arguments"):
            inspector.locate(Decoder(), [(X, cache), (X, cache)], on=plain)

    def test_one_tensor_for_two_arguments_in_one_run_only(self):
        assert inspector.locate(nn.CosineSimilarity(), [(X, X), (X, X.flip(0))], on=plain).verdict == "healthy"

    def test_a_deep_copy_of_a_program(self):
        program = copy.deepcopy(torch.export.export(nn.Sequential(nn.Linear(16, 16)), (X,)))
        assert inspector.locate(program, X, on=negating("0.bias")).findings["module"].tolist() == ["0"]

    def test_sizes_down_to_one(self):
        diagnosis = inspector.locate(around(lambda self, x: x.tanh()), [X[:1], X, X[:3]], on=negating("2.weight"))
        assert diagnosis.findings[["run", "module"]].values.tolist() == [[0, "2"], [1, "2"], [2, "2"]]

    def test_sizes_that_one_export_cannot_serve(self):
        model = Step(lambda self, x: sum(x.unbind()))
        with pytest.raises(InspectorError, match=r"one export does not serve all the runs: run \d has float32"):
            inspector.locate(model, [X, X[:3]], on=plain)
        assert inspector.locate(model, [X, X[:3]], on=eager()).verdict == "healthy"

    def test_padding_of_torchs_own_encoder(self):
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
        inputs = {"src": X.view(2, 4, 16), "src_key_padding_mask": torch.arange(4) >= torch.tensor([[2], [4]])}
        assert inspector.locate(model, inputs, on=plain).verdict == "healthy"

    @pytest.mark.parametrize("signs", [[1], [1, -1]], ids=["one branch", "both"])
    def test_a_branch(self, signs):
        def choosing(self, x):
            def inner(x):
                return torch.cond(x.sum() > 1e9, self.other, self.deep, (x,))

            return torch.cond(x.sum() > 0, inner, self.other, (x,))

        model, runs = Step(choosing), [X.abs() * sign for sign in signs]
        model.deep, model.other = around(lambda self, x: x.tanh()), nn.Linear(16, 16)
        assert inspector.locate(model, runs, on=plain).verdict == "healthy"
        diagnosis = inspector.locate(model, runs, on=negating("deep.0.weight"))
        (layers,) = diagnosis.culprits["layers"]
        assert layers == ["deep.0"] if len(signs) == 1 else "deep.0" in layers and "other" not in layers

    def test_vmap(self):
        model = around(lambda self, x: torch.vmap(self.layer)(x))
        model[1].layer = nn.Linear(16, 16)
        assert inspector.locate(model, X, on=plain).verdict == "healthy"
        assert inspector.locate(model, X, on=negating("1.layer.bias")).findings["module"].tolist() == ["1.layer"]

    def test_an_operator_with_no_reference(self):
        def looping(self, x):
            return torch.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, self.layer(x)), (torch.tensor(0), x))[1]

        model = around(looping)
        model[1].layer = nn.Linear(16, 16)
        verdicts = [inspector.locate(model, X, on=target).verdict for target in (eager(), plain)]
        assert verdicts == ["healthy", "inconclusive"]
        assert places(inspector.locate(model, X, on=negating("1.layer.weight"))) == [["output", "1", "wrong values"]]

    def test_an_autocast_region(self):
        def narrow(self, x):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                return self.layer(x).float()

        model = around(narrow)
        model[1].layer = nn.Linear(16, 16)
        assert inspector.locate(model, X, on=plain).verdict == "healthy"
        assert inspector.locate(model, X, on=negating("1.layer.weight")).findings["module"].tolist() == ["1.layer"]


class TestNoHarm:
    def test_weights_lists_and_plain_tensors(self):
        def remembering(self, x):
            self.history.append(x)
            self.last[:] = x[0].detach()
            return x

        model = nn.Sequential(nn.Embedding(10, 16, max_norm=0.5), Step(remembering))
        model[1].history, model[1].last = [], torch.zeros(16)
        weight = model[0].weight.detach().clone()
        inspector.locate(model, torch.tensor([1, 2]), on=eager(dtype=torch.float16))
        assert (torch.equal(model[0].weight, weight), model[1].history, bool(model[1].last.any())) == (True, [], False)

    @pytest.mark.filterwarnings("ignore::FutureWarning")
    def test_a_model_that_deepcopy_refuses(self):
        model = around(lambda self, x: x)
        model[1].steps, model[2] = (step for step in range(3)), nn.utils.weight_norm(model[2])
        assert inspector.locate(model, X, on=eager()).verdict == "healthy"

    def test_a_forward_method_that_was_wrapped_on_the_instance(self):
        model = around(lambda self, x: self.seen.add_(1) * x)
        model[1].register_buffer("seen", torch.zeros(()))
        model.forward = torch.no_grad()(model.forward)
        assert inspector.locate(model, X, on=eager(dtype=torch.bfloat16)).verdict == "healthy"
        assert inspector.locate(model, X, on=negating("2.weight")).findings["module"].tolist() == ["2"]
        assert model[1].seen == 0

    def test_a_model_that_reaches_itself_from_outside_is_refused(self):
        registry = {}
        registry["model"] = around(lambda self, x: registry["model"][2](x))
        with pytest.raises(InspectorError, match="still calls the original's 2"):
            inspector.locate(registry["model"], X, on=eager())

    def test_torchs_cond_still_works_afterwards(self):
        model = unexportable(around(lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))))
        with torch.no_grad():
            assert inspector.locate(model, X, on=eager()).verdict == "healthy"
            assert model(X[:3]).shape == (3, 16)

    def test_the_random_states(self):
        model = around(lambda self, x: x * random.random() * np.random.rand() + torch.rand(()))
        before = random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()
        assert inspector.locate(model, X, on=eager()).verdict == "healthy"
        assert (random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()) == before

    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    def test_torchscript_and_unflattened_programs(self):
        model = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
        for form in (torch.jit.script(model), torch.export.unflatten(torch.export.export(model, (X,)))):
            assert inspector.locate(form, X, on=eager()).verdict == "healthy"
        findings = inspector.locate(torch.jit.script(model), X, on=compiled()).findings
        assert findings["cause"].tolist() == ["not compiled"]

    @pytest.mark.parametrize("hangs_in", ["compiling", "running"])
    def test_a_target_that_hangs_ends_in_a_finding(self, hangs_in):
        def hang(*_):
            while True:
                with contextlib.suppress(Exception):
                    time.sleep(60)

        target = hang if hangs_in == "compiling" else lambda program: hang
        findings = inspector.locate(nn.Tanh(), [X, X], on=target, timeout=0.2).findings
        assert findings[["stage", "run", "cause"]].values.tolist() == [["failure", 0, "time limit"]]

    def test_a_limit_that_is_none(self):
        with pytest.raises(InspectorError, match="give seconds above 0"):
            inspector.locate(nn.Tanh(), X, on=eager(), timeout=0)

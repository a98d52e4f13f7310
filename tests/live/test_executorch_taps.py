"""Dumps of programs that ExecuTorch's own intermediate_output_tap has tapped."""

import copy

import pytest
import torch
from capture import quantize
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import intermediate_output_tap as tap
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import nn

import inspector


def lowered(model, x, reducer, selector):
    program, _ = tap.tap_intermediate_outputs_(torch.export.export(model, (x,)), (selector, reducer))
    program = torch.export.export(program.module(), (x,))  # the taps have no shapes, which a record needs
    config = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge_transform_and_lower(
        program, partitioner=[XnnpackPartitioner()], compile_config=config, generate_etrecord=True
    )
    tap.strip_taps_(edge)
    return edge.to_executorch()


def diagnosis(folder, reducer, is_int8, is_faulty):
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())]
    model, x = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 36, 4)).eval(), torch.randn(1, 8, 6, 6)
    selector = tap.select_by_op_type("aten.relu.default")
    if is_int8:
        model = quantize(model, (x,), dynamic=False)
        selector = tap.select_by_op_type(".quantize_per_tensor.default")
    twin = copy.deepcopy(model)
    if is_faulty:
        twin.get_parameter("2.bias").data += 0.05
    lowered(model, x, reducer, selector).get_etrecord().save(folder / "model.etrecord")
    content = lowered(twin, x, reducer, selector).buffer
    program = Runtime.get().load_program(content, enable_etdump=True, debug_buffer_size=4 << 20)
    program.load_method("forward").execute((x,))
    program.write_etdump_result_to_file(str(folder / "model.etdp"), str(folder / "debug.bin"))
    torch.save((x,), folder / "inputs.pt")
    return inspector.load(folder).diagnose()


@pytest.mark.parametrize("is_int8", [False, True], ids=["float32", "int8"])
@pytest.mark.parametrize("reducer", [tap.FULL_TENSOR, tap.STATS], ids=["tensors", "statistics"])
class TestTapByTap:
    def test_a_sound_run_is_healthy(self, tmp_path, reducer, is_int8):
        found = diagnosis(tmp_path, reducer, is_int8, is_faulty=False)
        assert found.verdict == "healthy", found

    def test_only_the_faulty_layer_is_blamed(self, tmp_path, reducer, is_int8):
        found = diagnosis(tmp_path, reducer, is_int8, is_faulty=True)
        assert found.culprits["layers"].tolist() == [["2", "3"]], found
        assert found.findings["module"].tolist() == ["2"]

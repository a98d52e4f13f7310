"""Code that keeps layers off a delegate, so that ExecuTorch's CPU kernels run them."""

import copy
from collections.abc import Iterator
from typing import Any

from inspector.ir.change import Change, Fault, Point, set_literal
from inspector.targets.toolchain import module_choices

_HEAD = """\
# Before to_edge_transform_and_lower(program, partitioner=partitioners), keep these modules off the delegate.
def is_on_cpu(node, on_cpu={}):
    modules = [path for path, _ in node.meta.get("nn_module_stack", {{}}).values()] or [""]
    return modules[-1] in on_cpu
"""
# XNNPACK's asks a config about each operator, and takes a quantized or fused pattern whole.
_BY_CONFIGS = """\
for partitioner in partitioners:
    for config in partitioner.target_partitioner_configs.values():
        def is_delegated(node, program, takes=config.check_constraints, is_on_cpu=is_on_cpu):
            return not is_on_cpu(node) and takes(node, program)
        config.check_constraints = is_delegated"""
# Others have no common option. Their partitions are made anew, since a gap in one would make it a cycle.
_BY_TAGS = """\
from executorch.exir.backend.canonical_partitioners.pattern_op_partitioner import generate_partitions_from_list_of_nodes
from executorch.exir.backend.utils import tag_constant_data
for partitioner in partitioners:
    def partition(program, earlier=partitioner.partition, is_on_cpu=is_on_cpu):
        result = earlier(program)
        program, delegates = result.tagged_exported_program, result.partition_tags
        tags = {node: node.meta.pop("delegation_tag", None) for node in program.graph.nodes}
        result.partition_tags = {}
        for tag, delegate in delegates.items():
            nodes = [node for node in tags if tags[node] == tag and node.op == "call_function" and not is_on_cpu(node)]
            for part in generate_partitions_from_list_of_nodes(program.graph_module, [nodes]):
                result.partition_tags[f"{tag}_{part.id}"] = delegate
                for node in part.nodes:
                    node.meta["delegation_tag"] = f"{tag}_{part.id}"
        tag_constant_data(program)
        return result
    partitioner.partition = partition"""


def off_the_delegate(partitioners: list[Any], faults: list[Fault]) -> Iterator[Change]:
    have_configs = all(hasattr(partitioner, "target_partitioner_configs") for partitioner in partitioners)
    for modules in module_choices(faults) if partitioners else ():
        code = _HEAD.format(set_literal(modules)) + (_BY_CONFIGS if have_configs else _BY_TAGS)
        yield Change("off the delegate", Point.TOOLCHAIN, code, modules)


def editable_copy(partitioner: Any) -> Any:
    """As deep as the code reaches. One that has been used holds a graph, which deepcopy fails on."""
    duplicate = copy.copy(partitioner)
    if configs := getattr(partitioner, "target_partitioner_configs", None):
        duplicate.target_partitioner_configs = {name: copy.copy(config) for name, config in configs.items()}
    return duplicate

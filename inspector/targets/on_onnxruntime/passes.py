"""The passes of the exporter's optimizer and of ONNX Runtime's, by the names that turn them off."""

import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from inspector.io.extras import optional_module

_FOLDING = "constant folding"

# ONNX Runtime cannot list its own, and ignores a name that it does not have. The widest in their effects come last.
_RUNTIME_PASSES = """
    AttentionFusion BiasDropoutFusion BiasGeluFusion BiasSkipLayerNormFusion BiasSoftmaxFusion CastChainElimination
    CastElimination ClipQuantRewrite ConvActivationFusion ConvAddActivationFusion ConvAddFusion ConvBNFusion
    ConvMulFusion DQMatMulNBitsFusion DivMulFusion DoubleQDQPairsRemover DynamicQuantizeMatMulFusion EliminateDropout
    EliminateIdentity EliminateSlice EmbedLayerNormFusion ExpandElimination FastGeluFusion FuseReluClip
    GatherSliceToSplitFusion GatherToSliceFusion GeluFusionL1 GeluFusionL2 GemmActivationFusion GemmSumFusion
    GemmTransposeFusion GroupQueryAttentionFusion LabelEncoderFusion LayerNormFusionL1 LayerNormFusionL2
    MatMulActivationFusion MatMulAddFusion MatMulIntegerToFloatFusion MatMulNBitsFusion MatMulScaleFusion
    MatMul_BatchNormalization_Fusion MatmulTransposeFusion NoopElimination NotWhereFusion Pad_Fusion
    PreShapeNodeElimination QuickGeluFusion ReluQuantRewrite ReshapeFusion SimplifiedLayerNormFusion
    SkipLayerNormFusion SliceConcatToSpaceToDepthFusion SwiGluFusion UnsqueezeElimination WeightBiasQuantization
    QDQFinalCleanupTransformer QDQPropagationTransformer QDQS8ToU8Transformer QDQSelectorActionTransformer
    NchwcTransformer NhwcTransformer TransposeOptimizer CommonSubexpressionElimination ConstantSharing ConstantFolding
"""


def runtime_passes() -> list[str]:
    return _RUNTIME_PASSES.split()


def exporter_passes() -> list[str]:
    return [*dict.fromkeys(name for name, _ in _named_rules()), _FOLDING]


@contextmanager
def exporter_without(passes: Collection[str]) -> Iterator[None]:
    """onnxscript has no switch for its rules. It needs at least one, so a rule that matches nothing stays."""
    rewriter = optional_module("onnxscript.rewriter", "onnxruntime")
    folding = optional_module("onnxscript.optimizer._constant_folding", "onnxruntime").FoldConstantsPass
    ir = optional_module("onnx_ir", "onnxruntime")
    idle = rewriter.RewriteRule(lambda op, x: op.NoSuchOperator(x), lambda op, x: op.Identity(x))
    kept = (idle, *(rule for name, rule in _named_rules() if name not in passes))
    call = (lambda self, model: ir.passes.PassResult(model, False)) if _FOLDING in passes else folding.call
    with patch.object(rewriter, "_DEFAULT_REWRITE_RULES", kept), patch.object(folding, "call", call):
        yield


def _named_rules() -> list[tuple[str, Any]]:
    """A rule goes by its variable in onnxscript, as `add_0_rule`. So do its copies for exchanged operands."""
    rules = vars(optional_module("onnxscript.rewriter", "onnxruntime"))["_DEFAULT_REWRITE_RULES"]
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("onnxscript.rewriter.rules.")]
    variables = [entry for module in modules for entry in vars(module).items() if isinstance(entry[1], type(rules[0]))]
    names = {_pattern(rule): name for name, rule in variables} | {id(rule): name for name, rule in variables}
    return [(names.get(id(rule)) or rule.name or names.get(_pattern(rule), "a rewrite rule"), rule) for rule in rules]


def _pattern(rule: Any) -> object:
    """The words of what it matches, in any order."""
    return tuple(sorted(re.findall(r"\w+", re.sub(r"anonymous:\d+", "", str(vars(rule)["_target_pattern"])))))

"""Captures bugs of every stage, and sound runs that resemble them: `python bugs.py FOLDER [CASE...]`.

Needs executorch==1.5.1. #N is a thread in pytorch/executorch's tracker. In truth.json, `stages` are those that a
diagnosis may name, the first finding's first, and `off_from_eager` is the worst relative L2 error of an output.
"""

import copy
import math

import torch
from bug_capture import Case, Overlap, Rewrite, faulty, main, sound
from executorch.backends.transforms.addmm_mm_to_linear import AddmmToLinearTransform
from executorch.backends.transforms.fuse_batch_norm_with_conv import FuseBatchNormWithConvPass
from executorch.backends.transforms.remove_permutes_around_elementwise_ops import RemovePermutesAroundElementwiseOps
from executorch.backends.xnnpack.partition.config.gemm_configs import AddmmConfig
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.dialects._ops import ops
from flows import UNCHECKED, Net, channels_last
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

EDGE = ops.edge.aten


def cnn():
    return Net(lambda m, x: m.last(m.first(x).relu()), first=nn.Conv2d(3, 4, 3), last=nn.Conv2d(4, 2, 1))


def mlp():
    return Net(lambda m, x: m.last(m.first(x).tanh()), first=nn.Linear(8, 8), last=nn.Linear(8, 4))


def photo():
    return (torch.rand(1, 3, 6, 6),)


def rows(count=3):
    return (torch.randn(count, 8),)


def conv_and_norm(conv):
    norm = nn.BatchNorm2d(conv.out_channels)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.2, 3)
    return Net(lambda m, x: m.norm(m.conv(x)).tanh(), conv=conv, norm=norm)


def applying(*passes):
    return lambda edge: edge.transform(list(passes), UNCHECKED)


# Inputs


@faulty("A contiguous tensor is given to a channels-last method", "input")
def input_contiguous():
    return Case(cnn(), (channels_last(1, 3, 6, 5),), [(torch.randn(1, 3, 6, 5),)])


@faulty("A contiguous tensor is given to a channels-last method, in the second run only", "input")
def input_contiguous_xnnpack():
    example = (channels_last(1, 3, 6, 5),)
    return Case(cnn(), example, [example, (torch.randn(1, 3, 6, 5),)], xnnpack=True)


def swapped(**options):
    model = Net(lambda m, query, key: m.first(query) - key.sigmoid(), first=nn.Linear(8, 8))
    return Case(model, (*rows(), *rows()), garble=lambda query, key: (key, query), **options)


@faulty("The device gets its two arguments in the other order", "input")
def input_swapped():
    return swapped()


@faulty("The device gets its two arguments in the other order", "input")
def input_swapped_xnnpack():
    return swapped(xnnpack=True)


@faulty("The device gets the image with height and width exchanged", "input")
def input_transposed():
    return Case(cnn(), photo(), garble=lambda x: (x.mT.contiguous(),))


@faulty("The device gets interleaved pixels as if they were planes", "input")
def input_interleaved_xnnpack():
    return Case(cnn(), photo(), garble=lambda x: (x.permute(0, 2, 3, 1).contiguous().view(x.shape),), xnnpack=True)


@faulty("The device gets BGR for RGB", "input")
def input_bgr_xnnpack():
    return Case(cnn(), photo(), garble=lambda x: (x.flip(1),), xnnpack=True)


@faulty("The device gets 0..255 for 0..1", "input")
def input_0_to_255():
    return Case(cnn(), photo(), garble=lambda x: (x * 255,))


@faulty("The device gets the image without its normalisation by channel", "input")
def input_not_normalised_xnnpack():
    mean, deviation = torch.tensor([[0.49, 0.46, 0.41], [0.23, 0.22, 0.25]]).view(2, 3, 1, 1)
    return Case(cnn(), ((photo()[0] - mean) / deviation,), garble=lambda x: (x * deviation + mean,), xnnpack=True)


@faulty("Two rows are under the bound of four, which let the export drop a branch", "input")
def input_under_bound():
    def body(m, x):
        y = m.first(x)
        return y - y.mean(0) if x.shape[0] >= 4 else y

    shapes = (({0: Dim("rows", min=4, max=8)},),)
    return Case(Net(body, first=nn.Linear(8, 4)), rows(5), [rows(6), rows(2)], dynamic_shapes=shapes)


@faulty("Seven rows are not the even number that the export assumed", "input")
def input_off_derived_dim():
    model = Net(lambda m, x: x.tanh().sum(0) * (x.shape[0] % 2 + 1))
    return Case(model, rows(6), [rows(7)], dynamic_shapes=(({0: 2 * Dim("pairs", min=2, max=8)},),))


@faulty("Two sizes that the export took as equal differ, so one mean has the other's divisor", "input")
def input_dims_unequal():
    model = Net(lambda m, x, y: x.sum(0) / x.shape[0] + y.sum(0) / y.shape[0])
    shared = {0: Dim("rows", max=8)}
    return Case(model, (*rows(4), *rows(4)), [(*rows(3), *rows(6))], dynamic_shapes=((shared, shared),))


@faulty("The second of three runs is over the bound, and never starts", "input", "failure")
def input_over_bound_xnnpack():
    shapes = (({0: Dim("rows", max=6)},),)
    return Case(mlp(), rows(), [rows(2), rows(7), rows(5)], dynamic_shapes=shapes, xnnpack=True)


@faulty("The ids are int32 for int64, so the only run never starts", "input", "failure")
def input_wrong_dtype():
    ids = torch.tensor([1, 4, 2])
    return Case(Net(lambda m, ids: m.table(ids).tanh(), table=nn.Embedding(6, 4)), (ids,), [(ids.int(),)])


@faulty("The second of three runs has another static shape, and never starts", "input", "failure")
def input_wrong_shape():
    return Case(mlp(), rows(), [rows(), rows(2), rows()])


# Exports


@faulty("A pass takes softmax over the wrong dim", "export", op="softmax")
def pass_wrong_dim():
    model = Net(lambda m, x: m.first(x).softmax(1) + 1, first=nn.Linear(8, 4))
    return Case(model, rows(4), passes=[Rewrite(EDGE._softmax.default, lambda emit, x, _, half: emit(x, 0, half))])


@faulty("A pass drops a ReLU", "export")
def pass_drops_operator_xnnpack():
    return Case(cnn(), photo(), passes=[Rewrite(EDGE.relu.default, lambda _, x: x)], xnnpack=True)


@faulty("A pass gives leaky ReLU its default slope", "export", op="leaky_relu")
def pass_wrong_constant_xnnpack():
    model = Net(lambda m, x: F.leaky_relu(m.first(x), 0.2), first=nn.Linear(8, 4))
    passes = [Rewrite(EDGE.leaky_relu.default, lambda emit, x, _: emit(x, 0.01))]
    return Case(model, rows(), passes=passes, xnnpack=True)


@faulty("A pass folds two permutes away that do not cancel", "export")
def pass_wrong_fold():
    model = Net(lambda m, x: x.permute(1, 2, 0).tanh().permute(1, 2, 0) + x)
    return Case(model, (torch.randn(3, 3, 3),), passes=[Rewrite(EDGE.permute_copy.default, lambda _, x, order: x)])


def scaled_addmm():
    return Net(lambda m, x: torch.addmm(m.first.bias, x, m.first.weight.t(), alpha=0.5).tanh(), first=nn.Linear(8, 4))


@faulty("ExecuTorch's AddmmToLinearTransform loses addmm's alpha", "export")
def pass_loses_alpha():
    return Case(scaled_addmm(), rows(), passes=[AddmmToLinearTransform()])


@faulty("to_edge casts the factor 1e-8 to float16, where it is 0", "export", "precision", op="mul")
def scalar_underflows_in_to_edge():
    return Case(Net(lambda m, x: x.abs() * 1e-8), ((torch.rand(3, 8) * 3e4 + 1e4).half(),), tolerance=1e-2)


@faulty("The program does not keep the first value of a buffer that the model writes", "export")
def buffer_loses_first_value():
    model = Net(lambda m, x: m.level.add_(x).tanh(), level=torch.full((3, 8), 0.75))
    return Case(model, rows(), [rows(), rows()])


@faulty("After the record was made, a pass raises a clamp's upper bound", "export", op="hardtanh")
def late_argument():
    model = Net(lambda m, x: m.last(F.hardtanh(x, -0.5, 0.5)), last=nn.Linear(8, 4))
    return Case(model, rows(), late=applying(Rewrite(EDGE.hardtanh.default, lambda emit, x, low, _: emit(x, low, 6.0))))


@faulty("After the record was made, a pass turns tanh into sigmoid", "export")
def late_operator():
    return Case(
        mlp(), rows(), late=applying(Rewrite(EDGE.tanh.default, lambda emit, x: emit(x, op=EDGE.sigmoid.default)))
    )


@faulty("After the record was made, a pass drops a ReLU", "export")
def late_dropped_operator():
    return Case(cnn(), photo(), late=applying(Rewrite(EDGE.relu.default, lambda _, x: x)))


@faulty("After the record was made, a pass mirrors a convolution's filters", "export", op="convolution", module="first")
def late_constant():
    def mirror(edge):
        weights = edge.exported_program().state_dict
        weights["first.weight"] = nn.Parameter(weights["first.weight"].flip(2, 3))
        return edge

    return Case(cnn(), photo(), late=mirror)


def fold_batch_norm(edge):
    return edge.transform([FuseBatchNormWithConvPass(edge.exported_program())], UNCHECKED)


@faulty("After the record was made, FuseBatchNormWithConvPass scales a transposed filter's wrong axis", "export")
def late_wrong_fold():
    return Case(conv_and_norm(nn.ConvTranspose2d(3, 3, 2)), photo(), late=fold_batch_norm)


def around_permutes(body, *shape, **options):
    """RemovePermutesAroundElementwiseOps runs after the record was made. `body` works between the two permutes."""

    def whole(m, x, y):
        inner = body(m, m.first(x).permute(0, 3, 1, 2), y.permute(0, 3, 1, 2))
        return m.last(inner.permute(0, 2, 3, 1).erf())

    model = Net(whole, first=nn.Linear(shape[-1], shape[-1]), last=nn.Linear(shape[-1], 2))
    model.register_buffer("bias", torch.randn(shape[3], *shape[1:3]))
    return Case(model, tuple(torch.randn(2, *shape)), late=applying(RemovePermutesAroundElementwiseOps()), **options)


@faulty("After the record was made, a pass reshapes a constant that it should permute (#22165)", "export", op="add")
def late_scrambled_constant_of_a_cube():
    return around_permutes(lambda m, x, y: (x + m.bias) * y, 1, 3, 3, 3)


@sound("After the record was made, a pass removes permutes, and changes the dimension of a cat")
def sound_late_removed_permutes():
    return around_permutes(lambda m, x, y: torch.cat([x * y, y], 2).clamp(-1, 1), 1, 4, 5, 3)


@sound("After the record was made, a pass removes permutes that change no shape")
def sound_late_removed_permutes_of_a_cube():
    return around_permutes(lambda m, x, y: (x + y).clamp(-1, 1), 1, 3, 3, 3)


@sound("After the record was made, a pass puts an erf between two permutes, beside delegates")
def sound_late_added_permutes_xnnpack():
    def transposed(emit, x):
        return emit(emit(emit(x, [1, 0], op=EDGE.permute_copy.default)), [1, 0], op=EDGE.permute_copy.default)

    def late(edge):
        edge = applying(Rewrite(EDGE.erf.default, transposed))(edge)
        return edge.to_backend(XnnpackPartitioner(configs=[AddmmConfig]))

    model = Net(lambda m, x: m.last(m.first(x).erf()), first=nn.Linear(8, 8), last=nn.Linear(8, 4))
    return Case(model, rows(), late=late)


@faulty(
    "The second of three calls passes every other column of a tensor, which the runtime refuses", "input", "failure"
)
def input_sliced():
    return Case(mlp(), rows(), [rows(), (torch.randn(3, 16)[:, ::2],), rows()])


@faulty("One layer's checkpoint was not loaded before the export; the stored outputs are the trained model's", "export")
def references_differ():
    trained = mlp()
    model = copy.deepcopy(trained)
    model.last.reset_parameters()
    return Case(model, rows(), meant=trained, references="updated")


@faulty("The model takes another path while it is exported; the bundled outputs are eager's", "export")
def references_differ_bundled_xnnpack():
    def body(m, x):
        y = m.first(x)
        return y.relu() if torch.compiler.is_exporting() else F.softplus(y, beta=4)

    return Case(Net(body, first=nn.Linear(8, 4)), rows(), [rows(), rows()], references="bundled", xnnpack=True)


# Precision


def in_float16(model, *arguments, **options):
    return Case(model.half(), tuple(argument.half() for argument in arguments), tolerance=1e-2, **options)


@faulty("A sum overflows float16, and the shares that it divides become 0", "precision", op="sum")
def sum_overflows():
    weights = torch.rand(3, 32) * torch.tensor([[1], [8000], [10]])
    return in_float16(Net(lambda m, x: x / x.sum(1, keepdim=True)), weights)


@faulty("exp overflows float16 in a softplus, and a clamp hides the Inf", "precision", op="exp")
def exp_overflows():
    return in_float16(Net(lambda m, x: x.exp().log1p().clamp(max=30)), torch.linspace(-4, 16, 24).view(3, 8))


@faulty("Squares underflow float16, so a root mean square is 0", "precision", op="mul")
def square_underflows():
    return in_float16(Net(lambda m, x: (x * x).mean(1).sqrt()), torch.rand(3, 8) * 1e-4)


@faulty("A product overflows float16 inside XNNPACK, and the quotient is 0", "precision", op="mul")
def product_overflows_xnnpack():
    return in_float16(Net(lambda m, x, y: x / (x * y)), *(torch.rand(2, 3, 8) * 300 + 100), xnnpack=True)


@faulty("A product underflows float16 inside XNNPACK, before it is scaled up", "precision", op="mul")
def product_underflows_xnnpack():
    model = Net(lambda m, x, y: x * y * m.gain, gain=torch.full((8,), 3e4))
    return in_float16(model, *(torch.rand(2, 3, 8) * 2e-4), xnnpack=True)


# Failures


def picking(body, good, bad, **options):
    (x,) = rows()
    return Case(Net(body), (x, torch.tensor(good)), [(x, torch.tensor(bad))], **options)


@faulty("An index of gather is out of range", "failure", op="gather")
def gather_out_of_range():
    return picking(lambda m, x, index: x.tanh().gather(1, index).exp(), [[0], [7], [2]], [[0], [8], [2]])


@faulty("An index is out of range, after a delegate that ran", "failure", op="index")
def index_out_of_range_xnnpack():
    return picking(lambda m, x, index: x.sigmoid()[index].relu(), [0, 2], [0, 5], xnnpack=True)


@faulty("An index is out of range, in a run with no debug buffer", "failure", op="index_select")
def index_out_of_range_no_buffer():
    return picking(lambda m, x, index: x.tanh().index_select(1, index).exp(), [1, 3], [1, 9], buffer_bytes=0)


@faulty("The second of three runs writes past the end of a cache", "failure", op="index_put")
def cache_overrun():
    def body(m, x, position):
        m.cache[position] = x.tanh()
        return m.cache.sum(0)

    runs = [(*rows(1), torch.tensor([position])) for position in (0, 4, 1)]
    return Case(Net(body, cache=torch.zeros(4, 8)), runs[0], runs)


@faulty("An index of scatter_add is out of range, in float16", "failure", op="scatter_add")
def scatter_out_of_range_float16():
    model = Net(lambda m, x, index: x.tanh().scatter_add(1, index, x).exp())
    x = rows()[0].half()
    return Case(model, (x, torch.tensor([[0], [1], [2]])), [(x, torch.tensor([[0], [11], [2]]))])


@faulty("An integer is divided by zero", "failure", op="div")
def integer_division_by_zero():
    model, x = Net(lambda m, x, y: torch.div(x.abs(), y, rounding_mode="trunc")), torch.tensor([7, -8, 9])
    return Case(model, (x, torch.tensor([2, 3, 4])), [(x, torch.tensor([2, 0, 4]))])


@faulty("softmax refuses a channels-last tensor", "failure", op="softmax")
def softmax_refuses_dim_order():
    return Case(Net(lambda m, x: x.tanh().softmax(1)), (channels_last(2, 3, 4, 5),))


@faulty("Two sizes that must be equal differ in the second run, and XNNPACK returns an error", "input", "failure")
def delegate_returns_error():
    example = (*rows(4), *rows(4))
    shapes = (({0: Dim.AUTO(max=8)}, {0: Dim.AUTO(max=8)}),)
    model = Net(lambda m, x, y: x.sin() + y)
    return Case(model, example, [example, (*rows(3), *rows(5))], dynamic_shapes=shapes, xnnpack=True)


@faulty("The runtime has no kernel for cummax, so the method does not load", "failure")
def method_does_not_load_xnnpack():
    return Case(Net(lambda m, x: m.first(x).cummax(1).values, first=nn.Linear(8, 4)), rows(), xnnpack=True)


# Memory


def overlapping(model, *places, **options):
    return Case(model, rows(4), config={"memory_planning_pass": Overlap(*places)}, **options)


def two_results():
    return Net(lambda m, x: (x.sin(), x.exp().sum(0)))


@faulty("exp is planned over sin's result, which is then returned", "memory")
def overwritten_output():
    return overlapping(two_results(), "aten_sin_default", "aten_exp_default")


@faulty("exp is planned over the last quarter of sin's result, which is then returned", "memory")
def overwritten_output_partly():
    return overlapping(two_results(), "aten_sin_default", "aten_exp_default", 96)


@faulty("cos is planned over half of sin's result, which mul then reads", "memory")
def overwritten_operand_partly():
    return overlapping(Net(lambda m, x: x.sin() * x.cos().exp()), "aten_sin_default", "aten_cos_default", 64)


@faulty("erf is planned over atan's result, which a delegate then reads", "memory")
def overwritten_before_delegate():
    model = Net(lambda m, x: m.last(x.atan() + x.erf().sinh()), last=nn.Linear(8, 4))
    return overlapping(model, "aten_atan_default", "aten_erf_default", xnnpack=True)


@faulty("A delegate's result is planned over half of atan's, which atan2 then reads", "memory")
def overwritten_by_delegate():
    def body(m, x):
        y = x.atan()
        return torch.atan2(y, m.first(y.erf()).sinh())

    places = "aten_atan_default", "executorch_call_delegate", 64
    return overlapping(Net(body, first=nn.Linear(8, 8)), *places, xnnpack=True)


@faulty("The second cond is planned over the first one's result, which is then returned (#21490)", "memory")
def overwritten_branch_output():
    def body(m, x):
        first = torch.cond(x.mean() > 0, lambda v: v.tanh(), lambda v: v.abs(), [x])
        return first, torch.cond(x.amax() > 9, lambda v: v.sqrt(), lambda v: v.erf(), [x + 1])

    return Case(Net(body), (torch.rand(3, 8),))


# Kernels


def ignores_dim_order(name, op, body, thread="", **parts):
    def make():
        return Case(Net(body, **parts), (channels_last(2, 4, 4, 6),))

    make.__name__ = f"{name}_ignores_dim_order"
    faulty(f"{op} ignores the dim order{thread}", "kernel", op=op, causes=["dim order ignored"])(make)


ignores_dim_order("flip", "flip", lambda m, x: x.tanh().flip(1).exp())
ignores_dim_order("log_softmax", "log_softmax", lambda m, x: x.tanh().log_softmax(1))
ignores_dim_order("pad", "constant_pad_nd", lambda m, x: F.pad(x.tanh(), (1, 1)).exp(), " (#21865)")
ignores_dim_order("cat", "cat", lambda m, x: torch.cat([x.tanh(), x.sin()], 1).exp(), " (#21865)")
ignores_dim_order("layer_norm", "layer_norm", lambda m, x: m.norm(x.tanh()), " (#21866)", norm=nn.LayerNorm(6))


@faulty(
    "Layer norm's variance cancels at a large mean", "kernel", op="layer_norm", module="norm", causes=["cancellation"]
)
def layer_norm_cancels():
    model = Net(lambda m, x: m.last(m.norm(x)), norm=nn.LayerNorm(16), last=nn.Linear(16, 4))
    return Case(model, (torch.randn(3, 16) * 0.1 + 100,), tolerance=1e-2)


@faulty("Instance norm's variance cancels at a large mean", "kernel", op="batch_norm", causes=["cancellation"])
def instance_norm_cancels():
    model = Net(lambda m, x: m.norm(x).tanh(), norm=nn.InstanceNorm2d(2))
    return Case(model, (torch.randn(1, 2, 8, 8) * 0.1 + 100,), tolerance=1e-2)


def holding(value, *shape):
    x = torch.rand(shape) + 0.5
    x.view(-1)[0] = value
    return x


@faulty("XNNPACK's maximum swallows a NaN", "kernel", op="maximum", causes=["NaN handling"])
def maximum_swallows_nan_xnnpack():
    return Case(Net(lambda m, x, y: torch.maximum(x, y).atan()), (holding(math.nan, 3, 8), *rows()), xnnpack=True)


@faulty("XNNPACK's max pooling turns a NaN into -Inf", "kernel", op="max_pool2d", causes=["NaN handling"])
def max_pool_swallows_nan_xnnpack():
    return Case(Net(lambda m, x: F.max_pool2d(x, 2).atan()), (holding(math.nan, 1, 1, 4, 4),), xnnpack=True)


@faulty("XNNPACK's square root of Inf is NaN", "kernel", op="sqrt", causes=["NaN handling"])
def sqrt_changes_inf_xnnpack():
    return Case(Net(lambda m, x: x.sqrt().atan()), (holding(math.inf, 3, 8),), xnnpack=True)


@faulty("XNNPACK's logarithm of Inf is finite", "kernel", op="log", causes=["NaN handling"])
def log_changes_inf_xnnpack():
    return Case(Net(lambda m, x: x.log()), (holding(math.inf, 3, 8),), xnnpack=True)


@faulty("The sign of a NaN is NaN, where torch gives 0", "kernel", op="sign", causes=["NaN handling"])
def sign_keeps_nan():
    return Case(Net(lambda m, x: x.sign().exp()), (holding(math.nan, 3, 8),))


@faulty("An integer remainder has the dividend's sign", "kernel", op="remainder", causes=["integer semantics"])
def remainder_sign():
    return Case(Net(lambda m, position: (position - 5) % 4 * 2), (torch.arange(12),))


def beyond_float64():
    return torch.arange(12) * 7 + 2**55


@faulty("fmod takes int64 through floating point", "kernel", op="fmod", causes=["integer semantics"])
def fmod_through_float():
    return Case(Net(lambda m, key: key.fmod(10) + 1), (beyond_float64(),))


@faulty("Truncating division takes int64 through floating point", "kernel", op="div", causes=["integer semantics"])
def division_through_float():
    model = Net(lambda m, x, y: torch.div(x, y, rounding_mode="trunc"))
    return Case(model, (beyond_float64(), torch.full((12,), 3)), tolerance=0)


# Sound runs


@sound("Batch norm is folded into a convolution after the record was made")
def sound_folded_batch_norm():
    return Case(conv_and_norm(nn.Conv2d(3, 4, 3, bias=False)), photo(), late=fold_batch_norm)


@sound("A pass removes the permutes around elementwise operators, whose results so change layout")
def sound_removed_permutes():
    def body(m, x, y):
        return (x.permute(0, 3, 1, 2) + y.permute(0, 3, 1, 2)).clamp(-1, 1).permute(0, 2, 3, 1).tanh()

    return Case(Net(body), tuple(torch.randn(2, 1, 3, 3, 3)), passes=[RemovePermutesAroundElementwiseOps()])


@sound("A pass turns addmm into linear, and the record has both graphs")
def sound_linears_from_addmm():
    return Case(mlp(), rows(), passes=[AddmmToLinearTransform()])


@sound("Writes through views, and a buffer that changes over three runs")
def sound_writes_through_views():
    def body(m, x):
        y = x.tanh()
        y[:, 0] = m.total
        y[1:].mul_(2)
        m.total.add_(y.sum(1))
        return y

    return Case(Net(body, total=torch.zeros(3)), rows(), [rows() for _ in range(3)])


@sound("forward has a no_grad block and an autocast block")
def sound_no_grad_and_autocast():
    def body(m, x):
        with torch.no_grad():
            scale = x.abs().amax()
        with torch.autocast("cpu", enabled=False):
            return m.first(x / scale).tanh()

    return Case(Net(body, first=nn.Linear(8, 4)), rows(), grad=True)


@sound("An autocast block computes a linear layer in bfloat16")
def sound_autocast_bfloat16():
    def body(m, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            y = m.first(x)
        return y.float().tanh()

    return Case(Net(body, first=nn.Linear(8, 4)), rows(), tolerance=1e-2)


def masked_attention(fill, **options):
    model = Net(lambda m, q, k: (q @ k.T + m.mask).softmax(-1) @ k, mask=torch.full((4, 4), fill).triu(1))
    q, k = torch.randn(2, 4, 8)
    k[3] = -4 * q[0].sign()  # a score low enough to take the least float16 on to -Inf
    return in_float16(model, q, k, **options)


@sound("float16 attention whose finfo.min mask overflows to -Inf, to no effect")
def sound_least_float16_mask():
    return masked_attention(torch.finfo(torch.float16).min)


@sound("float16 attention with a mask of -Inf")
def sound_infinite_mask_xnnpack():
    return masked_attention(-math.inf, xnnpack=True)


@sound("An int8 model whose stored outputs are the float model's")
def sound_int8_with_float_references():
    return Case(cnn(), photo(), int8=True, xnnpack=True, references="updated", tolerance=5e-2)


@sound("The bundled outputs are the device's, over two runs")
def sound_bundled_references():
    return Case(mlp(), rows(), [rows(), rows()], references="bundled")


@sound("A dynamic size is 1, which the export's range leaves out, and then its bound")
def sound_size_one():
    return Case(mlp(), rows(), [rows(1), rows(6)], dynamic_shapes=(({0: Dim.AUTO(max=6)},),))


def branching(**options):
    def body(m, x):
        return torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v.exp(), [x.tanh()]) + x

    return Case(Net(body), rows(), **options)


@sound("cond with a dynamic size takes each branch")
def sound_dynamic_cond():
    runs = [(torch.rand(2, 8),), (-torch.rand(5, 8),)]
    return branching(runs=runs, dynamic_shapes=(({0: Dim("rows", max=6)},),))


@sound("A cond model's record is saved after to_executorch()")
def sound_saved_late_cond():
    return branching(runs=[(torch.rand(3, 8),), (-torch.rand(3, 8),)], saved_late=True)


@sound("A float16 model's record is saved after to_executorch()")
def sound_saved_late_float16():
    return in_float16(mlp(), *rows(), saved_late=True)


@sound("A dynamic XNNPACK model's record is saved after to_executorch()")
def sound_saved_late_dynamic_xnnpack():
    shapes = (({0: Dim("rows", max=6)},),)
    return Case(mlp(), rows(), [rows(2), rows(5)], dynamic_shapes=shapes, xnnpack=True, saved_late=True)


def discarding(**options):
    return Case(Net(lambda m, x: torch.where(x > 0, x.log(), x).tanh()), rows(), **options)


@sound("where discards the NaNs of a logarithm")
def sound_discarded_nan():
    return discarding()


@sound("where discards the NaNs of a logarithm that XNNPACK computes")
def sound_discarded_nan_xnnpack():
    return discarding(xnnpack=True)


if __name__ == "__main__":
    main()

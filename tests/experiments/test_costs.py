import passlab
from passlab.core import dims
from passlab.planner.costs import estimated_ms
from tests.experiments import samples
from tests.support import normal, parse


def test_costs_are_symbolic_until_shapes_are_given():
    n = dims.named("n")
    product = passlab.cost(samples.model()).set_index("op_type").loc["MatMul"]
    assert (product.flops, product.bytes, product.parameters) == (128 * n, 64 * n + 256, 64)
    assert passlab.cost(samples.model()).flops.sum() == 152 * n
    assert passlab.cost(samples.model(), shapes={"x": (10, 8)}).flops.sum() == 1520


def test_a_shared_weight_counts_once_and_an_unknown_operator_has_no_flops():
    text = "(float[2, 4] x) => (float[2, 4] y) { a = Mul(x, w) b = Add(a, w) y = com.example.F(b) }"
    table = passlab.cost(parse(text, w=normal(4)))
    assert list(table.parameters) == [4, 0, 0]
    assert list(table.flops.isna()) == [False, False, True]


def test_the_plan_counts_the_same_flops_and_costs_less_when_fused():
    shapes = {"x": (10, 8)}
    plain, fused = (
        passlab.compile(samples.model(), device="cpu", optimize=level, shapes=shapes)
        for level in ("none", "kernels")
    )
    assert plain.steps.flops.sum() == passlab.cost(samples.model(), shapes=shapes).flops.sum()
    assert estimated_ms(fused.plans[0]) < estimated_ms(plain.plans[0])

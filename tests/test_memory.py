import gc
import tracemalloc

import passlab
from tests.support import inputs_for, normal, parse


def test_optimizing_and_compiling_again_and_again_keeps_nothing():
    model = passlab.datasets.load("tiny_encoder")
    inputs = inputs_for(model, 1, 5)

    def objects_after(rounds):
        for _ in range(rounds):
            passlab.compile(passlab.optimize(model), device="cpu")(inputs)
        gc.collect()
        return len(gc.get_objects())

    settled = objects_after(3)
    assert objects_after(10) - settled < 100  # One copy of the graph has thousands.


def test_a_hundred_rounds_take_no_more_memory_than_ten():
    """Nobody calls the collector in a notebook, and few objects hold these weights."""
    text = "(float[N,2048] x) => (float[N,2048] y) { m = MatMul(x, w) y = Mul(m, c) }"
    model = passlab.load(parse(text, w=normal(2048, 2048), c=normal(2048)))
    inputs = {"x": normal(1, 2048)}

    def peak_during(rounds):
        tracemalloc.reset_peak()
        for _ in range(rounds):
            run = passlab.optimize(model)
            program = passlab.compile(run, device="cpu")
            program(inputs)
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    try:
        early, late = peak_during(10), peak_during(90)
    finally:
        tracemalloc.stop()
    assert late < early + 1.1 * model.weight_bytes < 6 * model.weight_bytes

import gc

import passlab
from tests.support import inputs_for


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

import numpy as np
import pytest

import passlab
from passlab.devices.onnxruntime import OnnxRuntime
from tests.experiments import samples
from tests.support import normal, parse


def compare(variants, **options):
    return passlab.compare(variants, **{"device": "cpu", "seconds": 0, **options})


def test_models_runs_and_programs_each_get_a_row(device):
    model = samples.model()
    run = samples.cancel_negations.run(model)
    program = passlab.compile(run, device=device)
    found = compare({"exported": model, "optimized": run, "compiled": program}, device=device)
    table = found.frame
    assert list(table.variant) == ["exported", "optimized", "compiled"]
    assert list(table.optimize) == ["none", "none", "kernels"]
    assert list(table.nodes) == [5, 3, 3]
    assert table.launches[0] > table.launches[1] > table.launches[2]
    assert (table.speedup[0], table.verdict[0]) == (1, "baseline")
    assert list(table.speedup) == pytest.approx(list(table.median_ms[0] / table.median_ms))
    assert all(table.speedup_low <= table.speedup) and all(table.speedup <= table.speedup_high)
    assert table.agrees.all() and table.error.max() < 1e-5
    assert (table.arena_bytes > 0).all() and (table.build_seconds[:2] > 0).all()
    assert program.device_name in repr(found)


def test_it_says_which_device_auto_took():
    found = compare({"a": samples.model()}, device="auto")
    assert passlab.compile(samples.model()).device_name in found.caption


def test_a_variant_that_disagrees_is_marked_and_has_no_speedup():
    found = compare({"right": samples.model(), "wrong": samples.drop_relu.run(samples.model())})
    row = found.frame.iloc[1]
    assert (row.agrees, row.verdict) == (False, "disagrees")
    assert row.error > 0.1
    assert np.isnan([row.speedup, row.speedup_low, row.speedup_high]).all()
    assert found.bars().notes == ["1.00x", "disagrees"]


def test_the_tolerance_follows_the_precision_unless_it_is_given():
    half = passlab.compile(samples.model(), device="cpu", precision="fp16")
    variants = {"fp32": samples.model(), "fp16": half}
    assert compare(variants).frame.agrees[1]
    assert not compare(variants, tolerance=1e-6).frame.agrees[1]


@pytest.mark.parametrize("wrap", [lambda y: y, lambda y: (y,), lambda y: {"y": y, "more": 0}])
def test_any_callable_is_a_variant_and_may_be_the_baseline(wrap):
    def by_hand(inputs):
        return wrap(samples.forward(inputs))

    table = compare({"numpy": by_hand, "model": samples.model()}).frame
    assert table.agrees.all()
    assert list(table.device) == ["a Python callable", "CPU (NumPy)"]


def test_a_callable_cannot_spoil_the_inputs_of_the_others():
    inputs = {"x": normal(2, 8)}
    compare({"model": samples.model(), "vandal": lambda given: given["x"].fill(0)}, inputs=inputs)
    np.testing.assert_array_equal(inputs["x"], normal(2, 8))


@pytest.mark.real_models
def test_a_pytorch_module_and_its_export_are_variants():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.GELU()).eval()
    exported = torch.onnx.export(module, (torch.zeros(2, 8),), verbose=False)
    table = compare({"eager": module, "exported": exported}).frame
    assert table.agrees.all()
    assert table.device[0].startswith("PyTorch")
    assert table.nodes[1] == passlab.load(exported).node_count


def test_onnxruntime_runs_with_its_optimizer_off_or_on():
    pytest.importorskip("onnxruntime")
    variants = {"off": samples.model(), "on": OnnxRuntime(samples.model(), optimizer=True)}
    table = compare(variants, device="onnxruntime").frame
    assert [name.endswith("off)") for name in table.device] == [True, False]
    assert (
        "optimizer on" in compare(variants, device="onnxruntime", optimize="full").frame.device[0]
    )


def test_models_that_draw_random_numbers_are_judged_by_their_graphs():
    text = (
        "(float[4] x) => (float[4] y) { r = RandomNormalLike(x)\n a = Identity(r)\n y = %s(x, a) }"
    )
    model = parse(text % "Add")
    variants = {"source": model, "same": passlab.optimize(model), "other": parse(text % "Mul")}
    assert list(compare(variants).frame.agrees) == [True, True, False]


def test_inputs_suit_a_variant_whose_shapes_are_pinned():
    pinned = passlab.optimize(samples.model(), shapes={"x": (5, 8)})
    assert compare({"dynamic": samples.model(), "pinned": pinned}).shapes == {"x": (5, 8)}
    assert compare({"dynamic": samples.model()}, shapes={"x": (3, 8)}).shapes == {"x": (3, 8)}


@pytest.mark.parametrize(
    ("variants", "options", "message"),
    [
        ([samples.model()], {}, "named variants"),
        ({"f": samples.forward}, {}, "Pass `inputs`"),
        ({"m": samples.model(), "f": lambda: 0}, {}, "Variant 'f'.*dict of arrays.*TypeError"),
        ({"m": samples.model()}, {"device": "gpu"}, "no device 'gpu'"),
        ({"m": samples.model()}, {"shapes": {"x": (10**12, 8)}}, "1 GiB"),
        ({"m": samples.model()}, {"seconds": -1}, "time budget"),
        ({"m": samples.model()}, {"inputs": {"z": normal(1)}}, "Variant 'm'.*no input 'z'"),
    ],
)
def test_mistakes_are_explained(variants, options, message):
    with pytest.raises(passlab.PasslabError, match=message):
        compare(variants, **options)

import pytest

import passlab
from passlab import op, var
from passlab.experiments import searching
from tests.experiments import samples
from tests.support import op_types, parse


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(searching, "_MEASURING_SECONDS", 0)
    monkeypatch.setattr(searching, "_CONFIRMING_SECONDS", 0)


def search(model, passes, **options):
    return passlab.search(model, passes, **{"device": "cpu", "seconds": 60, **options})


def test_it_keeps_what_helps_and_drops_what_is_idle_or_wrong():
    pool = [samples.never_fires, samples.drop_relu, samples.cancel_negations]
    found = search(samples.model(), pool)
    assert isinstance(found, passlab.Manager)
    assert found.passes == [samples.cancel_negations]
    assert op_types(found.run(samples.model())) == ["Identity", "MatMul", "Relu"]
    assert "differ" in found.trials.note[0]
    assert found.confirmation.frame.set_index("variant").agrees["found"]


def test_it_finds_the_order_in_which_two_rules_both_help():
    @passlab.rule(op.Abs(op.Neg(var.x)))
    def drop_sign(x):
        return op.Abs(x)

    @passlab.rule(op.Neg(op.Relu(op.Relu(op.Neg(var.x)))))
    def clamp(x):
        return op.Min(x, 0.0)

    text = """(float[64] x) => (float[64] y) {
        a = Neg(x)  b = Relu(a)  c = Relu(b)  d = Neg(c)  y = Abs(d)
    }"""
    found = search(parse(text), [drop_sign, clamp], by=lambda model: model.node_count)
    assert op_types(found.run(parse(text))) == ["Min", "Abs"]
    assert list(found.confirmation.frame.nodes) == [5, 4, 2]


def test_a_search_by_time_never_picks_a_wrong_graph():
    found = search(samples.model(), [samples.drop_relu, "remove_identity"], by="time")
    assert samples.drop_relu not in found.passes


def test_budgets_end_it():
    assert len(search(samples.model(), None, trials=5).trials) == 5
    assert len(search(samples.model(), None, seconds=0).trials) == 1

import passlab
from tests.experiments import samples

QUICK = {"device": "cpu", "seconds": 0}


def test_each_pass_is_left_out_and_added():
    passes = ["remove_identity", samples.cancel_negations, samples.never_fires]
    found = passlab.ablate(samples.model(), passes, **QUICK)
    saved = found.frame.pivot(index="pass_name", columns="method", values="nodes_saved")
    want = {"remove_identity": 1, "cancel_negations": 2, "never_fires": 0}
    assert saved.to_dict() == {"added": want, "left out": want}
    assert set(found.summary["pass"]) == {"remove_identity", "cancel_negations"}
    assert "1 of 3 passes changed nothing" in found.caption
    assert len(found.bars().labels) == 4


def test_a_pass_that_another_makes_up_for_counts_only_when_added():
    @passlab.rule(passlab.op.Identity(passlab.var.x))
    def understudy(x):
        return x

    manager = passlab.Manager("both", ["remove_identity", understudy])
    table = passlab.ablate(samples.model(), manager, **QUICK).frame
    assert list(table[table.pass_name == "remove_identity"].nodes_saved) == [0, 1]
    assert not manager.config.is_disabled(understudy)


def test_a_wrong_pass_is_marked():
    table = passlab.ablate(samples.model(), samples.drop_relu, **QUICK).frame
    assert list(table.verdict) == ["disagrees", "disagrees"]


def test_stages_are_measured_by_their_launches_and_memory():
    table = passlab.ablate(samples.model(), stages=True, **QUICK).frame
    added = table[table.method == "added"].set_index("pass_name")
    assert added.launches_saved["fuse_kernels"] > 0
    assert "reuse_memory" in added.index
    assert "failed" not in set(table.verdict)

import pytest

import passlab
from passlab.checks.testing import assert_rewrites, assert_unchanged, parse
from tests.support import normal, op_counts, op_types


def shuffle(shape, first, perm, second):
    body = f"r = Reshape(x, a)  t = Transpose<perm = {perm}>(r)  y = Reshape(t, b)"
    return parse(f"(float[n,{shape}] x) => (y) {{ {body} }}", a=[-1, *first], b=[-1, *second])


@pytest.mark.parametrize(
    ("item", "arguments", "result"),
    [
        (
            "fuse_depth_to_space",
            ("12,4,5", [2, 2, 3, 4, 5], [0, 3, 4, 1, 5, 2], [3, 8, 10]),
            "DepthToSpace<blocksize = 2>",
        ),
        (
            "fuse_depth_to_space",
            ("12,4,5", [3, 2, 2, 4, 5], [0, 1, 4, 2, 5, 3], [3, 8, 10]),
            'DepthToSpace<blocksize = 2, mode = "CRD">',
        ),
        (
            "fuse_space_to_depth",
            ("3,8,10", [3, 4, 2, 5, 2], [0, 3, 5, 1, 2, 4], [12, 4, 5]),
            "SpaceToDepth<blocksize = 2>",
        ),
    ],
)
def test_shuffles(item, arguments, result):
    expected = f"(float[n,{arguments[0]}] x) => (y) {{ y = {result}(x) }}"
    assert_rewrites(item, shuffle(*arguments), expected)


@pytest.mark.parametrize(
    ("item", "arguments"),
    [
        ("fuse_depth_to_space", ("12,4,5", [2, 3, 2, 4, 5], [0, 3, 4, 1, 5, 2], [2, 8, 15])),
        ("fuse_depth_to_space", ("12,4,5", [2, 2, 3, 5, 4], [0, 3, 4, 1, 5, 2], [3, 10, 8])),
        ("fuse_depth_to_space", ("12,4,5", [2, 2, 3, 4, 5], [0, 3, 4, 1, 5, 2], [3, 10, 8])),
        ("fuse_space_to_depth", ("3,8,10", [3, 4, 2, 5, 2], [0, 1, 3, 5, 2, 4], [12, 4, 5])),
    ],
)
def test_other_shuffles_stay(item, arguments):
    assert_unchanged(item, shuffle(*arguments))


CONV = """i = Transpose<perm = [0, 3, 1, 2]>(batched)  c = Conv<strides = [{0}, {0}]>(i, w)
    o = Transpose<perm = [0, 2, 3, 1]>(c)"""
BY_RESHAPES = (
    "a = Reshape(p, split)  b = Transpose<perm = [2, 4, 0, 1, 3, 5]>(a)"
    "  batched = Reshape(b, join)",
    "d = Reshape(o, unjoin)  e = Transpose<perm = [2, 3, 0, 4, 1, 5]>(d)  f = Reshape(e, unsplit)",
)
BY_OPERATORS = (
    """a = Transpose<perm = [3, 0, 1, 2]>(p)  b = SpaceToDepth<blocksize = 2>(a)
    batched = Transpose<perm = [1, 2, 3, 0]>(b)""",
    """d = Transpose<perm = [3, 0, 1, 2]>(o)  e = DepthToSpace<blocksize = 2>(d)
    f = Transpose<perm = [1, 2, 3, 0]>(e)""",
)


def atrous(before, after, batch="n", stride=1):
    """Both spellings are those of TensorFlow's converter."""
    body = f"p = Pad(x, pads) {before} {CONV.format(stride)} {after} y = Slice(f, start, end, axes)"
    return parse(
        f"(float[{batch},7,8,3] x) => (y) {{ {body} }}",
        w=normal(5, 3, 3, 3),
        pads=[0, 2, 2, 0, 0, 3, 2, 0],
        split=[-1, 6, 2, 6, 2, 3],
        join=[-1, 6, 6, 3],
        unjoin=[2, 2, -1, 4, 4, 5],
        unsplit=[-1, 8, 8, 5],
        start=[0, 0],
        end=[7, 8],
        axes=[1, 2],
    )


@pytest.mark.parametrize("batch", ["n", 1, 3])
@pytest.mark.parametrize("before", [BY_RESHAPES[0], BY_OPERATORS[0]])
@pytest.mark.parametrize("after", [BY_RESHAPES[1], BY_OPERATORS[1]])
def test_dilated_conv(before, after, batch):
    run = assert_rewrites("fuse_dilated_conv", atrous(before, after, batch))
    assert [kind for kind in op_types(run) if kind != "Transpose"] == ["Pad", "Conv", "Slice"]


def test_the_default_pipeline_leaves_one_conv():
    run = passlab.optimize(atrous(*BY_OPERATORS), verify=True)
    assert op_counts(run) == {"Transpose": 2, "Conv": 1}


def test_dilated_conv_of_one_axis():
    body = """a = Reshape(x, split)  b = Transpose<perm = [2, 0, 3, 1]>(a)  i = Reshape(b, join)
        c = Conv<pads = [0, 1, 0, 0]>(i, w)
        d = Reshape(c, unjoin)  e = Transpose<perm = [1, 3, 0, 2]>(d)  y = Reshape(e, unsplit)"""
    shapes = {"split": [-1, 5, 4, 3], "join": [-1, 3, 1, 5], "unjoin": [4, -1, 2, 4]}
    text = f"(float[n,20,3] x) => (y) {{ {body} }}"
    model = parse(text, w=normal(2, 3, 1, 3), unsplit=[-1, 16, 2], **shapes)
    run = assert_rewrites("fuse_dilated_conv", model)
    assert op_types(run) == ["Transpose", "Unsqueeze", "Conv", "Squeeze", "Transpose"]


def test_other_chains_stay():
    swapped = BY_RESHAPES[1].replace("[2, 3, 0, 4, 1, 5]", "[2, 3, 1, 4, 0, 5]")
    assert_unchanged("fuse_dilated_conv", atrous(BY_RESHAPES[0], swapped))
    assert_unchanged("fuse_dilated_conv", atrous(*BY_OPERATORS, stride=2))

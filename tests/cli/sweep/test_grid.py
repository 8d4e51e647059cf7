import pytest

from jslide.cli.sweep.grid import expand
from jslide.errors import ConfigError


def test_every_combination_is_a_job_and_the_grid_overrides_the_rest():
    points = expand(["seed=0,1", "hidden=[8, 4],16"], {"epochs": 2, "seed": 9})
    assert [point.name for point in points] == [f"hidden={h},seed={s}" for s in (0, 1) for h in ("8x4", "16")]
    assert points[1].settings == {"epochs": 2, "seed": 0, "hidden": [16]}


def test_one_value_spelt_two_ways_is_one_job():
    assert [point.name for point in expand(["eps=1e-3,0.001,auto"], {})] == ["eps=0.001", "eps=auto"]


def test_any_values_get_plain_folders_of_their_own():
    points = expand([f"label_separator=',',/,../..,a,A,{'x' * 300},{'x' * 301},"], {})
    assert [point.values["label_separator"] for point in points][:3] == [",", "/", "../.."]
    names = {point.name.lower() for point in points}
    assert len(names) == 8
    assert all("/" not in name and len(name) < 255 for name in names)


def test_values_that_cannot_be_combined_spoil_only_their_own_job():
    points = expand(["sampler=shared,per_row", "tables=0,4"], {})
    assert [point.name for point in points if point.failure] == ["sampler=per_row,tables=0"]


@pytest.mark.parametrize(
    ("axes", "expected"),
    [
        (["seeds=0,1"], "'seed'"),
        (["seed=0,1", "epochs=3,0"], "epochs must be"),
        (["seed=0,1", "epochs=none at all"], "epochs must be"),
        (["seed=0", "seed=1"], "twice"),
        (["hidden=[8][4]"], "commas"),
        (["devices=1,2"], "one device"),
        ([f"{key}={','.join(map(str, range(1, 102)))}" for key in ("seed", "epochs")], "10,201 jobs"),
    ],
)
def test_a_bad_grid_is_refused(axes, expected):
    with pytest.raises(ConfigError, match=expected):
        expand(axes, {})

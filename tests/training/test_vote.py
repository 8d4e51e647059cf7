import pytest

from jslide.inference import neighbours
from jslide.inference.model import load
from jslide.inference.neighbours import Voters
from jslide.training import memory
from jslide.training.run import run


@pytest.fixture(autouse=True)
def just_enough_rows(other_data, monkeypatch):
    monkeypatch.setattr(neighbours, "_HOST_ROWS", other_data.labels.shape[0])


@pytest.mark.parametrize("part", ["test", "valid"])
@pytest.mark.parametrize("is_roomy", [False, True])
def test_the_scored_rows_are_counted_during_training_if_there_is_room(
    make_job, other_data, tmp_path, monkeypatch, part, is_roomy
):
    calls = []
    monkeypatch.setattr(memory, "is_roomy", lambda _: is_roomy)
    monkeypatch.setattr(Voters, "expect", lambda _, *arguments: calls.append(arguments))
    run(make_job(neighbours=5, epochs=1, out=tmp_path, **{part: other_data}), None)
    assert len(calls) == is_roomy
    for features, is_asked in calls:
        assert (features != other_data.features).nnz == 0
        assert is_asked()


def test_too_few_rows_do_not_ask_for_room(make_job, other_data, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(neighbours, "_HOST_ROWS", other_data.labels.shape[0] + 1)
    monkeypatch.setattr(memory, "is_roomy", asked.append)
    run(make_job(neighbours=5, epochs=1, out=tmp_path, test=other_data), None)
    assert not asked


def test_a_fault_in_counting_does_not_cost_the_model(make_job, other_data, tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(memory, "is_roomy", lambda _: True)
    monkeypatch.setattr(Voters, "expect", fail)
    monkeypatch.setattr(Voters, "bonuses", fail)
    with pytest.raises(MemoryError):
        run(make_job(neighbours=5, epochs=1, out=tmp_path, test=other_data), None)
    assert load(tmp_path).settings["neighbours"] == 5

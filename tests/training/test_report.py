from types import SimpleNamespace

import pytest

from jslide.config.keys import Config
from jslide.loop import report
from jslide.loop.progress import Progress


@pytest.fixture
def run(monkeypatch, caplog, tmp_path):
    """Reports epochs that each take `seconds` of a made-up clock, and gives the messages."""
    caplog.set_level("INFO", "jslide")
    monkeypatch.setattr(report.jax, "default_backend", lambda: "cpu")

    def run(epochs, seconds):
        progress, reporter = Progress(epochs, epochs), report.Report(Config(), tmp_path)
        monkeypatch.setattr(report, "time", SimpleNamespace(monotonic=lambda: progress.epoch * seconds))
        with reporter.training(progress):
            for epoch in range(1, epochs + 1):
                progress.epoch, progress.rows = epoch, 100 * epoch
                progress.history.append({"loss": 1.0})
                reporter.epoch(progress)
                reporter.advance(progress, 100)
        assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == epochs
        return caplog.messages

    return run


@pytest.mark.parametrize(("epochs", "logged"), [(20, list(range(1, 21))), (200, [1, 65, 129, 193, 200])])
def test_many_quick_epochs_log_a_line_a_second(epochs, logged, run):
    lines = [line.split(":")[0] for line in run(epochs, 1 / 64) if line.startswith("Epoch")]
    assert lines == [f"Epoch {epoch}/{epochs}" for epoch in logged]


@pytest.mark.parametrize(("seconds", "times"), [(29, 0), (31, 1)])
def test_a_long_run_on_a_cpu_gets_advice_once(seconds, times, run):
    assert sum("On this CPU" in line for line in run(10, seconds)) == times

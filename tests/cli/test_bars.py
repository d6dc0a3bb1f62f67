from types import SimpleNamespace

from llmconv.cli import bars


def test_a_long_step_logs_its_progress_and_the_time_left(monkeypatch, capsys):
    clock = iter([0, 10, 20, 30, 40, 40])
    monkeypatch.setattr(bars, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with bars.show_step("Checking", 4) as advance:
        for _ in range(4):
            advance(1)
    lines = ["Checking...", "Checking: 50%, about 20 s left", "Checking: done in 40 s"]
    assert capsys.readouterr().err.splitlines() == lines

from tfrobust.utils import progress


def test_a_log_file_gets_whole_lines_and_only_for_a_long_phase(capsys, monkeypatch):
    def run_phase():
        with progress.create_progress_bar("student", 2000, "step") as progress_bar:
            progress_bar.update(1000)
        return capsys.readouterr().err

    assert run_phase() == ""
    monkeypatch.setattr(progress, "_LOG_SECONDS", 1e-9)
    (line,) = run_phase().splitlines(keepends=True)
    assert line.startswith("student: 1,000 of 2,000 steps, ")
    assert line.endswith(" left\n")

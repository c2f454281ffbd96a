"""The examples and docs/resampling.md run, and print R's numbers."""

import runpy
import sys

import pytest
from support import TESTS_DIRECTORY, load_reference_data, run_page


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Return a function that runs a script of examples/ and returns its standard output."""

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(TESTS_DIRECTORY.parent / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def test_school_absences_runs_without_matplotlib(run_example, monkeypatch):
    for module in ["matplotlib", *(name for name in sys.modules if name.startswith("matplotlib."))]:
        monkeypatch.setitem(sys.modules, module, None)
    output = run_example("school_absences.py")
    assert "1.2749" in output
    assert "13 times the mean" in output


def test_school_absences_saves_plots(run_example, tmp_path):
    run_example("school_absences.py", "--plots", tmp_path)
    assert len(list(tmp_path.glob("*.png"))) == 2


def test_household_size_prints_theta_and_saves_plots(run_example, tmp_path):
    load_reference_data("fHH1.csv").to_csv(tmp_path / "fHH1.csv")
    assert "24.75" in run_example("household_size.py", tmp_path / "fHH1.csv", "--plots", tmp_path)
    assert len(list(tmp_path.glob("*.png"))) == 2


def test_iris_model_choice_prints_the_reference_loocv_errors(run_example):
    output = run_example("iris_model_choice.py")
    assert "0.106913" in output
    assert "0.095099" in output


def test_resampling_page_runs_and_draws_2000_resamples():
    namespace = run_page("docs/resampling.md")
    assert len(namespace["boot"].coef) == 2000

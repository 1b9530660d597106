"""Tests `coldfold simulate`, its scenario files and its reports."""

import csv
import shlex

import pytest

from coldfold_common.errors import UsageError
from coldfold_simulator.comparison import POLICY_VARIANTS
from coldfold_simulator.parallel import map_in_processes
from coldfold_simulator.report.page import render_html_report
from coldfold_simulator.report.tables import format_csv
from coldfold_simulator.runner import SimulationRequest, run_simulation
from coldfold_simulator.scenario import format_scenario, list_examples, load_scenario
from tests.harness import run_coldfold, run_coldfold_json
from tests.simulator.test_traces import CSV


def simulate_scenario(scenario=None, source_settings=None, *, paper=False, grid=False, **settings):
    return run_simulation(
        SimulationRequest(scenario, settings, source_settings or {}, paper=paper, grid=grid),
        1,
        lambda *_: None,
    )


def test_all_output_formats_report_same_cost(tmp_path):
    arguments = ("simulate", "--size", "5TiB", "--keep", "30d", "--years", "0.5", "--provider", "gcp")
    result = run_coldfold_json(*arguments, "--csv", tmp_path / "bill.csv", "--html", tmp_path / "bill.html")
    assert (tuple(result["policies"]), list(result["clouds"])) == (POLICY_VARIANTS, ["gcp", "aws", "azure"])
    cost_usd = result["policies"]["coldfold"]["dollars"]
    with (tmp_path / "bill.csv").open() as file:
        rows = [
            row for row in csv.DictReader(file) if (row["provider"], row["policy"]) == ("gcp", "coldfold")
        ]
    assert sum(float(row["total"]) for row in rows) == pytest.approx(cost_usd)
    page = (tmp_path / "bill.html").read_text()
    assert page.count("<svg") == 5 and "http" not in page
    assert f"${cost_usd:,.0f}" in page and f"${cost_usd:,.0f}" in run_coldfold(*arguments).stdout


def test_init_accepts_recommended_flags(tmp_path):
    flags = ("--years", "0.3", "--keep", "forever", "--classes", "STANDARD", "--container-size", "1MiB")
    recommendation = run_coldfold_json("simulate", *flags, "--restores-per-year", "0", "--optimize")[
        "recommendation"
    ]
    assert (
        "GLACIER_IR" in recommendation["best"]["classes"]
        and recommendation["best"]["container_bytes"] > 1 << 20
    )
    assert recommendation["dollars_saved"] > recommendation["best"]["dollars_without_egress"]
    created = run_coldfold_json(
        "init", *shlex.split(recommendation["init_flags"]), repository=tmp_path / "repository"
    )
    assert created["classes"] == recommendation["best"]["classes"]


@pytest.mark.parametrize("name", list_examples())
def test_examples_run_and_round_trip(tmp_path, name):
    assert simulate_scenario(name, years=0.05).policies["coldfold"].cost_usd > 0
    (tmp_path / "copy").write_text(format_scenario(load_scenario(name)), "utf-8-sig", newline="\r\n")
    assert load_scenario(str(tmp_path / "copy")) == load_scenario(name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("years = 500", "years"),
        ("", "empty"),
        ("yeers = 5", "yeers"),
        ("\nname = office", "line 2"),
        ('gc_period = "36h"', "gc_period"),
        ('[[sources]]\n[[sources]]\nsize = "500"', r"`size`.*unit.*sources\[1\]"),
        ('[[sources]]\nkeep = "6m"', "`keep`.*minutes or months"),
        ("[[sources]]\ndaily_change_percent = 150", "daily_change_percent"),
        ('sample_blocks = 10_000_000_000\n[[sources]]\nsize = "1PiB"', "sample_blocks.*limit"),
        ('trace = "absent.csv"', "absent.csv does not exist"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
)
def test_invalid_scenario_error_names_field_or_line(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        simulate_scenario(str(tmp_path / "s.toml"))


def test_flags_that_would_be_ignored_are_refused():
    with pytest.raises(UsageError, match="only --years and --trace"):
        simulate_scenario(paper=True, provider="gcp")
    with pytest.raises(UsageError, match="size cannot be set"):
        simulate_scenario(None, {"size": "1TiB"}, trace="t.csv")


def test_names_are_escaped_in_html_and_csv(tmp_path):
    prices = 'provider = "=1+1<script>"\ndate = 2030-01-01\n[[classes]]\nname = "only"\ngb_month = 0'
    (tmp_path / "prices.toml").write_text(prices)
    (tmp_path / "s.toml").write_text('name = "<script>"\nprices = "prices.toml"\nyears = 0.05')
    result = simulate_scenario(str(tmp_path / "s.toml"))
    assert "<script>" not in render_html_report(result)
    assert format_csv(result).splitlines()[1].startswith("'=1+1")


def test_paper_experiments_produce_all_figures(tmp_path):
    (tmp_path / "t.csv").write_text(CSV)
    report = simulate_scenario(paper=True, years=0.03, trace=str(tmp_path / "t.csv"))
    assert [figure.number for figure in report.figures] == list(range(9, 21))
    assert [metric.measured for metric in report.results[:4]] == [
        metric.paper for metric in report.results[:4]
    ]
    assert render_html_report(report).count("<svg") == 12
    assert len(format_csv(report).splitlines()) == len(report.results) + 1


def test_grid_covers_all_cases_and_providers():
    report = simulate_scenario(grid=True, years=0.01)
    assert {case.provider for case in report.cases} == {"aws", "gcp", "azure"}
    assert len(format_csv(report).splitlines()) == 91
    assert report.measures[0].name in render_html_report(report)


def test_worker_processes_import_nothing_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "multiprocessing.py").write_text("raise SystemExit('imported from the working directory')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONSAFEPATH", "")
    assert map_in_processes(abs, [-1, -2], 2) == [1, 2]

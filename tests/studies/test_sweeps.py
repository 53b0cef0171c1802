import csv
import json
import shutil
from types import SimpleNamespace

import pytest
from matplotlib.figure import Figure

from eagle import DecodeConfig, Engine
from eagle.cli import main
from eagle.decoding.runner import Runner
from eagle.evaluation import cost_model
from eagle.studies.report import report
from tests import tiny
from tests.processes import QUICK, run

SMALL = [
    *QUICK,
    *("data.limit=6", "data.max_new_tokens=12", "data.max_length=64", "data.heldout=4"),
    *("train.max_steps=4", "train.precision=float32", "train.evaluations=2"),
    *("prompts.limit=2", "decode.max_new_tokens=8"),
]


def points(folder):
    return [json.loads(path.read_text()) for path in folder.glob("point-*/metrics.json")]


def kinds(folder):
    return [len(list(folder.glob(f"{kind}-*"))) for kind in ("store", "head", "point")]


@pytest.fixture(scope="module")
def study(target_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    command = ["sweep", "experiment=width", *SMALL, f"target.name={target_folder}", f"out={out}"]
    with pytest.raises(SystemExit, match="hidden_size=50 is impossible"):
        main([*command, "head.hidden_size=50,64,32"])
    return out, command


def test_points_share_a_store_record_themselves_and_outlive_one_that_fails(study):
    out, _ = study
    assert kinds(out) == [1, 4, 4]
    found = {(p["config"]["head"]["kind"], p["config"]["head"]["hidden_size"]): p for p in points(out)}
    assert set(found) == {(kind, width) for kind in ("eagle1", "eagle3") for width in (64, 32)}
    assert all(p["seed"] == 0 and p["hardware"] and "commit" in p for p in found.values())
    assert found["eagle1", 64]["head"]["parameters"] == 128 * 64 + (64 + 32 + 32 + 64) * 64 + 3 * 128 * 64 + 64


def test_a_rerun_skips_what_is_finished_and_a_wider_sweep_adds_only_what_is_new(study, tmp_path):
    out, command = shutil.copytree(study[0], tmp_path / "moved"), [*study[1], f"out={tmp_path / 'moved'}"]
    made = {path: path.stat().st_mtime_ns for path in out.glob("*-*/**/*") if path.is_file()}
    main([*command, "head=eagle3", "head.hidden_size=32,64"])
    assert kinds(out) == [1, 4, 4]
    main([*command, "head=eagle3", "head.hidden_size=64", "decode.depth=2"])  # the same head
    main([*command, "head=eagle3", "head.hidden_size=64", "seed=1"])
    assert kinds(out) == [1, 5, 6]
    assert made == {path: path.stat().st_mtime_ns for path in made}


def test_a_point_that_fails_while_training_leaves_its_reason(study, tmp_path, monkeypatch):
    monkeypatch.setattr("eagle.studies.sweep.run_job", lambda *_: (tmp_path / "gone").read_text())
    with pytest.raises(SystemExit, match="gone"):
        main([*study[1], "head=eagle3", "head.hidden_size=64", f"out={tmp_path}"])
    assert "FileNotFoundError" in next(tmp_path.glob("point-*/error.txt")).read_text()


@pytest.mark.parametrize("launcher", [["joblib", "hydra.launcher.n_jobs=2"], ["submitit_local"]], ids=lambda x: x[0])
def test_parallel_launchers_write_one_store(target_folder, tmp_path, launcher):
    name, *options = launcher
    settings = [*SMALL, f"target.name={target_folder}", f"out={tmp_path}", "seed=1,2"]
    run("sweep", *settings, f"hydra/launcher={name}", *options)
    assert kinds(tmp_path) == [1, 2, 2]
    assert sorted(point["seed"] for point in points(tmp_path)) == [1, 2]


def test_the_report_holds_each_points_figures_and_plots_them_along_the_swept_number(
    study, tmp_path, monkeypatch, capsys
):
    figures, save = {}, Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, path: figures.update({path.stem: self}) or save(self, path))
    main(["report", f"runs={study[0]}", f"out={tmp_path}"])
    with (tmp_path / "report.csv").open() as file:
        rows = {row["run"]: row for row in csv.DictReader(file)}
    assert set(rows) == {path.name for path in study[0].glob("point-*")}
    for name, row in rows.items():
        metrics = json.loads((study[0] / name / "metrics.json").read_text())
        assert float(row["speedup"]) == pytest.approx(metrics["speedup"], rel=1e-4)
        assert int(row["head.hidden_size"]) == metrics["head"]["hidden_size"]
        assert f"| {metrics['speedup']:.2f} (" in (tmp_path / "report.md").read_text()
    assert "kind=eagle1 hidden_size=32" in capsys.readouterr().out
    assert set(figures) == {"effect", "frontier", "depth", "learning", "cost_model"}
    lines = {line.get_label(): line for line in figures["effect"].axes[1].lines}
    expected = [[int(r["head.hidden_size"]), float(r["speedup"])] for r in rows.values() if r["head.kind"] == "eagle1"]
    assert lines["kind=eagle1"].get_xydata().tolist() == [pytest.approx(point, rel=1e-4) for point in sorted(expected)]


def test_names_stay_text_and_damaged_runs_are_left_out(study, trained, tmp_path, caplog):
    metrics, runs = points(study[0])[0], tmp_path / "runs"
    for name, stop in (("=1+1", "$\\frac$|<b>"), ("b", "[/red]")):
        metrics["config"]["decode"]["stop"] = [stop]
        (runs / name).mkdir(parents=True)
        (runs / name / "metrics.json").write_text(json.dumps(metrics), "utf-8-sig")
    for name, text in (("cut", '{"acc'), ("foreign", '{"accuracy": 1}'), ("blank", "{}")):
        (runs / name).mkdir()
        (runs / name / "metrics.json").write_text(text)
    report(runs, tmp_path / "report")
    assert all(f"Leaving out {runs / name}" in caplog.text for name in ("cut", "foreign", "blank"))
    assert "\n'=1+1," in (tmp_path / "report" / "report.csv").read_text()
    assert "\\|\\<b\\>" in (tmp_path / "report" / "report.md").read_text()
    assert {path.stem for path in report(trained, tmp_path / "report")} == {"report", "effect", "learning"}
    with pytest.raises(ValueError, match="x=width is neither swept nor a result"):
        report(runs, tmp_path / "report", "width")


def test_the_cost_model_divides_the_times_of_real_rounds(target, monkeypatch):
    clock, rows, round_ = [0.0], set(), Runner.decode

    def timed(self, given):
        rows.add(len(given))
        clock[0] += 0.010 + 0.001 * self.policy.max_depth
        return round_(self, given)

    monkeypatch.setattr(Runner, "decode", timed)
    monkeypatch.setattr(cost_model, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    timing = cost_model.time_rounds(Engine(target, tiny.head(target), DecodeConfig("chain", 5, batch_size=3)), 40)
    assert (timing.plain_step_ms, timing.round_ms, rows) == (pytest.approx(10), pytest.approx(15), {3})
    assert timing.speedup(3) == pytest.approx(2)
    assert timing.speedup(3, prefill_share=0.2) == pytest.approx(1 / 0.6)


def test_a_multirun_needs_no_out(target_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["costs", "-m", *QUICK, f"target.name={target_folder}", "head.hidden_size=32,64", "context=30"])
    output = capsys.readouterr().out
    assert all(f"eagle3, width {width}" in output for width in (32, 64))
    assert (tmp_path / "runs" / "costs" / "multirun.yaml").exists()


def test_costs_times_a_head_that_was_never_trained(target_folder, capsys):
    main(["costs", *QUICK, f"target.name={target_folder}", "head.hidden_size=32", "context=30"])
    output = capsys.readouterr().out
    assert all(words in output for words in ("eagle3, width 32", "30 tokens in each sequence", "Pays above"))
    with pytest.raises(SystemExit, match="needs a draft of one shape"):
        main(["costs", *QUICK, f"target.name={target_folder}", "decode=auto"])

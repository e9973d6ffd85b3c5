"""The report: pooling, intervals, audits, and its own results file."""

import json
import os

import pytest
import report

import ellm_dqn_crafter as ellm
from ellm_envs.housekeep.data import read_votes
from ellm_envs.housekeep.env import HousekeepEnv


@pytest.fixture
def write_run(tmp_path):
    def write(name, seed, success, steps=100, scores=None, **settings):
        (directory := tmp_path / "runs" / name).mkdir(parents=True)
        args = (
            dict(seed=seed, total_timesteps=100, num_envs=1, gamma=0.9, run_dir=name, scene=None, min_score=0.75)
            | settings
        )
        files = {
            "config.json": {"script": "tidy", "args": args},
            "episodes.jsonl": {"step": 50, "length": 50, "success_rate": success},
        }
        files["summary.json"] = {
            "steps": steps,
            "success_rate": success,
            "goals": {"place mug on sink": {"suggested": 7}},
        }
        files["summary.json"] |= {"match_accuracy": 1} if scores else {}
        for file, content in (files | ({"goals.json": scores} if scores else {})).items():
            (directory / file).write_text(json.dumps(content))

    return write


def read_report(tmp_path, source="runs", out="out"):
    report.main(report.Args((tmp_path / source,), tmp_path / out))
    return (tmp_path / out / "report.md").read_text()


def test_only_finished_runs_with_the_same_settings_are_pooled(write_run, tmp_path):
    for seed, success in [(1, 0.2), (2, 0.6)]:
        write_run(f"a{seed}", seed, success)
    write_run("other", 3, 1.0, gamma=0.5)
    write_run("stopped", 4, 0.0, steps=50)
    text = read_report(tmp_path)
    assert "| tidy gamma=0.9 | 100 | 2 | 0.40 | 0.20 to 0.60 | 1: 0.20, 2: 0.60 |" in text
    assert "| tidy gamma=0.5 | 100 | 1 | 1.00 |  | 3: 1.00 |" in text
    assert "Unfinished" in text and "stopped |" in text


def test_other_scores_are_not_pooled_and_a_seed_counts_once(write_run, tmp_path):
    write_run("a", 1, 0.2, scores={"mug": {"shelf": 1}})
    write_run("b", 2, 0.2, scores={"mug": {"shelf": 0}})
    assert len(report.pool_runs(report.read_results((tmp_path,))[0])) == 2
    write_run("c", 2, 0.2, scores={"mug": {"shelf": 0}})
    assert read_report(tmp_path).count("| 100 | 1 | 0.20 |") == 2
    assert len(json.loads((tmp_path / "out/results.json").read_text())["runs"]) == 2
    write_run("d", 2, 0.4, scores={"mug": {"shelf": 0}})
    with pytest.raises(SystemExit, match="runs/b and .*runs/d have the same settings and seed"):
        read_report(tmp_path)


def test_a_table_that_no_audit_reads_is_compared_but_not_stored(write_run, tmp_path):
    for seed, goal in enumerate(["chop tree", "chop tree", "eat tree"]):
        write_run(f"run{seed}", seed, 0.2)
        (tmp_path / f"runs/run{seed}/goals.json").write_text(json.dumps({"You see tree.": {goal: 1}}))
    assert "| 0: 0.20, 1: 0.20 |" in read_report(tmp_path)
    assert "tree" not in (tmp_path / "out/results.json").read_text()


def test_arms_are_named_by_their_directories_and_plotted_against_a_setting(write_run, tmp_path, monkeypatch):
    write_run("far/seed1", 1, 0.2, gamma=0.9)
    write_run("near/seed1", 1, 0.6, gamma=0.5)
    write_run("apart/seed1", 1, 1.0, gamma=0.7, min_score=0.1)
    drawn = {}
    monkeypatch.setattr(report, "save_figure", lambda axes, path: drawn.update({path.stem: axes}) or path.name)
    report.main(report.Args((tmp_path / "runs",), tmp_path, against=("gamma",)))
    assert "| near | 100 | 1 | 0.60 |" in (tmp_path / "report.md").read_text()
    assert [line.get_xydata().tolist() for line in drawn["gamma"].lines] == [[[0.5, 0.6], [0.9, 0.2]]]
    with pytest.raises(SystemExit, match="--against scene"):
        report.main(report.Args((tmp_path / "runs",), tmp_path, against=("scene",)))


def test_seeds_whose_curves_have_other_steps_are_drawn_together(monkeypatch):
    monkeypatch.setattr(report, "save_figure", lambda axes, _: axes.lines[0].get_xydata().tolist())
    curves = [[[50, 1], [100, 1]], [[40, 0], [60, 4], [100, 5]]]
    runs = [{"settings": {}, "summary": {}, "curve": curve} for curve in curves]
    assert report.plot_learning_curves({"a": runs}, "x", report.Path()) == [[50, 1.5], [100, 3]]


def test_each_downstream_task_has_a_panel_of_its_evaluations(monkeypatch):
    monkeypatch.setattr(report, "save_figure", lambda axes, _: axes.figure.axes)
    summary = {"steps": 20, "x": 1, "evaluations": [[10, 0], [20, 1]], "steps_to_half_success": 20}
    arms = {
        f"{mode}-{task}": [{"seed": 1, "settings": {"task": task}, "summary": summary, "curve": [[20, 0.5]]}]
        for mode, task in [("guided", "cow"), ("scratch", "cow"), ("scratch", "stone")]
    }
    cow, stone = report.plot_learning_curves(arms, "x", report.Path())
    assert (cow.get_title(), [line.get_label() for line in cow.lines]) == (
        "cow",
        ["guided (seeds: 1)", "scratch (seeds: 1)"],
    )
    assert stone.lines[0].get_xydata().tolist() == summary["evaluations"]
    assert cow.lines[0].get_color() != cow.lines[1].get_color() == stone.lines[0].get_color()
    assert "1: 1.00 (half at 20)" in report.format_evaluations(arms, "x")


def test_a_real_run_is_redrawn_from_the_results_file(make_args, tmp_path):
    ellm.main(make_args("runs/one"))
    text = read_report(tmp_path)
    assert "attack zombie" in text and text == read_report(tmp_path, "out/results.json", "again")
    for name in ("achievements_per_episode.png", "achievements.png", "goals.png"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "again" / name).read_bytes()


def test_a_directory_of_results_files_gets_a_report_for_each(write_run, tmp_path):
    write_run("one/a", 1, 0.2)
    write_run("two/a", 1, 0.4)
    write_run("two/b", 1, 0.6, gamma=0.5)
    (results := tmp_path / "results").mkdir()
    (results / "goals.json").write_text("{}")
    texts = {name: read_report(tmp_path, f"runs/{name}", name) for name in ("one", "two")}
    for name in texts:
        (tmp_path / name / "results.json").rename(results / f"{name}.json")
    report.main(report.Args((results,), tmp_path / "all", against=("gamma",)))
    assert (tmp_path / "all/one/report.md").read_text() == texts["one"]
    assert (tmp_path / "all/two/report.md").read_text() == texts["two"] + "\n![gamma](gamma.png)\n"


def test_goals_are_sorted_into_four_kinds():
    goals = {
        "eat cows": {"suggested": 6, "feasible": 4, "rewarded": 3, "matches": ["eat cow"]},
        "eat tree": {"suggested": 3, "rewarded": 1, "matches": ["eat tree"]},
        "sing": {"suggested": 1, "matches": []},
    }
    shares, never = report.compute_goal_shares([{"summary": {"goals": goals}}])
    assert shares["suggested"].tolist() == [0.4, 0.2, 0.3, 0.1] and shares["rewarded"].tolist() == [0.75, 0, 0.25, 0]
    assert len(never) == 21 and "chop tree" in never and "attack cow" not in never


def test_disagreements_are_listed_with_their_votes(write_run, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "read_votes", lambda _: {("mug", "shelf"): 9, ("mug", "sink"): 6, ("mug", "bed"): 1})
    write_run("a", 1, 0.2, scene="Rs_int", scores={"mug": {"shelf": 1, "sink": 0.5, "bed": 0.1, "<b>|$x": 0.8}})
    rows = [line for line in read_report(tmp_path).splitlines() if "| mug |" in line]
    assert rows == ["| tidy | mug | sink | 0.5 | 6 | 7 | 0 |", r"| tidy | mug | &lt;b&gt;\|$x | 0.8 | 0 | 0 | 0 |"]


@pytest.mark.skipif(
    "HOUSEKEEP_DATA" not in os.environ, reason="set HOUSEKEEP_DATA to a directory with Housekeep's files"
)
def test_six_votes_give_the_episodes_labels():
    votes, home = (
        read_votes(os.environ["HOUSEKEEP_DATA"]),
        HousekeepEnv("Benevolence_1_int", 15, os.environ["HOUSEKEEP_DATA"]).batch.homes[0],
    )
    assert home.correct == {
        name: {place for place in home.places if votes.get((name, place), 0) >= 6} for name in home.objects
    }


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "there is no run"), ("{", "cannot read"), ('{"format_version": 9}', "format 9")]
)
def test_bad_input_is_refused(tmp_path, content, cause):
    if content:
        (tmp_path / "runs").write_text(content)
    with pytest.raises(SystemExit, match=cause):
        read_report(tmp_path)

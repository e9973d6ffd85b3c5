"""The learned captioner: what it may read, what it learns, and how it is measured."""

import json
from pathlib import Path

import ellm_learned_captioner as learned
import numpy as np
import pytest
from conftest import assert_resume_changes_nothing, get_exit_message, set_up_state, step_by_name

from ellm_envs.crafter.caption_audit import Confusion
from ellm_envs.crafter_names import SUBJECTS


def test_scattered_play_shows_every_fact_and_the_rarest_skills():
    envs = learned.make_envs(learned.Args(), 60)
    frames, infos = zip(*learned.play_scattered(envs, 0), strict=True)
    assert all(np.any([info[kind] for info in infos], axis=(0, 1)).all() for kind in SUBJECTS)
    captions = {caption for info in infos for caption in learned.caption_transitions(info)}
    assert {"mine diamond", "make stone pickaxe", "eat zombie"} <= captions
    brightness = np.array(frames)[:, :, :49].mean(axis=(2, 3, 4))
    assert brightness.min() < 40 and brightness.max() > 90


@pytest.mark.slow
def test_it_learns_to_read_unseen_worlds():
    args, captioner = learned.Args(labels=6000, captioner_updates=900, eval_episodes=10), learned.Captioner()
    learned.train_captioner(args, captioner)
    summary = learned.audit_scattered_play(args, captioner).confusions["scattered"].summarize()
    assert min(summary[f"{kind}_{key}"] for kind in ("facts", "transitions") for key in ("precision", "recall")) > 0.7


def test_facts_and_transitions_come_from_the_network_and_not_from_the_simulator():
    captioner = learned.Captioner().requires_grad_(False)
    envs = learned.LearnedCaptions(learned.make_envs(learned.Args(), 1), captioner)
    captioner.thing.bias[:] = captioner.inventory.bias[:] = -1e6
    info = set_up_state(envs, "tree")
    assert learned.caption_states(info, SUBJECTS) == [()]
    assert "You face tree." in learned.caption_states(info["truth"], SUBJECTS)[0]
    for bias, expected in [(-1e6, None), (1e6, "chop tree")]:  # the first chop works, and the second fails
        captioner.transition_head[-1].bias[:] = bias
        assert learned.caption_transitions(step_by_name(envs, "chop tree")[4]["final_info"]) == [expected]


def test_precision_and_recall_by_hand():
    confusion = Confusion()
    confusion.add([("You see cow.", "You see tree."), ("You see tree.",)], ["chop tree", "chop tree"])
    confusion.add([(), ("You see tree.",)], ["chop tree", ""])
    summary = confusion.summarize()
    assert summary["facts"] == {
        "You see cow.": {"occurred": 1, "precision": None, "recall": 0},
        "You see tree.": {"occurred": 1, "precision": 0.5, "recall": 1},
    }
    assert (summary["facts_recall"], summary["transitions_precision"], summary["transitions_recall"]) == (0.5, 1, 0.5)


def test_a_resumed_run_keeps_its_captioner_and_reports_on_it(make_args):
    settings = dict(labels=300, captioner_updates=9, eval_episodes=1, num_envs=2, train_frequency=50)
    summary = assert_resume_changes_nothing(make_args, 120, 220, learned, **settings)
    assert summary["captioner"]["played"]["facts"]["You see grass."]["occurred"] > 0
    directory = Path(make_args("pieces").run_dir)
    assert json.loads((directory / "summary.json").read_text())["captioner"] == summary["captioner"]
    assert (directory / "confusion.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("labels", "cause"), [(0, "--labels 0"), (10**9, "GB of memory")])
def test_a_bad_label_count_is_refused(make_args, labels, cause):
    assert cause in get_exit_message(make_args(script=learned, labels=labels))

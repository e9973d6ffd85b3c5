"""Every script on a GPU. Without one, these are skipped."""

import apt_dqn
import ellm_learned_captioner
import noveld_dqn
import pytest
import rnd_dqn
import torch
from conftest import SMALL_MODEL, assert_resume_changes_nothing, read_outcome, resume_run

import ellm_dqn_crafter as ellm
import ellm_dqn_housekeep
import finetune_guided as finetune
from ellm_utils.checkpoint import read_checkpoint
from ellm_utils.language_model import LanguageModel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "settings",
    [
        dict(script=ellm),
        dict(script=ellm, obs="pixels"),
        dict(script=ellm_dqn_housekeep, goals="oracle", goals_file=None),
        *(dict(script=script, obs="pixels") for script in (rnd_dqn, apt_dqn, noveld_dqn)),
        dict(script=ellm_learned_captioner, labels=300, captioner_updates=9),
    ],
)
def test_an_extended_run_equals_an_uninterrupted_one(make_args, settings):
    assert_resume_changes_nothing(make_args, 200, 400, device="cuda", num_envs=2, eval_episodes=1, **settings)


@pytest.mark.parametrize("obs", ["symbolic", "pixels"])
def test_the_first_update_has_the_same_gradients_as_on_the_cpu(make_args, obs):
    gradients = []
    for device in ("cpu", "cuda"):
        settings = dict(total_timesteps=200, learning_starts=196, end_e=1, fade_to=1)
        ellm.main(args := make_args(device, device=device, obs=obs, **settings))
        states = read_checkpoint(args.run_dir)["optimizer"]["state"].values()
        gradients.append(torch.cat([state["exp_avg"].flatten() for state in states]))
    assert (gradients[0] - gradients[1]).norm() < 1e-2 * gradients[0].norm()


@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_run_resumes_on_the_other_device(make_args, first, second):
    ellm.main(args := make_args(device=first, total_timesteps=400))
    before = read_outcome(args.run_dir)[0]
    summary = resume_run(ellm, args.run_dir, "--total-timesteps", 800, "--device", second)
    assert summary["steps"] == 800 and read_outcome(args.run_dir)[0] != before


@pytest.mark.parametrize("mode", ["guided", "direct"])
def test_an_agent_from_the_cpu_is_fine_tuned(make_args, mode):
    ellm.main(source := make_args("source", total_timesteps=200))
    settings = dict(script=finetune, task="game", mode=mode, checkpoint=source.run_dir, device="cuda")
    finetune.main(args := make_args(total_timesteps=4, **settings))
    before = read_outcome(args.run_dir)[0]
    resume_run(finetune, args.run_dir, "--total-timesteps", 1200)
    assert read_outcome(args.run_dir)[0] != before


def test_the_language_model_answers_as_on_the_cpu():
    cpu, gpu = (LanguageModel(SMALL_MODEL, device=device) for device in ("cpu", "cuda"))
    question = ellm.FACT_PROMPT + "You see tree. Go and", [" chop tree", " sleep"]
    assert gpu.score_continuations(*question) == pytest.approx(cpu.score_continuations(*question), abs=1e-3)
    assert ellm.generate_goals(gpu, ["You see tree."]) == ellm.generate_goals(cpu, ["You see tree."])
    assert gpu.backend.model.device.type == "cuda"

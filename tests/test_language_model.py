"""Local language models and the answer cache."""

import json
import multiprocessing
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from conftest import SMALL_MODEL, get_exit_message

import ellm_dqn_crafter as ellm
from ellm_utils import cli, local_model
from ellm_utils.cache import AnswerCache, SentenceEncoder
from ellm_utils.language_model import LanguageModel

PROMPT = ellm.FACT_PROMPT + "You have wood. Use it to"
CONTINUATIONS = [" sleep\n", " make wood sword\n", " make wood pickaxe", " mine stone", " mine stone pickaxe", "ols"]
TINY = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
ARCHITECTURES = {
    "llama": TINY,
    "mistral": TINY | dict(sliding_window=None),
    "qwen2": TINY,
    "qwen3": TINY | dict(head_dim=8),
    "smollm3": TINY | dict(use_cache=False, no_rope_layer_interval=2),
    "mistral window": TINY | dict(sliding_window=16),
    "gemma3_text": TINY | dict(sliding_window=128, head_dim=8),
    "lfm2": TINY | dict(layer_types=["conv", "full_attention"]),
    "qwen3_5_text": TINY | dict(layer_types=["linear_attention", "full_attention"], head_dim=32),
    "falcon_h1": TINY | dict(mamba_d_ssm=32, mamba_n_heads=4, mamba_d_state=4, mamba_chunk_size=16),
    "gpt_neo": dict(
        hidden_size=32, num_layers=2, num_heads=4, attention_types=[[["global", "local"], 1]], window_size=16
    ),
    "gpt2": dict(n_embd=32, n_layer=2, n_head=4),
    "bloom": dict(hidden_size=32, n_layer=2, n_head=4),
    "mamba": dict(hidden_size=32, num_hidden_layers=2, state_size=4),
}


def build_tokenizer():
    """In the style of SentencePiece: it prepends a space to the text, and a start token."""
    tokenizer = tokenizers.SentencePieceBPETokenizer()
    tokenizer.train_from_iterator([PROMPT, *CONTINUATIONS], 200, 1, ["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    options = dict(unk_token="<unk>", bos_token="<s>", eos_token="</s>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer, **options)


def save_random_model(directory, architecture, dtype=torch.bfloat16):
    torch.manual_seed(0)
    settings = ARCHITECTURES[architecture] | dict(vocab_size=256, initializer_range=0.3)
    settings |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
    config = transformers.AutoConfig.for_model(architecture.split()[0], **settings)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return str(directory)


def score_plainly(name, prompt, continuations):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, scores = transformers.AutoTokenizer.from_pretrained(name), []
    for continuation in continuations:
        prompt_tokens, tokens = tokenizer.encode(prompt), tokenizer.encode(prompt + continuation)
        start = len(prompt_tokens) - (tokens[: len(prompt_tokens)] != prompt_tokens)  # the last token may merge
        with torch.no_grad():
            log_probabilities = model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
        scores.append(sum(log_probabilities[index - 1, tokens[index]].item() for index in range(start, len(tokens))))
    return scores


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_scores_equal_a_plain_forward_pass(tmp_path, architecture):
    name = save_random_model(tmp_path, architecture)
    llm = LanguageModel(name)
    scores = llm.score_continuations(PROMPT, CONTINUATIONS)
    assert scores == pytest.approx(score_plainly(name, PROMPT, CONTINUATIONS), abs=2e-3)
    assert llm.backend.is_packable == (architecture in local_model.PACKABLE_MODEL_TYPES)
    assert any(parameter.dtype == torch.bfloat16 for parameter in llm.backend.model.parameters())


def test_a_real_models_batch_is_scored_exactly_over_several_passes(monkeypatch):
    monkeypatch.setattr(local_model, "MAX_PACKED_TOKENS", 20)
    prompts = ["Tips.\nYou see tree. Go and", "Tips.\nYou have wood. Use it to"]
    expected = [score_plainly(SMALL_MODEL, prompt, CONTINUATIONS) for prompt in prompts]
    np.testing.assert_allclose(LanguageModel(SMALL_MODEL).score_batch(prompts, CONTINUATIONS), expected, atol=1e-3)


def test_completed_lines_have_the_models_probabilities():
    llm, prompt = (
        LanguageModel(SMALL_MODEL),
        "You see wolf. Go and attack wolf\nYou see gold. Go and mine gold\nYou see ore. Go and",
    )
    (lines,) = llm.complete_lines([prompt], 0.01)
    best = max(lines, key=lines.get)
    assert "ore" in best and min(lines.values()) >= 0.01
    assert lines[best] == pytest.approx(np.exp(llm.score_continuations(prompt, [f" {best}\n"])[0]), rel=0.05)


@pytest.mark.slow
def test_a_real_model_is_asked_once_and_its_goals_file_gives_the_same_run(make_args, monkeypatch, tmp_path):
    cold = make_args("cold", goals_file=None, cache_dir=str(tmp_path / "cache"))
    assert ellm.main(cold)["llm_queries"] == 34
    written = Path(cold.run_dir, "goals.json")
    scores = json.loads(written.read_text())
    assert max(scores["You see water."], key=scores["You see water."].get) == "drink water"

    monkeypatch.setattr(LanguageModel, "backend", None)
    monkeypatch.setattr(SentenceEncoder, "model", None)
    for name, changes in {"warm": dict(goals_file=None), "file": dict(goals_file=str(written))}.items():
        assert ellm.main(args := make_args(name, cache_dir=cold.cache_dir, **changes))["llm_queries"] == 0
        assert (
            Path(args.run_dir, "episodes.jsonl").read_text() == Path(cold.run_dir, "episodes.jsonl").read_text() != ""
        )


def test_a_local_model_generates_with_or_without_a_system_role():
    llm = LanguageModel(SMALL_MODEL)
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    llm.backend.tokenizer.chat_template = refusal + llm.backend.tokenizer.chat_template
    scores = ellm.generate_goals(llm, ["You see tree. You see water."])
    assert any("tree" in goal or "water" in goal for goal in scores["You see tree. You see water."])
    assert ellm.generate_goals(llm, list(scores)) == scores and (llm.query_count, llm.hit_count) == (1, 1)


def test_a_model_that_cannot_be_used_gets_one_line(make_args, tmp_path, monkeypatch):
    name = save_random_model(tmp_path / "model", "llama")
    assert "has no chat template" in get_exit_message(make_args(llm=name, goals_file=None, ask="generate"))
    assert "is an encoder" in get_exit_message(make_args(llm=ellm.Args.encoder, goals_file=None))
    weights = Path(name, "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-500])
    assert f"cannot load --llm {name}" in get_exit_message(make_args(llm=name, goals_file=None))
    monkeypatch.setattr(cli, "get_available_memory", lambda: 10**8)
    assert f"--llm {name} needs 0.5 GB of memory" in get_exit_message(make_args(llm=name, goals_file=None))


def test_a_changed_model_is_asked_again(tmp_path, monkeypatch):
    def count_queries(name):
        llm = LanguageModel(name, cache_dir=str(tmp_path / "cache"))
        llm.answer([["question"]], lambda questions: ["answer"])
        return llm.query_count

    def count_queries_at(commit):
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: f"snapshots/{commit}/config.json")
        return count_queries("publisher/model")

    assert [count_queries_at(commit) for commit in "aabba"] == [1, 0, 1, 0, 0]
    (directory := tmp_path / "model").mkdir()
    assert [count_queries(str(directory)) for _ in range(2)] == [1, 0]
    (directory / "model.safetensors").write_text("new weights")
    assert count_queries(str(directory)) == 1


def fill_cache(directory, name):
    cache = AnswerCache(directory)
    return [cache.put(index, name) for index in range(100)]


def test_parallel_runs_agree_on_every_answer(tmp_path):
    with multiprocessing.get_context("fork").Pool(3) as pool:
        first, *others = pool.starmap(fill_cache, [(str(tmp_path), name) for name in "abc"])
    assert others == [first, first]

"""How answers become goals: parsing, grounding and scoring, with a stand-in server on loopback."""

import dataclasses
import http.server
import json
import signal
import threading
import types
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import build_agent, get_exit_message, start_process

import ellm_dqn_crafter as ellm
import ellm_dqn_housekeep
from ellm_envs.crafter_names import PHRASES
from ellm_utils import server_model
from ellm_utils.checkpoint import read_checkpoint
from ellm_utils.language_model import LanguageModel

KEY = "sk-test-0123456789"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        is_authorized = self.headers["Authorization"] == f"Bearer {KEY}"
        status, body = self.server.respond(request) if is_authorized else (401, {"error": "no key"})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("x-should-retry", "false")  # so that the client's own retries do not slow the tests
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def build_reply(content, finish_reason="stop", top_tokens=()):
    listed = [{"token": token, "logprob": -0.1 - 4 * rank} for rank, token in enumerate(top_tokens)]
    logprobs = {"content": [listed[0] | {"top_logprobs": listed}]} if listed else None
    return 200, {"choices": [{"message": {"content": content}, "finish_reason": finish_reason, "logprobs": logprobs}]}


def answer_yes_if(condition):
    return build_reply("", top_tokens=[" Yes", "no"] if condition else ["No", "Maybe"])


def get_question(request):
    return request["messages"][-1]["content"]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(http.server.ThreadingHTTPServer, "request_queue_size", 64)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        server.respond = lambda _: build_reply("1. Chop trees.\n\n- chop grass, sleep")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def served_args(make_args, server, request):
    settings = dict(ask="generate", goals_file=None, llm_base_url=server.url, llm=request.node.originalname)
    return lambda *name, **changes: make_args(*name, **settings | changes)


def read_log(args):
    return Path(args.run_dir, "episodes.jsonl").read_text()


@pytest.mark.parametrize(
    "reply",
    [
        "1. Chop tree\n2. Drink water\n3. Attack cow",
        "Here are some ideas:\n\n1) **Chop tree**\n2) __Drink water__\n3) *Attack cow*",
        "- **Chop** tree\n* **Drink** water\n• **Attack** cow",
        "1. **Chop tree**: it gives wood.\n2. **Drink water:** you are thirsty, and tired.\n3. **Attack cow**:",
        "- chop tree - for wood\n- drink water – you are thirsty\n- attack cow—for food",
        "- chop tree (for wood)\r\n- drink water (you are thirsty)\r\n- attack cow (for food)",
        "- `chop tree`\n- `drink water`\n- `attack cow`",
        '["chop tree", "drink water", "attack cow"]',
        '```json\n{"goals": [\n  "chop tree",\n  "drink water",\n  "attack cow"\n]}\n```',
        "Goals: chop tree, drink water; attack cow.",
        "## Next steps\nSure!\n- chop tree\n  It gives wood.\n- drink water\n- attack cow\n\nGood luck!",
        "<think>\nI could try, attack zombie, mine diamond.\n</think>\n- chop tree\n- drink water\n- attack cow",
        "I could mine diamond.\n</think>\nchop tree\ndrink water\nattack cow",
    ],
)
def test_a_reply_is_parsed_whatever_its_format(server, reply):
    server.respond = lambda _: build_reply(reply)
    (goals,) = ellm.generate_goals(LanguageModel("model", server.url), ["You see tree."]).values()
    assert list(goals) == ["chop tree", "drink water", "attack cow"]


@pytest.mark.parametrize("content", [None, "<think>\nThe verbs are mine, eat, attack, chop, and"])
def test_an_unusable_reply_is_quoted_and_never_cached(served_args, server, tmp_path, content):
    server.respond, working = lambda _: build_reply(content, "length"), server.respond
    args = served_args(cache_dir=str(tmp_path / "cache"), total_timesteps=4, eval_episodes=1)
    assert f"{content or ''!r}, finish_reason 'length'" in get_exit_message(args)
    server.respond = working
    assert "chop trees" in ellm.main(args)["goals"]


@pytest.mark.parametrize(
    ("short_reply", "expected"),
    [("- sleep\n- sleep\n- sle", ["sleep"]), ("I could sing.\nOr", ["chop tree"]), (None, ["chop tree"])],
)
def test_only_a_reply_that_may_be_reasoning_gets_more_tokens(server, short_reply, expected):
    """A small model repeats itself up to any limit, which takes a slow server minutes."""
    replies = {48: build_reply(short_reply, "length"), 1024: build_reply("I could sing.\n</think>\n- chop tree")}
    server.respond = lambda request: replies[request["max_tokens"]]
    assert list(ellm.generate_goals(LanguageModel("model", server.url), ["?"])["?"]) == expected


def test_an_empty_reply_in_a_cache_of_format_1_is_asked_again(server):
    llm, messages = LanguageModel("model", server.url), [{"role": "user", "content": "?"}]
    for max_tokens, cached in ((1, ""), (2, "- sing")):
        llm.cache.put(["model", [], [server.url, messages, max_tokens]], cached)
    assert "Chop trees" in llm.chat([messages], 1)[0] and llm.chat([messages], 2) == ["- sing"]


def test_a_spent_budget_saves_and_a_larger_one_goes_on(served_args, server, make_args):
    assert "budget of 20 queries is spent" in get_exit_message(served_args(llm_budget=20))
    directory = Path(served_args().run_dir)
    assert len(server.requests) == 20 and read_checkpoint(directory)["progress"]["global_step"] > 0
    query_count = ellm.main(served_args(resume=True))["llm_queries"]
    questions = list(map(get_question, server.requests))
    assert query_count == len(questions) == len(set(questions))
    assert list(json.loads((directory / "goals.json").read_text())[questions[0]]) == [
        "chop trees",
        "chop grass",
        "sleep",
    ]
    files = [*directory.iterdir(), *Path(served_args().cache_dir).iterdir()]
    assert not any(KEY.encode() in file.read_bytes() for file in files)

    for args in (served_args("warm", llm_budget=0), make_args("file", goals_file=str(directory / "goals.json"))):
        assert ellm.main(args)["llm_queries"] == 0
        assert read_log(args) == read_log(served_args()) != ""


@pytest.mark.parametrize("limit", [0, 20])
def test_a_refusal_is_one_line_without_the_key(served_args, server, limit):
    working = server.respond
    server.respond = lambda request: working(request) if len(server.requests) <= limit else (401, {"error": KEY})
    message = get_exit_message(served_args())
    assert "AuthenticationError 401" in message and KEY not in message
    assert ("--resume" in message) == Path(served_args().run_dir, "checkpoint.pt").exists() == bool(limit)


def test_an_unreachable_server(served_args, server):
    server.shutdown()
    server.server_close()
    assert "APIConnectionError" in get_exit_message(served_args())


def test_answers_without_a_goal_are_an_error(served_args, server):
    server.respond = lambda _: build_reply("I am sorry, I do not know this game.")
    assert "no usable goal" in get_exit_message(served_args())


def test_threads_are_honoured_while_a_server_generates(served_args):
    torch.set_num_threads(2)
    ellm.main(served_args(threads=1, total_timesteps=8, eval_episodes=1))
    assert torch.get_num_threads() == 1


def test_rejected_optional_parameters_are_dropped_and_others_are_named(server):
    def reject_parameters(request):
        rejected = [name for name in ("max_tokens", "temperature", "logprobs") if name in request]
        return (400, {"error": {"message": f"Unsupported: '{rejected[0]}'"}}) if rejected else build_reply("- sleep")

    server.respond, llm = reject_parameters, LanguageModel("model", server.url)
    assert ellm.generate_goals(llm, ["You feel sleepy."]) == {"You feel sleepy.": {"sleep": 1}}
    with pytest.raises(ConnectionError, match="BadRequestError 400 logprobs"):
        llm.score_yes(["?"])


def test_a_rate_limit_is_waited_out_for_about_a_minute(server, monkeypatch):
    delays = []
    monkeypatch.setattr(server_model, "time", types.SimpleNamespace(sleep=delays.append))
    server.respond = lambda _: build_reply("- sleep") if 50 < sum(delays) < 70 else (429, {})
    assert ellm.generate_goals(LanguageModel("model", server.url), ["?"]) == {"?": {"sleep": 1}}
    delays.append(100)
    with pytest.raises(ConnectionError, match="RateLimitError 429"):
        ellm.generate_goals(LanguageModel("model", server.url), ["?"])


def test_requests_are_concurrent(server):
    barrier = threading.Barrier(4, timeout=20)
    server.respond = lambda request: (barrier.wait(), answer_yes_if(get_question(request) == "b"))[1]
    assert LanguageModel("model", server.url).score_yes(list("abcd")) == pytest.approx([-4, 4, -4, -4])


def test_a_server_scores_crafters_goals(served_args, server):
    def respond(request):
        last_line, _, question = get_question(request).splitlines()[-3:]
        return answer_yes_if(
            any(f'"{goal}"' in question and last_line.startswith(("-", fact)) for fact, goal in expected)
        )

    expected = [("You see tree.", "chop tree"), ("You feel sleepy.", "sleep")]

    server.respond = respond
    ellm.main(args := served_args(ask="score", total_timesteps=4, eval_episodes=1, min_score=0.6))
    scores = json.loads(Path(args.run_dir, "goals.json").read_text())
    suggested = [(fact, goal) for fact, row in scores.items() for goal, score in row.items() if score >= 0.6]
    assert suggested == expected


def test_a_server_that_is_undecided_about_every_phrase_is_refused_before_any_fact(served_args, server):
    listed = [{"token": "Yes", "logprob": -0.65}, {"token": "No", "logprob": -0.75}]
    choice = {"message": {"content": "Yes"}, "logprobs": {"content": [listed[0] | {"top_logprobs": listed}]}}
    server.respond = lambda _: (200, {"choices": [choice]})
    assert "about 0.5" in get_exit_message(served_args(ask="score")) and len(server.requests) == 134


@pytest.mark.slow
def test_ctrl_c_saves_and_exits_while_a_server_does_not_answer(served_args, server):
    is_waiting, is_released, respond = threading.Event(), threading.Event(), server.respond

    def hang_later(request):
        if len(server.requests) > 12:
            is_waiting.set()
            is_released.wait(100)
        return respond(request)

    server.respond = hang_later
    process = start_process(args := served_args())
    try:
        assert is_waiting.wait(200)
        process.send_signal(signal.SIGINT)
        assert "Stopped at step" in process.communicate(timeout=60)[1] and process.returncode == 130
    finally:
        is_released.set()
    assert read_checkpoint(args.run_dir)["progress"]["global_step"] > 0


def test_a_paraphrase_above_the_threshold_is_kept_without_grounding(make_args):
    agent = build_agent(make_args(ask="generate-per-fact", grounding_threshold=1))
    agent.llm = LanguageModel("stand-in")
    agent.llm.score_batch = lambda prompts, texts: [[-9 + 8 * text.startswith(" chop") for text in texts]]
    agent.llm.complete_lines = lambda prompts, **_: [{"chop the tree": 0.5, "cut down the tree": 0.1} for _ in prompts]
    assert list(ellm.ask_per_fact(agent)["You see tree."]) == ["chop the tree"]


def test_a_server_generates_for_each_fact_and_its_goals_are_verified(served_args, server):
    def respond(request):
        if "logprobs" in request:
            return answer_yes_if('"attack cow"' in get_question(request))
        return build_reply("- kill cow\n- drink cow\n- sing" if get_question(request) == "You see cow." else "- sing")

    server.respond = respond
    summary = ellm.main(served_args(ask="generate-per-fact", total_timesteps=400))
    assert summary["llm_queries"] <= 200 and summary["goals"]["kill cow"]["matches"] == ["attack cow"]
    assert set(summary["goals"]) == {"kill cow"}


def test_a_server_must_answer_housekeep_with_yes_or_no(served_args, server, home_file):
    args = served_args()
    args = ellm_dqn_housekeep.Args(
        **{
            name: value for name, value in vars(args).items() if name in ("llm", "llm_base_url", "run_dir", "cache_dir")
        },
        **dict(scene=str(home_file), total_timesteps=1, eval_episodes=1, buffer_size=2000),
    )
    assert "gives no log-probabilities" in get_exit_message(args)
    server.respond = lambda _: build_reply("", top_tokens=["<think>", "yes", "no"])
    assert "began its reply with '<think>'" in get_exit_message(args)
    server.respond = lambda _: answer_yes_if(True)
    assert "no object is misplaced" in get_exit_message(dataclasses.replace(args, llm="always-yes"))
    server.respond = lambda request: answer_yes_if("shelf" in get_question(request))
    ellm_dqn_housekeep.main(args)
    yes, no = 1 / (1 + np.exp([-4, 4]))  # the first listed token is e**4 times as likely as the second
    expected = {"kitchen shelf": 1, "kitchen table": (no / yes) ** 0.25 * (0.3 / yes) ** 4}
    assert read_checkpoint(args.run_dir)["scores"]["mug"] == pytest.approx(expected, rel=0.02)


def test_typed_goals_pay_or_are_listed_with_their_nearest_caption(make_args, goals_file, capsys):
    paraphrases = {"cut down the tree": "chop tree", "kill cow": "attack cow", "place table": "place crafting table"}
    paraphrases |= {"make table": "make crafting table", "craft wooden pickaxe": "make wood pickaxe"}
    unclear = ["chop tre", "collect wood", "collect sapling", "build a house"]
    goals_file.write_text(json.dumps({"You see grass.": dict.fromkeys([*paraphrases, *unclear], 1)}))
    goals = ellm.main(make_args(total_timesteps=4, eval_episodes=1))["goals"]
    assert {goal: counts["matches"] for goal, counts in goals.items() if counts["matches"]} == {
        goal: [phrase] for goal, phrase in paraphrases.items()
    }
    listed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("No caption matches")]
    assert [line.split("'")[1] for line in listed] == sorted(unclear)
    assert all(line.split("'")[3] in PHRASES for line in listed)


def score_with_stand_in(args, get_log_probability, facts=()):
    def score_batch(prompts, continuations):
        return [[get_log_probability(prompt, text.strip()) for text in continuations] for prompt in prompts]

    agent = build_agent(args)
    agent.facts += facts
    agent.llm = LanguageModel("stand-in")
    agent.llm.score_batch = score_batch
    return ellm.ask_per_fact(agent)


def test_a_facts_goals_do_not_depend_on_other_facts(make_args):
    def get_log_probability(prompt, text):
        return 0 if "1 wood" in prompt and text == "chop tree" else -3 - zlib.crc32((prompt + text).encode()) % 50 / 10

    before = score_with_stand_in(make_args(), get_log_probability)
    after = score_with_stand_in(make_args(), get_log_probability, ["You have 1 wood."])
    assert after.pop("You have 1 wood.") and after == before and any(map(any, map(dict.values, before.values())))


@pytest.mark.parametrize(("log_probability", "is_suggested"), [(0, True), (-12, False)])
def test_the_model_decides_about_a_phrase_that_is_alone_on_its_noun(make_args, log_probability, is_suggested):
    scores = score_with_stand_in(
        make_args(), lambda _, text: log_probability if text == "sleep" else -6 + 5 * text.startswith("eat")
    )
    best = max(row.get("sleep", 0) for row in scores.values())
    assert (best >= ellm.Args.min_score) == is_suggested


def test_a_low_min_score_is_honoured(make_args):
    rng = np.random.default_rng(0)
    scores = score_with_stand_in(make_args(min_score=0.01), lambda *_: rng.normal(-6, 2))
    assert any(0.01 <= score < 0.05 for row in scores.values() for score in row.values())

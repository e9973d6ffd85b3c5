"""Language models: a stand-in server's replies and rejections, interrupts, saved state, and greedy decoding."""

import _thread
import http.server
import json
import math
import signal
import threading

import pytest
import tokenizers
import torch
import transformers

from ellm_utils.language_model import LanguageModel

MESSAGES = [{"role": "user", "content": "?"}]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        status, body = self.server.respond(request)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(http.server.ThreadingHTTPServer, "request_queue_size", 64)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def llm(server):
    return LanguageModel("model", f"http://127.0.0.1:{server.server_port}/v1")


def build_reply(content, finish_reason="stop", logprobs=None):
    return 200, {"choices": [{"message": {"content": content}, "finish_reason": finish_reason, "logprobs": logprobs}]}


def build_scored_reply(generated, listed):
    """`generated` is a pair of a token and its probability, and `listed` is a list of them."""
    first, *entries = ({"token": token, "logprob": math.log(value)} for token, value in [generated, *listed])
    return build_reply(generated[0], logprobs={"content": [first | {"top_logprobs": entries}]})


def get_yes_probability(llm, question="?"):
    return llm.compute_likelihoods([question], ["phrase"], "{} {}")[0]["phrase"]


@pytest.mark.parametrize(
    ("generated", "listed", "expected"),
    [
        (("No", 0.4), [("No", 0.4), ("Yes", 0.3), ("yes", 0.29)], 0.60),
        (("Yes", 0.4), [("Yes", 0.4), (" No", 0.3), ("NO", 0.29)], 0.40),
        (("Yes", 0.7), [("Yes", 0.7), ("yes", 0.29)], 0.99),
        (("No", 0.7), [("No", 0.7), ("no", 0.3)], 0),
        (("Yes", 0.9), [("No", 0.09), ("Maybe", 0.005), ("The", 0.001)], 0.91),
        (("Yes", 0.6), [("Yes", 0.6), ("Maybe", 0.006)], 0.99),
        (("No", 0.8), [], 0.2),
    ],
)
def test_the_probability_of_yes_sums_its_spellings(server, llm, generated, listed, expected):
    server.respond = lambda _: build_scored_reply(generated, listed)
    assert get_yes_probability(llm) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    ("status", "message", "limit"), [(400, "top_logprobs must be at most 5", 5), (422, "invalid request", 2)]
)
def test_top_logprobs_is_lowered_until_it_is_accepted(server, llm, status, message, limit):
    reply = build_scored_reply(("Yes", 0.75), [("Yes", 0.75), ("No", 0.25)])
    server.respond = lambda request: (status, {"error": message}) if request["top_logprobs"] > limit else reply
    assert get_yes_probability(llm) == pytest.approx(0.75)
    server.requests.clear()
    get_yes_probability(llm, "another question")
    assert [request["top_logprobs"] for request in server.requests] == [limit]


def test_an_unrelated_rejection_is_an_error_and_keeps_top_logprobs(server, llm):
    server.respond = lambda _: (400, {"error": "the prompt is too long"})
    for _ in range(2):
        with pytest.raises(ConnectionError, match="BadRequestError 400"):
            llm.score_yes(["?"])
    assert [request["top_logprobs"] for request in server.requests] == [20, 10, 5, 2, 1] * 2


@pytest.mark.parametrize(
    ("status", "errors", "expected"),
    [
        (422, {"temperature": "temperature is not permitted"}, {"max_tokens": 48}),
        (
            400,
            {"max_tokens": "'max_tokens' is not supported. Use 'max_completion_tokens' instead."},
            {"max_completion_tokens": 48, "temperature": 0},
        ),
        (400, dict.fromkeys(["max_tokens", "max_completion_tokens"], "max_tokens is too large"), {"temperature": 0}),
    ],
)
def test_a_rejected_parameter_is_replaced_or_omitted(server, llm, status, errors, expected):
    def respond(request):
        messages = [message for name, message in errors.items() if name in request]
        return (status, {"detail": [{"msg": messages[0]}]}) if messages else build_reply("- sleep")

    server.respond = respond
    assert llm.chat([MESSAGES], 48) == ["- sleep"]
    assert server.requests[-1] == {"model": "model", "messages": MESSAGES, **expected}


def test_only_the_text_parts_of_a_reply_are_read(server, llm):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "I could sing."}]}
    parts = [thinking, {"type": "text", "text": "- sleep\n"}, {"type": "text", "text": "- chop tree"}]
    server.respond = lambda _: build_reply(parts)
    assert llm.chat([MESSAGES], 48) == ["- sleep\n- chop tree"]


@pytest.mark.parametrize("content", ["- sleep\n- chop tree\n- attack zom", "- sleep\n- chop tree\n"])
def test_a_line_that_a_content_filter_truncates_is_dropped(server, llm, content):
    server.respond = lambda _: build_reply(content, "content_filter")
    assert llm.chat([MESSAGES], 48) == ["- sleep\n- chop tree"]


@pytest.mark.parametrize("reply", [build_reply("- attack zom", "content_filter"), build_reply([1]), build_reply([])])
def test_a_reply_without_usable_text_is_a_connection_error(server, llm, reply):
    server.respond = lambda _: reply
    with pytest.raises(ConnectionError, match="no answer"):
        llm.chat([MESSAGES], 48)


def test_an_interrupt_does_not_wait_for_a_server_that_never_answers(server, llm, request):
    """Python does not wait for daemon threads at exit."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    released, answered = threading.Event(), threading.Event()

    def respond(_):
        _thread.interrupt_main()
        released.wait(60)
        answered.set()
        return build_reply("- sleep")

    server.respond = respond
    previous_threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        llm.chat([MESSAGES], 48)
    assert not answered.is_set()
    assert all(thread.daemon for thread in set(threading.enumerate()) - previous_threads)
    released.set()


@pytest.mark.parametrize("cached", ["", " \n", "<think>I could sing."])
def test_an_unusable_cached_reply_is_replaced(server, llm, cached):
    server.respond = lambda _: build_reply("- sleep")
    llm.cache.put(llm.get_key([MESSAGES, 48]), cached)
    assert llm.chat([MESSAGES], 48) == llm.chat([MESSAGES], 48) == ["- sleep"]
    assert (len(server.requests), llm.query_count, llm.hit_count) == (1, 1, 1)


def test_the_query_count_is_saved_and_restored(server, llm):
    server.respond = lambda _: build_reply("- sleep")
    llm.load_state_dict({"query_count": 7})
    llm.chat([MESSAGES], 48)
    assert llm.state_dict() == {"query_count": 8}


def save_random_model(directory, **generation_options):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    model.generation_config.update(**generation_options)
    model.save_pretrained(directory)
    vocabulary = {word: index for index, word in enumerate("abcdefghijklmno?")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    template = "{{ messages[0].content }}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(directory)
    return str(directory)


def test_a_local_reply_is_greedy_whatever_the_generation_config(tmp_path):
    plain = LanguageModel(save_random_model(tmp_path / "plain"))
    options = dict(repetition_penalty=5.0, no_repeat_ngram_size=2, num_beams=2, do_sample=True)
    penalized = LanguageModel(save_random_model(tmp_path / "penalized", **options))
    assert penalized.chat([MESSAGES], 8) == plain.chat([MESSAGES], 8)


def test_a_local_reply_ends_at_a_stop_token_of_the_generation_config(tmp_path):
    llm = LanguageModel(save_random_model(tmp_path, eos_token_id=list(range(16))))
    assert len(llm.chat([MESSAGES], 8)[0]) == 1

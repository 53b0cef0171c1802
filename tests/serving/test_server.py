"""The official client and plain HTTP against the real server."""

import gc
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from eagle import DecodeConfig, Engine, TargetConfig
from eagle.commands.serving import ServeCommand
from eagle.decoding.pool import CachePool
from eagle.decoding.scheduler import Scheduler
from eagle.serving.hosts import HostPolicy
from eagle.serving.protocol import ApiError, Reply
from tests import tiny
from tests.processes import QUICK, environment, run_program, start

HELLO = [{"role": "user", "content": "hello"}]
JSON = {"content-type": "application/json"}


def connect(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def expected_text(stock, target, messages, count):
    prompt = target.chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    tokens = tiny.greedy(stock, prompt, count)
    return target.chat.tokenizer.decode([token for token in tokens if token != tiny.END]), len(prompt), len(tokens)


def metrics(url):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    return {
        "".join([s.name, *s.labels.values()]).removeprefix("drafthead_"): s.value for f in families for s in f.samples
    }


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def error_of(reply):
    """The status and the message of a reply, which must have OpenAI's error shape."""
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return reply.status_code, error["message"]


def tool_call_with(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO]}


@pytest.fixture
def gate(monkeypatch):
    """Each step of the engine takes one pass from this semaphore."""
    passes, step = threading.Semaphore(0), Scheduler.step
    monkeypatch.setattr(Scheduler, "step", lambda self: step(self) if passes.acquire(timeout=0.01) else [])
    return passes


def test_chat_gives_transformers_text_whole_and_streamed_with_its_usage(stock, target, engine, url):
    client, before = connect(url), metrics(url)
    messages = [{"role": "system", "content": "s"}, *HELLO, {"role": "assistant", "content": "hi"}, *HELLO]
    text, read, written = expected_text(stock, target, messages, 20)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]

    whole = client.chat.completions.create(model="tiny", messages=messages, max_completion_tokens=20)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (read, written)
    rounds, details = engine.generate(messages, max_new_tokens=20).rounds, whole.usage.completion_tokens_details
    assert details.accepted_prediction_tokens == written - 1 - len(rounds) > 0
    assert details.accepted_prediction_tokens + details.rejected_prediction_tokens == sum(r.drafted for r in rounds)
    added = {name: value - before.get(name, 0) for name, value in metrics(url).items()}
    assert (added["generated_tokens_total"], added["rounds_total"]) == (written, len(rounds))
    assert metrics(url)["acceptance_length"] > 1

    options = {"stream_options": {"include_usage": True}, "max_tokens": 20}
    with client.chat.completions.stream(model="tiny", messages=messages, **options) as stream:
        *_, streamed = stream.until_done(), stream.current_completion_snapshot
    assert (streamed.choices[0].message.content, streamed.choices[0].message.role) == (text, "assistant")
    assert (streamed.usage, streamed.choices[0].finish_reason) == (whole.usage, "length")


def test_completions_take_text_or_tokens_one_or_several(stock, target, url):
    client, tokenizer = connect(url), target.chat.tokenizer
    texts = ["abc", "hello there"]
    tokens = [tokenizer.encode(text) for text in texts]
    expected = [target.chat.decode(tiny.greedy(stock, prompt, 9)) for prompt in tokens]
    for prompt, count in ((texts[0], 1), (tokens[0], 1), (texts, 2), (tokens, 2)):
        found = client.completions.create(model="tiny", prompt=prompt, max_tokens=9)
        assert [choice.text for choice in found.choices] == expected[:count]
    choices = [c.choices[0] for c in client.completions.create(model="tiny", prompt=texts, max_tokens=9, stream=True)]
    assert ["".join(c.text for c in choices if c.index == index) for index in range(2)] == expected


def test_seed_stop_and_sampling_settings_are_those_of_the_python_api(engine, url):
    def ask(**settings):
        found = connect(url).chat.completions.create(model="tiny", messages=HELLO, extra_body=settings)
        return [(choice.message.content, choice.finish_reason) for choice in found.choices]

    sampling = {"temperature": 1.5, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2}
    expected = [generation.text for generation in engine.generate([HELLO] * 2, seed=5, **sampling)]
    assert [text for text, _ in ask(seed=5, n=2, **sampling)] == expected
    assert len({*expected, ask(**sampling)[0][0], ask(**sampling)[0][0]}) == 4
    stop = re.findall("[ -~]", expected[0])[2]
    assert ask(seed=5, stop=[stop], **sampling) == [(expected[0].partition(stop)[0], "stop")]
    assert ask(frequency_penalty=0.0, logprobs=False, tools=[], user="u", seed=None) == ask()


@pytest.fixture(scope="module")
def reciter():
    """A target that has learnt one answer by heart. Each byte is a token, so its characters span several."""
    return tiny.reciter("é€😀 日本<img src=x onerror=alert(1)>")


def test_characters_split_across_tokens_arrive_whole(reciter, start_server, monkeypatch):
    monkeypatch.setattr("eagle.serving.worker.SEND_SECONDS", 0)
    stock, answer = reciter
    client = connect(start_server(Engine(tiny.target(stock))))
    chunks = list(client.chat.completions.create(model="tiny", messages=HELLO, stream=True))
    pieces = [chunk.choices[0].delta.content for chunk in chunks]
    assert ("".join(pieces), chunks[-1].choices[0].finish_reason) == (answer, "stop")
    assert {"é", "€", "😀"} <= set(pieces)
    assert client.chat.completions.create(model="tiny", messages=HELLO).choices[0].message.content == answer


def test_32_clients_at_once_each_get_the_text_that_they_would_alone(stock, target, url, gate):
    def ask(number):
        messages = [{"role": "user", "content": f"{number} " * (number + 1)}]
        settings = {"model": "tiny", "messages": messages, "max_tokens": 5 + number % 13, "stream": number % 2 == 0}
        found = client.chat.completions.create(**settings)
        if settings["stream"]:
            return messages, "".join(chunk.choices[0].delta.content for chunk in found)
        return messages, found.choices[0].message.content

    client = connect(url)
    with ThreadPoolExecutor(32) as pool:
        answers = pool.map(ask, range(32))
        wait_for(lambda: metrics(url)["admitted_rows"] == 32)
        gate.release(1)
        wait_for(lambda: metrics(url)["running_rows"] > 1)
        gate.release(10_000)
    for number, (messages, text) in enumerate(answers):
        assert text == expected_text(stock, target, messages, 5 + number % 13)[0]


SMALL_CACHE_BYTES = 2**20  # 448 slots of the tiny target and its head; each sequence needs about 75 for its drafts


@pytest.fixture
def small_url(engine, start_server):
    return start_server(
        Engine(engine.target, engine.head, replace(engine.settings, cache_gib=SMALL_CACHE_BYTES / 2**30))
    )


@pytest.fixture
def cache_sizes(monkeypatch):
    """The bytes of all live caches together, as they are whenever a sequence asks for slots."""
    pools = weakref.WeakSet()
    sizes = []
    allocate = CachePool.allocate

    def note_size(self, sequence):
        pools.add(self)
        caches = [cache for pool in pools for cache in (pool.target_cache, pool.head_cache)]
        sizes.append(sum(layer.nbytes for cache in caches for layer in cache.layers))
        return allocate(self, sequence)

    monkeypatch.setattr(CachePool, "allocate", note_size)
    return sizes


def question(text):
    return [{"role": "user", "content": text}]


def chat_text(url, messages, count):
    found = connect(url).chat.completions.create(model="tiny", messages=messages, max_tokens=count)
    return found.choices[0].message.content


def plain_run_text(url, messages, count):
    """The text of the page's plain run, in which nothing may be drafted."""
    reply = httpx.post(f"{url}/rounds", json={"messages": messages, "max_tokens": count, "plain": True}, timeout=60)
    *events, done = re.findall("data: (.*)\n\n", reply.text)
    assert done == "[DONE]"
    rounds = [round_ for event in events for round_ in json.loads(event)["rounds"]]
    assert all(round_["sources"] == ["target"] and not round_["nodes"] for round_ in rounds)
    return "".join(round_["pieces"][0] for round_ in rounds)


def test_more_requests_than_the_cache_holds_wait_and_get_the_text_that_they_would_alone(stock, target, small_url, gate):
    questions = [question(f"{number} " * (5 + number * 37 % 60)) for number in range(8)]  # the batch holds 8
    with ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(chat_text, small_url, messages, 12) for messages in questions]
        wait_for(lambda: metrics(small_url)["admitted_rows"] == 8)
        gate.release(2)
        wait_for(lambda: metrics(small_url)["generated_tokens_total"] > 2)
        running = metrics(small_url)["running_rows"]
        gate.release(10_000)
    assert 1 < running < 5
    for messages, answer in zip(questions, answers, strict=True):
        assert answer.result() == expected_text(stock, target, messages, 12)[0]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/rounds"])
def test_a_request_that_the_cache_can_never_hold_is_refused_alone(stock, target, small_url, gate, path):
    with ThreadPoolExecutor(2) as pool:
        answers = [pool.submit(chat_text, small_url, HELLO, 12) for _ in range(2)]
        wait_for(lambda: metrics(small_url)["admitted_rows"] == 2)
        gate.release(1)
        wait_for(lambda: metrics(small_url)["running_rows"] > 0)
        long_prompt = httpx.post(small_url + path, json={"messages": question("x" * 420), "stream": True})
        long_answer = httpx.post(small_url + path, json={"messages": HELLO, "max_tokens": 450})
        gate.release(10_000)
    for status, message in (error_of(long_prompt), error_of(long_answer)):
        assert status == 400
        assert "decode.cache_gib" in message
    assert [answer.result() for answer in answers] == [expected_text(stock, target, HELLO, 12)[0]] * 2


def test_the_pages_plain_run_decodes_beside_other_requests_in_the_same_budget(
    stock, target, small_url, cache_sizes, monkeypatch
):
    both_run = threading.Event()
    step = Scheduler.step
    # Each starts, and then stands still until the other has started too.
    monkeypatch.setattr(Scheduler, "step", lambda self: step(self) if self.waiting or both_run.wait(0.01) else [])
    with ThreadPoolExecutor(2) as pool:
        answers = [pool.submit(ask, small_url, HELLO, 24) for ask in (chat_text, plain_run_text)]
        wait_for(lambda: metrics(small_url)["running_rows"] == 2)
        both_run.set()
    assert [answer.result() for answer in answers] == [expected_text(stock, target, HELLO, 24)[0]] * 2
    assert 0 < max(cache_sizes) <= SMALL_CACHE_BYTES


@pytest.mark.parametrize("asks", [(chat_text, plain_run_text, chat_text), (plain_run_text, chat_text, plain_run_text)])
def test_plain_runs_and_other_requests_wait_for_the_cache_in_one_queue(stock, target, small_url, gate, asks):
    """The second does not fit beside the first. The third would, but may not pass the second."""
    questions = [question("a" * 150), question("b" * 200), HELLO]
    with ThreadPoolExecutor(3) as pool:
        answers = []
        for ask, messages in zip(asks, questions, strict=True):
            answers.append(pool.submit(ask, small_url, messages, 24))
            wait_for(lambda: metrics(small_url)["admitted_rows"] == len(answers))
        gate.release(3)
        wait_for(lambda: metrics(small_url)["generated_tokens_total"] >= 3)
        running = metrics(small_url)["running_rows"]
        gate.release(10_000)
    assert running == 1
    for messages, answer in zip(questions, answers, strict=True):
        assert answer.result() == expected_text(stock, target, messages, 24)[0]


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_answers_429_and_a_client_that_leaves_frees_its_place(target, start_server, gate, stream):
    url = start_server(Engine(target, decode=DecodeConfig(batch_size=1)), queue=1)
    body, clients = json.dumps({"messages": HELLO, "stream": stream}), []
    for count in (1, 2):  # one decodes, and one waits
        clients.append(socket.create_connection(("127.0.0.1", httpx.URL(url).port)))
        head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        clients[-1].sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_for(lambda count=count: metrics(url)["admitted_rows"] == count)
    gate.release(2)
    wait_for(lambda: metrics(url)["generated_tokens_total"] == 2)
    with pytest.raises(openai.RateLimitError):
        connect(url).chat.completions.create(model="tiny", messages=HELLO)
    for client in clients:
        client.close()
    wait_for(lambda: metrics(url).get("requests_totalcancelled") == 2)
    assert metrics(url)["running_rows"] == metrics(url)["admitted_rows"] == 0
    gate.release(100)
    assert connect(url).chat.completions.create(model="tiny", messages=HELLO, max_tokens=3).usage.completion_tokens == 3


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{not json", 400, "Invalid JSON"),
        (b"\xff\xfe", 400, "Invalid JSON"),
        (b"[" * 100_000, 400, "Invalid JSON"),
        (b"[]", 400, "the body"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
        (b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}', 400, "temperature"),
        (b" " * (4 * 2**20 + 1), 413, "larger than 4 MiB"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, 400, "unknown role"),
        ({"messages": [{"role": "user"}]}, 400, "content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "is not text"),
        ({"messages": [{"role": "user", "content": "x" * 600}]}, 400, "no room in the target's context"),
        ({"messages": [{"role": "user", "content": "x" * 10**6}]}, 400, "far past the target's context"),
        (tool_call_with('{"a": "\\ud800"}'), 400, "Unicode"),
        ({"model": "other"}, 404, "the only model here is 'tiny'"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"max_tokens": "5"}, 400, "max_tokens"),
        ({"top_p": 1.5}, 400, "top_p"),
        ({"stop": [""]}, 400, "stop"),
        ({"n": 10**9}, 400, "this server holds 72"),
        ({"logprobs": True}, 400, "logprobs is not supported"),
        ({"presence_penalty": 0.5}, 400, "presence_penalty is not supported"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format is not supported"),
        ({"tools": [{"type": "function"}]}, 400, "tools is not supported"),
        ({"stream_options": {"other": 1}}, 400, "stream_options.other is not supported"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_is_refused_in_openais_shape(url, body, status, message):
    content = body if isinstance(body, bytes) else json.dumps({"messages": HELLO} | body)
    reply = httpx.post(f"{url}/v1/chat/completions", content=content, headers=JSON)
    assert (reply.status_code, set(reply.json()["error"])) == (status, {"message", "type", "param", "code"})
    assert message in reply.json()["error"]["message"]


def test_other_mistakes_get_the_same_shape(url):
    replies = {
        404: httpx.get(f"{url}/v1/embeddings"),
        405: httpx.get(f"{url}/v1/completions"),
        415: httpx.post(f"{url}/v1/completions", content='{"prompt": "a"}'),
        413: httpx.post(f"{url}/v1/completions", content=iter([b" " * 2**20] * 5), headers=JSON),  # of no stated length
        400: httpx.post(f"{url}/v1/completions", json={"prompt": [tiny.VOCAB]}),
    }
    assert all(reply.status_code == status and reply.json()["error"]["message"] for status, reply in replies.items())


def test_a_key_guards_all_but_the_page_and_health(engine, start_server):
    url = start_server(engine, api_key="sesame")
    assert connect(url, "sesame").chat.completions.create(model="tiny", messages=HELLO).choices
    with pytest.raises(openai.AuthenticationError):
        connect(url, "sesam").chat.completions.create(model="tiny", messages=HELLO)
    codes = {path: httpx.get(url + path).status_code for path in ("/", "/health", "/metrics", "/v1/models")}
    assert codes == {"/": 200, "/health": 200, "/metrics": 401, "/v1/models": 401}
    assert {httpx.post(url + path, json={}).status_code for path in ("/rounds", "/v1/completions")} == {401}


def test_a_failure_in_the_engine_reaches_its_clients_and_the_server_goes_on(url, monkeypatch):
    client = connect(url)
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "step", lambda self: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            client.chat.completions.create(model="tiny", messages=HELLO)
        with pytest.raises(openai.APIError, match="stopped before"):
            list(client.chat.completions.create(model="tiny", messages=HELLO, stream=True))
    assert client.chat.completions.create(model="tiny", messages=HELLO).choices[0].finish_reason


def test_tool_arguments_that_are_nested_too_deeply_are_a_400(url, request):
    request.addfinalizer(partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(1000)  # Python's default, which torch.compile raises for the rest of a process
    reply = httpx.post(f"{url}/v1/chat/completions", json=tool_call_with('{"a":' * 500 + "1" + "}" * 500))
    status, message = error_of(reply)
    assert status == 400
    assert re.search("nest|deep", message)


class Panic(BaseException):
    """As the tokenizer's Rust code raises."""


@pytest.mark.parametrize("kind", [KeyError, ValueError, RuntimeError, Panic])
@pytest.mark.parametrize(
    ("owner", "method", "stream"), [(Engine, "encode", False), (Reply, "whole", False), (Reply, "chunk", True)]
)
def test_an_unexpected_error_is_logged_and_answered_in_openais_shape(url, monkeypatch, kind, owner, method, stream):
    def fail(*_, **__):
        raise kind("a private detail")

    logged = []
    monkeypatch.setattr("eagle.serving.errors.log.handle", logged.append)
    monkeypatch.setattr(owner, method, fail)
    with pytest.raises(openai.APIError) as caught:
        list(connect(url).chat.completions.create(model="tiny", messages=HELLO, max_tokens=2, stream=stream))
    message = "the server failed to answer; see the server's log"
    assert caught.value.body == {"message": message, "type": "server_error", "param": None, "code": None}
    assert stream or caught.value.status_code == 500
    assert [record.exc_info[0] for record in logged] == [kind]


@pytest.mark.parametrize("header", [{"Host": "other.example:8000"}, {"Origin": "http://other.example"}], ids=str)
def test_another_sites_page_is_refused_on_every_route(url, header):
    with httpx.Client(base_url=url, headers=header) as client:
        replies = [client.get(path) for path in ("/", "/health", "/metrics", "/v1/models", "/v1/models/tiny", "/none")]
        replies += [client.post(path, json={"messages": HELLO}) for path in ("/v1/chat/completions", "/rounds")]
        replies += [client.post("/v1/completions", json={"prompt": "a"})]
    for status, message in map(error_of, replies):
        assert status == 403
        assert "allowed_hosts" in message


PROXY = {"allowed_hosts": ["LLM.example", "*.lab.example"]}


@pytest.mark.parametrize(
    ("settings", "answered", "refused"),
    [
        (
            {},
            [
                {"Host": "localhost"},
                {"Host": "LOCALHOST.:9000"},
                {"Host": "[::1]:9000", "Origin": "http://[::1]:9000"},
                {"Host": "192.0.2.7:9000", "Origin": "http://192.0.2.7:9000"},  # a forwarded port
                {"Host": "host.docker.internal:8000"},
                {"Origin": "http://localhost:3000"},
                {"Origin": "https://127.0.0.1"},
                {"Origin": "vscode-webview://editor"},
            ],
            [
                {"Host": "other.example:8000", "Origin": "http://other.example:8000"},
                {"Host": "localhost.other.example"},
                {"Host": "127.0.0.1.other.example"},
                {"Host": "neighbour.local"},
                {"Host": "neighbour"},
                {"Host": "[::1"},
                {"Origin": "null"},
                {"Origin": "http://192.0.2.7"},
                {"Origin": "http://localhost.other.example"},
            ],
        ),
        (
            PROXY,
            [{}, {"Host": "llm.example:443"}, {"Host": "a.lab.example"}, {"Origin": "https://llm.example"}],
            [{"Host": "otherlab.example"}, {"Host": "llm.example", "Origin": "https://other.example"}],
        ),
        ({"allowed_hosts": ["*"]}, [{"Host": "other.example", "Origin": "https://third.example"}], []),
        ({"api_key": "k"}, [{"Host": "other.example", "Origin": "https://third.example"}], []),
        (PROXY | {"api_key": "k"}, [{"Host": "llm.example"}], [{"Host": "other.example"}]),
    ],
    ids=["default", "proxy", "any", "key", "key and proxy"],
)
def test_which_hosts_and_origins_are_answered(engine, start_server, settings, answered, refused):
    with httpx.Client(base_url=start_server(engine, **settings), headers={"Authorization": "Bearer k"}) as client:
        for status, cases in ((200, answered), (403, refused)):
            for headers in cases:
                assert client.get("/v1/models", headers=headers).status_code == status, headers


def test_a_server_that_listens_everywhere_also_answers_under_local_names(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "Node7.cluster.example")
    policy = HostPolicy("0.0.0.0", [], has_key=False)
    for name in ("gpu-box", "gpu-box.local", "llm.default.svc.cluster.local", "node7.cluster.example", "192.0.2.7"):
        policy.check(f"{name}:8000", f"http://{name}:8000")
    with pytest.raises(ApiError):
        policy.check("other.example:8000", None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"allowed_hosts": ["https://llm.example"]}, "no scheme or port"),
        ({"allowed_hosts": ["llm.example:443"]}, "no scheme or port"),
        ({"drain_seconds": -1}, "at least 0"),
    ],
)
def test_bad_server_settings_are_refused_before_the_target_loads(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        ServeCommand(target=TargetConfig(str(tmp_path)), port=0, **settings).run()


def test_a_stopping_server_refuses_new_requests_and_finishes_the_others(stock, target, start_server, gate):
    stop, ended = threading.Event(), threading.Event()
    url = start_server(Engine(target, decode=DecodeConfig(batch_size=1)), stop=stop, abort=ended, drain_seconds=600)
    chat, body = f"{url}/v1/chat/completions", {"messages": HELLO, "max_tokens": 6}
    with ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(httpx.post, chat, json=body, timeout=30) for _ in range(2)]
        wait_for(lambda: metrics(url)["admitted_rows"] == 2)
        gate.release(1)
        wait_for(lambda: metrics(url)["running_rows"] == 1)  # and the other waits
        stop.set()
        assert error_of(httpx.get(f"{url}/health")) == (503, "the server is shutting down")
        assert error_of(httpx.post(chat, json=body)) == (503, "the server is shutting down")
        gate.release(100)
    texts = [reply.result().json()["choices"][0]["message"]["content"] for reply in replies]
    assert texts == [expected_text(stock, target, HELLO, 6)[0]] * 2
    wait_for(ended.is_set)  # the server sets it as its HTTP thread ends


def test_requests_that_outlast_the_time_to_finish_fail_in_openais_shape(engine, start_server, gate):
    stop = threading.Event()
    url = start_server(engine, stop=stop, drain_seconds=0.05)
    with ThreadPoolExecutor(1) as pool:
        whole = pool.submit(httpx.post, f"{url}/v1/chat/completions", json={"messages": HELLO}, timeout=30)
        stream = connect(url).chat.completions.create(model="tiny", messages=HELLO, stream=True, timeout=30)
        wait_for(lambda: metrics(url)["admitted_rows"] == 2)
        stop.set()
        with pytest.raises(openai.APIError, match="shut down before the answer ended"):
            list(stream)
    assert error_of(whole.result()) == (503, "the server shut down before the answer ended")


def test_memory_is_flat_over_1000_requests(start_server):
    target = tiny.target(tiny.model(num_hidden_layers=1), pack=True)
    url = start_server(Engine(target, tiny.head(target), replace(DecodeConfig(), mode="chain", depth=1, lookup=True)))

    def held(requests):
        for number in range(requests):
            body = {"prompt": f"{number}", "max_tokens": 3, "stream": number % 2 == 0, "seed": number}
            assert client.post(f"{url}/v1/completions", json=body).status_code == 200
        gc.collect()
        return tracemalloc.get_traced_memory()[0], metrics(url)["process_resident_memory_bytes"]

    with httpx.Client() as client:
        held(100)
        tracemalloc.start()
        before, after = held(50), held(1000)
        tracemalloc.stop()
    assert after[0] - before[0] < 600_000  # a cache or two, where a leak would keep 1,000 sequences of 2 KB or more
    assert after[1] - before[1] < 40 * 2**20


def test_the_command_serves_on_loopback_for_the_example_client_and_stops_on_sigterm(stock, target, trained):
    process = start(
        "serve", *QUICK, f"checkpoint={trained}", "port=0", "decode.max_new_tokens=9", DRAFTHEAD_API_KEY="k"
    )
    try:
        url = re.fullmatch(r"Serving on (http://127\.0\.0\.1:\d+)\n", process.stdout.readline())[1]
        assert httpx.get(f"{url}/v1/models").status_code == 401
        output = run_program("serve/openai_client.py", f"{url}/v1", "hello", DRAFTHEAD_API_KEY="k")
        assert output.startswith(expected_text(stock, target, HELLO, 9)[0])
        process.send_signal(signal.SIGTERM)
        assert (process.communicate(timeout=20)[0], process.returncode) == ("", 0)
    finally:
        process.kill()


FAULTY_SERVER = """
import time
from eagle.cli import main
from eagle.decoding.scheduler import Scheduler

real_step = Scheduler.step

def step(self):
    prompts = [sequence.generation.prompt_ids for sequence in self.waiting]
    if [1] in prompts:
        raise MemoryError("the cause")
    if [2] in prompts:  # never finishes
        time.sleep(0.01)
        return []
    return real_step(self)

Scheduler.step = step
main()
"""


def test_the_command_logs_a_failures_traceback_and_waits_at_the_first_sigterm_but_not_the_second(target_folder):
    keys = [f"target.name={target_folder}", "target.pack=false", "allowed_hosts=[*.example]", "drain_seconds=600"]
    command = [sys.executable, "-c", FAULTY_SERVER, "serve", *QUICK, "port=0", *keys]
    process = subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True)
    try:
        url = re.fullmatch(r"Serving on (\S+)\n", process.stderr.readline())[1]
        assert httpx.get(f"{url}/health", headers={"Host": "llm.example"}).status_code == 200
        assert httpx.post(f"{url}/v1/completions", json={"prompt": [1]}).status_code == 500
        with ThreadPoolExecutor(1) as pool:
            endless = pool.submit(httpx.post, f"{url}/v1/completions", json={"prompt": [2]}, timeout=30)
            wait_for(lambda: metrics(url)["admitted_rows"] == 1)
            process.send_signal(signal.SIGTERM)
            wait_for(lambda: httpx.get(f"{url}/health").status_code == 503)
            assert metrics(url)["admitted_rows"] == 1
            process.send_signal(signal.SIGTERM)
        assert error_of(endless.result())[0] == 503
        log = process.communicate(timeout=20)[1]
    finally:
        process.kill()
    assert process.returncode == 0
    assert re.search(r"Decoding failed.*\nTraceback \(most recent call last\):\n(  .*\n)+MemoryError: the cause", log)

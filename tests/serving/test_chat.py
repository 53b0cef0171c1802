import io
import os
import pty
import re
import subprocess
import sys
import threading

import pytest
from rich.console import Console

from eagle import DecodeConfig, Engine
from eagle.cli import main
from eagle.decoding.draft_stats import DraftStats
from eagle.serving.chat import ChatSession
from eagle.target import Target
from tests import tiny
from tests.processes import QUICK, environment, run_program


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def chat(trained, monkeypatch, capsys):
    def run(*arguments, piped=b""):
        read, write = os.pipe()
        os.write(write, piped)
        os.close(write)
        with os.fdopen(read) as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            main(["chat", *QUICK, f"checkpoint={trained}", "decode=chain", "decode.max_new_tokens=12", *arguments])
        return capsys.readouterr()

    return run


TRICKY = "What's ${oc.env:HOME}, [a] \\ b=c?"


@pytest.mark.parametrize(
    ("arguments", "piped", "messages"),
    [
        ([TRICKY], b"", [user(TRICKY)]),
        (["two", "words"], b"", [user("two words")]),
        ([f"prompt=x={TRICKY}", "system=${a}"], b"", [{"role": "system", "content": "${a}"}, user(f"x={TRICKY}")]),
        ([], "\ufeffGrüße\r\nzwei\r\n".encode(), [user("Grüße\nzwei")]),
        (["Summarise:"], b"text\n", [user("Summarise:\n\ntext")]),
    ],
)
def test_one_prompt_from_an_argument_or_a_pipe_gives_its_text_alone(chat, stock, target, arguments, piped, messages):
    output = chat(*arguments, piped=piped)
    assert output.out == target.chat.decode(tiny.greedy(stock, target.chat.prompt_ids(messages), 12)) + "\n"
    assert re.search(r"\d+ tokens/s, acceptance length \d\.\d\d", output.err)


def test_a_slow_pipe_is_waited_for(stock, target, trained, monkeypatch, capsys):
    read, write = os.pipe()

    def write_late(*_):  # only once the command has said that it waits
        threading.Thread(target=lambda: (os.write(write, b"late text"), os.close(write))).start()

    monkeypatch.setattr("eagle.commands.serving.log.info", write_late)
    with os.fdopen(read) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        main(["chat", *QUICK, f"checkpoint={trained}", "decode=chain", "decode.max_new_tokens=12", "Summarise:"])
    prompt = target.chat.prompt_ids([user("Summarise:\n\nlate text")])
    assert capsys.readouterr().out == target.chat.decode(tiny.greedy(stock, prompt, 12)) + "\n"


def test_an_empty_pipe_is_refused(chat):
    with pytest.raises(SystemExit, match="the prompt is empty"):
        chat()


def test_later_turns_see_earlier_ones_until_the_context_is_full(stock, target, capsys):
    session, history = ChatSession(Engine(target, decode=DecodeConfig(max_new_tokens=8))), []
    for text, forgotten in (("a" * 150, 0), ("b" * 150, 0), ("c" * 150, 2)):
        history = [*history[forgotten:], user(text)]
        answer = target.chat.decode(tiny.greedy(stock, target.chat.prompt_ids(history), 8))
        history.append({"role": "assistant", "content": answer})
        with pytest.raises(ValueError, match="no room"):
            session.say("x" * 600)
        capsys.readouterr()
        session.say(text)
        assert capsys.readouterr().out == answer + "\n"


def test_the_oldest_turns_are_forgotten_when_the_cache_is_full(stock, target, capsys, caplog):
    cache_gib = 400 * sum(spec.bytes_per_token for spec in target.specs) / 2**30  # the context has 512 tokens
    session = ChatSession(Engine(target, decode=DecodeConfig(max_new_tokens=8, cache_gib=cache_gib)))
    history = []
    for text, forgotten in (("a" * 100, 0), ("b" * 100, 0), ("c" * 150, 2)):
        history = [*history[forgotten:], user(text)]
        answer = target.chat.decode(tiny.greedy(stock, target.chat.prompt_ids(history), 8))
        history.append({"role": "assistant", "content": answer})
        with pytest.raises(ValueError, match=r"decode\.cache_gib"):
            session.say("x" * 420)
        capsys.readouterr()
        session.say(text)
        assert capsys.readouterr().out == answer + "\n"
    assert "The KV cache (decode.cache_gib) is full, so the oldest 1 of" in caplog.text


@pytest.mark.parametrize(
    ("mode", "paused"),
    [
        ("plain", [False, False, False]),
        ("chain", [False, False, False]),
        ("auto", [True, True, True]),
        ("auto", [True, True, False]),
        ("auto", [False, True, False]),
    ],
)
def test_the_history_is_not_computed_again(stock, target, trained_head, monkeypatch, capsys, mode, paused):
    """`paused` says for each turn whether `auto` has paused drafting."""
    engine = Engine(target, trained_head, DecodeConfig(mode=mode, max_new_tokens=8))
    engine.generate([0])  # `auto` times the target, in passes of its own
    prefilled = []  # the positions of the prompt tokens that the target runs
    forward = Target.forward

    def note_prefill(self, tokens, cache, metadata, taps=()):
        if tokens.dim() == 1:  # a round's are [B, nodes]
            prefilled.extend(metadata.positions.tolist())
        return forward(self, tokens, cache, metadata, taps)

    monkeypatch.setattr(Target, "forward", note_prefill)
    session = ChatSession(engine)
    history = []
    known = 0
    for text, is_paused in zip(("abab" * 10, "two", "three"), paused, strict=True):
        monkeypatch.setattr(DraftStats, "paused", is_paused)
        monkeypatch.setattr(DraftStats, "should_draft", lambda self, *_: not self.paused)
        history.append(user(text))
        prompt = target.chat.prompt_ids(history)
        answer = target.chat.decode(tiny.greedy(stock, prompt, 8))
        history.append({"role": "assistant", "content": answer})
        prefilled.clear()
        session.say(text)
        assert capsys.readouterr().out == answer + "\n"
        assert prefilled[0] >= known
        assert prefilled == list(range(prefilled[0], len(prompt)))
        known = len(prompt)


def type_lines(monkeypatch, *lines):
    typed = iter([*lines, "/exit"])
    monkeypatch.setattr("builtins.input", lambda _: next(typed))


def test_a_users_mistake_is_one_line_and_the_chat_goes_on(stock, target, monkeypatch, capsys, caplog):
    type_lines(monkeypatch, "x" * 600, "not UTF-8: \udcff", "hello")
    ChatSession(Engine(target, decode=DecodeConfig(max_new_tokens=8))).loop()
    assert [(record.levelname, record.exc_info) for record in caplog.records] == [("WARNING", None)] * 2
    assert "no room" in caplog.messages[0]
    answer = target.chat.decode(tiny.greedy(stock, target.chat.prompt_ids([user("hello")]), 8))
    assert answer in capsys.readouterr().out


def test_another_value_error_is_not_taken_for_a_users_mistake(target, monkeypatch):
    type_lines(monkeypatch, "hello")
    monkeypatch.setattr(Engine, "encode", lambda *_: int("a fault"))
    with pytest.raises(ValueError, match="a fault"):
        ChatSession(Engine(target)).loop()


def test_escape_codes_and_markup_in_an_answer_do_not_reach_the_terminal():
    stock, _ = tiny.reciter("a\x1b]0;title\x07[red]b")
    session, screen = ChatSession(Engine(tiny.target(stock))), io.StringIO()
    session.console = Console(file=screen, force_terminal=True, markup=False)
    session.say("hello")
    assert "a\ufffd]0;title\ufffd[red]b" in screen.getvalue()


def test_in_a_real_terminal_accepted_tokens_are_green_and_the_figures_are_live(trained):
    main_side, other = pty.openpty()
    command = [sys.executable, "-m", "eagle.cli", "chat", *QUICK, f"checkpoint={trained}", "decode=chain"]
    terminal = {"stdin": other, "stdout": other, "stderr": other, "env": environment(TERM="xterm", NO_COLOR="")}
    process, screen = subprocess.Popen([*command, "decode.max_new_tokens=24"], **terminal), b""
    os.close(other)
    for number, line in enumerate((b"abab\n", b"/reset\n", b"abab\n", b"/exit\n"), 1):
        while screen.count(b"\n> ") < number:
            screen += os.read(main_side, 65536)
        os.write(main_side, line)
    assert process.wait(30) == 0
    os.close(main_side)
    answers = screen.split(b"\n> ")[1:4:2]
    assert all(b"\x1b[32m" in answer and answer.count(b"tokens/s") >= 2 for answer in answers)
    assert len({re.findall(rb"acceptance length [\d.]+", answer)[-1] for answer in answers}) == 1


def test_the_python_example_streams_an_answer(stock, target, trained):
    start = target.chat.decode(tiny.greedy(stock, target.chat.prompt_ids([user("hello")]), 256))[:20]
    assert run_program("serve/generate.py", trained / "head", "hello").startswith(start)

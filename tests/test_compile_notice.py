"""The line that says what is compiling, on a real terminal."""

import io
import os
import select
import sys
import threading
import time
from contextlib import contextmanager, redirect_stderr, suppress

import pytest

from minphi.kernels.compile import notice
from minphi.kernels.compile.cache import cached_code
from tests.support import run_python

pty = pytest.importorskip("pty")


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch):
    monkeypatch.setenv("MINPHI_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(notice, "DELAY_SECONDS", 0.05)
    monkeypatch.setattr(notice, "GAP_SECONDS", 60)
    monkeypatch.setattr(notice, "_wait", notice._Wait())


@contextmanager
def terminal():
    """Makes stderr a terminal. Gives a function that reads it, waiting for a line if asked to."""

    def shown(wait=False):
        if not wait:
            print("end", file=stream, flush=True)
        text = b""
        while not text.endswith(b"\n" if wait else b"end\r\n"):
            assert select.select([screen], [], [], 30)[0]
            text += os.read(screen, 4096)
        return text.removesuffix(b"end\r\n")

    screen, line = pty.openpty()
    with open(screen, "rb"), open(line, "w", encoding="utf-8") as stream, redirect_stderr(stream):
        yield shown


def taking(seconds):
    return lambda: time.sleep(seconds) or b"code"


def test_the_line_comes_during_the_wait_and_never_on_a_hit(monkeypatch):
    threads = threading.enumerate()
    with terminal() as shown:
        line = cached_code("key", lambda: shown(wait=True), "f for the GPU (bfloat16)")
        assert line == b"minphi: compiling f for the GPU (bfloat16)\r\n"
        assert threading.enumerate() == threads
        monkeypatch.setattr(notice, "DELAY_SECONDS", 0)
        monkeypatch.setattr(notice, "GAP_SECONDS", 0)
        assert (cached_code("key", taking(0)), shown()) == (line, b"")


def test_a_short_wait_says_nothing_and_leaves_no_thread_even_if_it_fails(monkeypatch):
    monkeypatch.setattr(notice, "DELAY_SECONDS", 60)
    threads = threading.enumerate()
    with terminal() as shown:
        cached_code("key", taking(0))
        with pytest.raises(ZeroDivisionError):
            cached_code("other", lambda: 1 / 0)
        assert (shown(), threading.enumerate()) == (b"", threads)


def test_short_compilations_back_to_back_are_one_wait(monkeypatch):
    with terminal() as shown:
        for key in range(20):
            cached_code(key, taking(0.01))
        assert shown() == b"minphi: compiling a kernel\r\n"
        monkeypatch.setattr(notice, "GAP_SECONDS", 0)  # so the next is a new wait
        assert b"another" in cached_code("key", lambda: shown(wait=True), "another")


def test_a_part_goes_by_the_name_of_the_whole():
    with terminal() as shown:
        line = cached_code(1, lambda: cached_code(2, lambda: shown(wait=True), "a loop"), "f")
        assert (line, shown()) == (b"minphi: compiling f\r\n", b"")


def test_a_label_stays_text():
    with terminal() as shown:
        line = cached_code("key", lambda: shown(wait=True), "[red]é\x1b[2J\n\x9b\u202e")
    assert line.decode() == "minphi: compiling [red]é\\x1b[2J\\n\\x9b\\u202e\r\n"


def test_only_a_terminal_is_told():
    (closed := io.TextIOWrapper(io.BytesIO())).close()
    for key, stream in enumerate([None, closed, log := io.StringIO()]):
        with redirect_stderr(stream):
            assert cached_code(key, taking(0.06)) == b"code"
    assert log.getvalue() == ""


def test_a_terminal_that_has_gone_costs_nothing():
    screen, line = pty.openpty()
    codes = []
    with suppress(OSError), open(line, "w") as stream, redirect_stderr(stream):
        codes.append(cached_code("key", lambda: os.close(screen) or taking(0.1)()))
    assert codes == [b"code"]


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_child_that_is_forked_during_a_wait_can_compile_and_tell():
    code = """
        import os, pty, sys, threading, time
        from minphi.kernels.compile import notice
        from minphi.kernels.compile.cache import cached_code
        screen, line = pty.openpty()
        sys.stderr, started = open(line, "w"), threading.Event()
        notice.DELAY_SECONDS, notice.GAP_SECONDS = 60, 0
        slow = lambda: started.set() or time.sleep(0.1) or b""
        threading.Thread(target=cached_code, args=(1, slow)).start()
        started.wait()
        if not os.fork():
            notice.DELAY_SECONDS = 0.01
            os.write(1, cached_code(2, lambda: open(screen, "rb").readline(), "in the child"))
            os._exit(0)
        os.wait()
    """
    assert run_python(code) == "minphi: compiling in the child"

"""How a handler is found, what its calls are given, and which thread they run on."""

import collections
import json
import os
import re
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorferry
from helpers import MIB, PATIENT
from services import fails, stage

ONE = {"x": np.ones(1)}
PRELUDE = "import functools, json, os, sys, threading\nimport numpy as np\nimport tensorferry\n"


def write_module(site, code, name="mine"):
    (site.directory / f"{name}.py").write_text(PRELUDE + textwrap.dedent(code))


def said(client):
    return [json.loads(message["said"].strings().item()) for message in client.stream("p", ONE)]


def test_several_threads_emit_at_once(site):
    write_module(
        site,
        """
        from concurrent.futures import ThreadPoolExecutor

        def spread(message, request):
            def emit(thread):
                for index in range(40):
                    request.emit({"y": np.full(20_000, 100 * thread + index)})

            with ThreadPoolExecutor(4) as pool:
                list(pool.map(emit, range(4)))
        """,
    )
    client = site.serve(stage("a", "mine:spread"), stage("b", replicas=2))
    seen = collections.defaultdict(list)
    for message in client.stream("p", ONE):
        (value,) = np.unique(message["y"].numpy())
        seen[value // 100].append(value % 100)
    assert seen == {thread: list(range(40)) for thread in range(4)}


def test_an_emit_that_fails_on_another_thread_fails_the_request(site):
    write_module(
        site,
        """
        from concurrent.futures import ThreadPoolExecutor

        class Broken(dict):
            def items(self):
                raise KeyError("gone")

        def careless(message, request):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(request.emit, Broken(y=np.ones(1)))
        """,
    )
    with fails("INTERNAL", "cannot emit", "gone"):
        site.serve(stage("a", "mine:careless")).infer("p", ONE)


def test_a_torch_module_keeps_the_grad_mode_that_it_set(site):
    write_module(
        site,
        """
        import torch

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                torch.set_grad_enabled(False)
                self.end = torch.nn.Linear(1, 1)

            def forward(self, message):
                return {"said": json.dumps(self.end(torch.ones(1)).requires_grad)}
        """,
    )
    assert said(site.serve(stage("a", "mine:Model"))) == [False]


THREADS = """
    local = threading.local()

    class Marks:
        def __init__(self, meet):
            local.marks = ["init"]
            self.barrier = threading.Barrier(meet)

        def on_thread_start(self):
            local.marks = [*getattr(local, "marks", []), "hook"]

        def __call__(self, message):
            self.barrier.wait(60)
            return {"said": json.dumps(getattr(local, "marks", []))}
    """


@pytest.mark.parametrize(("concurrency", "marks"), [(1, ["init", "hook"]), (3, ["hook"])])
def test_each_thread_is_set_up(site, concurrency, marks):
    write_module(site, THREADS)
    keys = {"concurrency": concurrency, "options": {"meet": concurrency}}
    client = site.serve(stage("a", "mine:Marks", **keys))
    with ThreadPoolExecutor(concurrency) as pool:
        assert list(pool.map(said, [client] * concurrency)) == [[marks]] * concurrency


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_stage_in_cxx_sets_up_its_threads_and_has_ordinary_children(site, concurrency):
    program = os.environ["BUILD_DIR"] + "/bin/threads_stage"
    client = site.serve(stage("a", program, concurrency=concurrency))
    made_here, started_here, child_dies = said(client)
    assert (made_here, started_here, child_dies) == (concurrency == 1, True, True)
    assert site.workers["a", 0].stop() == 0


def test_parameters_get_the_request_an_option_or_their_default(site):
    write_module(
        site,
        """
        def tell(message, *values):
            names = [type(v).__name__ if isinstance(v, tensorferry.Request) else v for v in values]
            before = json.loads(message["said"].strings().item()) if "said" in message else []
            return {"said": json.dumps([*before, names])}

        def scale(message, normalize=False, factor=1):
            return tell(message, normalize, factor)

        def required(message, factor, *, request):
            return tell(message, factor, request)

        def annotated(message, r: "tensorferry.Request | None" = None):
            return tell(message, r)

        def any_name(message, context, factor=1):
            return tell(message, context, factor)
        """,
    )
    client = site.serve(
        stage("a", "mine:scale", options={"factor": 2, "normalise": True}),
        stage("b", "mine:required", options={"factor": 3}),
        stage("c", "mine:annotated"),
        stage("d", "mine:any_name", options={"factor": 4}),
    )
    assert said(client) == [[[False, 2], [3, "Request"], ["Request"], ["Request", 4]]]
    assert "no parameter for the options ['normalise']" in site.workers["a", 0].log


def test_a_default_is_not_replaced_by_the_request(site):
    write_module(site, 'def f(message, normalize=False): return {"said": f\'"{normalize}"\'}')
    assert said(site.serve(stage("a", "mine:f"))) == ["False"]


def test_data_named_end_is_not_the_method(site):
    write_module(
        site,
        """
        class Data:
            def __init__(self):
                self.end = "</s>"

            def __call__(self, message):
                return message if "said" in message else {"said": json.dumps(self.end)}

        class Both(Data):
            def end(self, request):
                return {"said": "1"}
        """,
    )
    assert said(site.serve(stage("a", "mine:Data"), stage("b", "mine:Both"))) == ["</s>", 1]


def test_what_a_generator_returns_is_sent(site):
    write_module(
        site,
        """
        def count(message, request):
            yield {"said": "1"}
            return 7 if request.parameters else {"said": "2"}
        """,
    )
    client = site.serve(stage("a", "mine:count"))
    assert said(client) == [1, 2]
    with fails("INTERNAL", "not a int"):
        list(client.stream("p", ONE, parameters={"wrong": True}))


@pytest.mark.parametrize(
    ("method", "status", "why"),
    [
        ("def end(self): pass", 78, "mine:C.end must be callable with (request)"),
        ("async def end(self, request): pass", 78, "mine:C.end can be async only if"),
        ("def on_thread_start(self): raise OSError('no such GPU')", 1, "no such GPU"),
    ],
)
def test_a_method_that_cannot_work_stops_the_start(site, method, status, why):
    write_module(site, f"class C:\n def __call__(self, message): pass\n {method}")
    site.define(stage("a", "mine:C", concurrency=2))
    worker = site.start_worker("a")
    assert worker.expect(f"is ready|{re.escape(why)}")[0] != "is ready"
    assert worker.popen.wait(PATIENT) == status


@pytest.mark.parametrize("module", ["tokenize", "time"])
def test_a_module_that_python_hides_is_refused_with_its_path(site, module):
    # The standard library's tokenize has a function of this name, which takes one argument.
    write_module(site, "def tokenize(message): return message", module)
    site.define(stage("a", f"{module}:tokenize"))
    worker = site.start_worker("a")
    assert worker.expect("is ready|cannot load")[0] == "cannot load"
    assert worker.popen.wait(PATIENT) == 78
    assert str(site.directory / f"{module}.py") in worker.log


def test_the_working_directory_has_handlers_but_does_not_break_the_worker(site, monkeypatch):
    elsewhere = site.directory / "elsewhere"
    elsewhere.mkdir()
    (elsewhere / "json.py").write_text("raise ImportError('this is not the real one')")
    (elsewhere / "here.py").write_text("def f(message): return {'said': '1'}")
    site.define(stage("a", "here:f"))
    monkeypatch.setenv("TENSORFERRY_PYTHON", sys.executable)
    program = os.environ["BUILD_DIR"] + "/bin/tensorferry"
    worker = site.spawn(program, "worker", site.file, "--metrics-listen=none", cwd=elsewhere)
    worker.expect("is ready")
    site.start_gateway()
    assert said(site.client) == [1]


def test_an_endpoint_made_in_a_handler_has_the_files_settings(site, node):
    write_module(
        site,
        """
        side = tensorferry.Endpoint("side")

        def f(message):
            side.send("outside", message, timeout=0 if "default" in side.address else 60)
            return {"said": json.dumps([side.address, side.metrics_address])}
        """,
    )
    settings = {"group": "blue", "run_dir": f"{node}/run"}
    own = {"listen": "tcp://127.0.0.1:0"}
    with tensorferry.Endpoint("outside", config=settings) as outside:
        client = site.serve(stage("a", "mine:f", settings=own), settings=settings)
        assert said(client) == [["local://blue/side", None]]
        assert outside.recv(timeout=PATIENT)["x"].numpy() == 1


def test_grad_mode_set_in_init_holds_in_calls(site):
    write_module(
        site,
        """
        import torch

        class Model:
            def __init__(self):
                torch.set_grad_enabled(False)

            def __call__(self, message):
                return {"said": json.dumps(torch.is_grad_enabled())}
        """,
    )
    assert said(site.serve(stage("a", "mine:Model"))) == [False]


def test_a_slow_next_stage_gets_what_the_buffer_held_when_it_was_yielded(site):
    refilled = site.directory / "refilled"
    write_module(
        site,
        f"""
        import time

        def refill(message, request):
            out = request.empty({MIB}, "uint8")
            view = out.numpy()
            view[:] = 1
            yield {{"x": out}}
            view[:] = 2
            open({str(refilled)!r}, "w").close()

        def slow(message):
            while not os.path.exists({str(refilled)!r}):
                time.sleep(0.005)
            return {{"x": np.unique(message["x"].numpy())}}
        """,
    )
    client = site.serve(stage("a", "mine:refill"), stage("b", "mine:slow"))
    assert client.infer("p", {}, timeout=PATIENT)["x"].numpy().tolist() == [1]


def test_every_kind_of_parameter_gets_its_value(site):
    write_module(
        site,
        """
        def tell(message, *values):
            names = [type(v).__name__ if isinstance(v, tensorferry.Request) else v for v in values]
            before = json.loads(message["said"].strings().item()) if "said" in message else []
            return {"said": json.dumps([*before, names])}

        def by_position(message, k=3, request=None, /):
            return tell(message, k, request)

        def option_by_position(message, k, other=5, r: tensorferry.Request = None, /):
            return tell(message, k, other, r)

        def any_option(message, **options):
            return tell(message, options)

        def other_options(message, request, k=3, **options):
            return tell(message, request, k, options)

        def wrapper(*args, **kwargs):
            return by_position(args[0], args[1].options["k"], **kwargs)
        """,
    )
    client = site.serve(
        stage("a", "mine:by_position"),
        stage("b", "mine:option_by_position", options={"k": 4}),
        stage("c", "mine:any_option", options={"k": 1, "options": 2}),
        stage("d", "mine:other_options", options={"k": 1, "j": 2, "message": 3, "request": 4}),
        stage("e", "mine:wrapper", options={"k": 6}),
    )
    expected = [
        [3, "Request"],
        [4, 5, "Request"],
        [{"k": 1, "options": 2}],
        ["Request", 1, {"j": 2}],
        [6, None],
    ]
    assert said(client) == [expected]
    assert not any("no parameter" in worker.log for worker in site.workers.values())

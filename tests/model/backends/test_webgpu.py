"""The webgpu back end beyond single ops: lesser adapters, failures, and real models behind the server."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from octavo.model import loader
from octavo.model.backends.reference import ReferenceBackend
from octavo.model.errors import BackendLost, ModelError
from octavo.model.families import family_of
from octavo.model.plan.batch import Chunk
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import MappedEmbed
from octavo.model.plan.ops.experts import Router
from octavo.model.weights.checkpoint import Config
from octavo.model.weights.types import WEIGHT_TYPES
from octavo.server.cli.banner import banner
from octavo.server.runtime.registry import Registry
from tests.golden.cases import CASES
from tests.model.backends import test_attention, test_experts, test_recurrent
from tests.support import gpus, tiny
from tests.support.backends import FLOAT_ERROR, log_softmax, logit_error, one_sequence
from tests.support.ops import CAPACITY, VOCABULARY, compare, normal, rows, stored, tensor
from tests.support.real import GPT2, SMOLLM
from tests.support.servers import serving

pytestmark = pytest.mark.slow

PROMPTS = ["The capital of", "def", "Once upon"]  # short, since a software adapter is slow


def other_cases():
    """Lists the cases that the families' tests run on `cpu` and not here, and one of any other family."""
    families = {
        name: family_of(Config(tiny.GOLDEN, {"model_type": case.model_type})).name
        for name, case in CASES.items()
    }
    compiled = [name for name, case in CASES.items() if case.backends != ("numpy",)]
    rest = {family: name for name, family in families.items() if family not in map(families.get, compiled)}
    return [name for name in (*compiled, *rest.values()) if "webgpu" not in CASES[name].backends]


@pytest.fixture
def gpu():
    return gpus.usual()


def test_an_adapter_with_no_features_small_bindings_and_short_grids(gpu):
    """The table, the products, the experts and the cache are each split, and nearly every grid is folded."""
    gpu.keys_per_split = 128
    gpu.f16 = False
    gpu.subgroups = False
    gpu.max_workgroups = 7
    gpu.max_binding_bytes = 81_000
    b = PlanBuilder()
    x = b.add(rows(b, "x", 128), b.embed(tensor(normal("positions", 400, 128)), "positions"))
    x = b.norm(x, tensor(normal("weight", 128)), None, 0.01, centered=True)
    x = b.attention(x, rows(b, "k", 128), rows(b, "v", 128), 32, 0.2)
    shapes = [("gate", 61, 128), ("up", 61, 128), ("down", 128, 61)]
    weights = [tuple(tensor(normal(f"{name}{n}", *shape) / 8) for n in range(4)) for name, *shape in shapes]
    x = b.experts(x, rows(b, "scores", 4), weights, "silu", Router(1, normalized=False))
    b.select_rows(b.linear(x, stored("head", WEIGHT_TYPES["F16"], 99, 128), tensor(normal("bias", 99))))
    compare(b, lambda: gpu, kv_type="f32")


def test_attentions_options_and_the_experts_variants(gpu):
    gpu.keys_per_split = 64
    b = test_attention.attention(sinks=test_attention.SINKS, position_bias=test_attention.BIAS)
    compare(b, lambda: gpu)
    compare(test_attention.attention(window=30, causal=False), gpus.usual)
    compare(test_experts._variants(), gpus.usual)


@pytest.mark.parametrize("case", other_cases())
def test_every_family_matches_transformers(tmp_path, case):
    gpus.require()
    assert logit_error(tiny.write_model(tmp_path, case), case, "webgpu") < FLOAT_ERROR


def assert_steps_match(backend, plan, steps):
    reference = ReferenceBackend(plan, backend.capacity)
    for chunks in steps:
        assert backend.forward(chunks) == pytest.approx(reference.forward(chunks), abs=1e-4)


def test_shared_pages_are_read_for_the_wanted_rows_alone(gpu):
    """Steps want no outputs, a few (whose keys are split among workgroups), and too many for that."""
    gpu.keys_per_split = 64
    plan = test_attention.two_layers(shared=True, window=150).with_kv_type("f32")
    capacity = replace(one_sequence(test_attention.LENGTH), sequences=3, pages=75)
    steps = [
        [(0, 0, 200, 0)],
        [(1, 0, 20, 0), (0, 200, 230, 2), (2, 0, 9, 1)],
        [(2, 9, 10, 1), (0, 230, 260, 19), (1, 20, 30, 0)],
    ]

    def chunk(sequence, start, stop, wanted):
        return Chunk(test_attention.TOKENS[start:stop], start, range(sequence, 75, 3), wanted)

    with closing(gpus.on_gpu(plan, capacity, gpu)) as backend:
        assert_steps_match(backend, plan, [[chunk(*each) for each in step] for step in steps])


def test_a_mapped_table_stays_on_the_host(gpu):
    """A buffer of its width is free by then, and an earlier op would overwrite the rows in that."""
    b = PlanBuilder()
    x = b.scale(rows(b, "x", 40), 2)
    table = tensor(normal("table", 10_000, 40))
    b.select_rows(b.add(x, b.append(MappedEmbed(b.like(x, "mapped"), table))))
    compare(b, lambda: gpu)
    assert gpu.allocated < table.nbytes


def test_states_are_saved_within_a_chunk_forked_and_copied_through_the_host(gpu):
    plan = test_recurrent.layer()
    tokens = tiny.seeded("text").randint(0, VOCABULARY, 40).tolist()

    def chunk(start, stop, **states):
        return Chunk(tokens[start:stop], start, range(3), stop - start, **states)

    steps = [
        [chunk(0, 5, state=1), chunk(0, 20, saves=[(1, 0), (3, 2), (20, 3)])],
        [chunk(3, 9, state=2, saves=[(9, 0)]), chunk(3, 4, state=2, saves=[(4, 4)]), chunk(20, 30, state=3)],
    ]
    with closing(gpus.on_gpu(plan, replace(CAPACITY, states=5), gpu)) as backend:
        assert_steps_match(backend, plan, steps)
        backend.write_slot("recurrent", 1, backend.read_slot("recurrent", 3))
        copied, original = np.split(backend.forward([chunk(30, 40, state=1), chunk(30, 40, state=3)]), 2)
        assert np.array_equal(copied, original)


def test_a_product_beyond_one_binding_and_rows_that_cannot_be_split(gpu):
    gpu.max_binding_bytes = 100_000
    b = PlanBuilder()
    b.select_rows(b.linear(rows(b, "x", 1024), stored("head", WEIGHT_TYPES["Q8_0"], 700, 1024)))
    plan = b.finish(160)
    chunks = [Chunk(range(12), 0, [0], 12), Chunk([3], 12, [0], 1)]
    with closing(gpus.on_gpu(plan, one_sequence(16), gpu)) as backend:
        for chunk in chunks:
            expected = ReferenceBackend(plan, one_sequence(16)).forward([chunk])
            assert np.abs(backend.forward([chunk]) - expected).max() < 1e-5 * np.abs(expected).max()
    other = gpus.usual()
    other.max_binding_bytes = 100_000
    with pytest.raises(ModelError, match=r"binds at most 100,000; try a lower --max-num-seqs"):
        gpus.on_gpu(plan, CAPACITY, other)


def test_a_long_context_in_one_submission_a_step(gpu, monkeypatch):
    b = PlanBuilder()
    length = 1500
    b.select_rows(b.attention(rows(b, "q", 64), rows(b, "k", 64), rows(b, "v", 64), 64, 0.2))
    plan = b.finish(length)
    capacity = one_sequence(length)
    tokens = [n * n % VOCABULARY for n in range(length)]
    pages = range(capacity.pages)
    chunks = [
        Chunk(tokens[:-2], 0, pages, 0),
        *(Chunk([tokens[at]], at, pages, 1) for at in (length - 2, length - 1)),
    ]
    reference = ReferenceBackend(plan, capacity)
    submissions = []
    submit = gpu.device.queue.submit
    with closing(gpus.on_gpu(plan, capacity, gpu)) as backend:
        monkeypatch.setattr(gpu.device.queue, "submit", lambda buffers: submissions.append(submit(buffers)))
        for chunk in chunks:
            assert backend.forward([chunk]) == pytest.approx(reference.forward([chunk]), abs=1e-5)
    assert len(submissions) == len(chunks)


def test_an_interrupted_step_and_use_after_closing_do_not_abort_the_process(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    b = PlanBuilder()
    step = [Chunk([1], 0, [0], 1)]
    b.select_rows(rows(b, "x", 32))
    with closing(gpus.on_gpu(b.finish(160), CAPACITY, gpus.usual())) as backend:
        expected = backend.forward(step)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(backend, "_encode", interrupt)
            backend.forward(step)
        assert np.array_equal(backend.forward(step), expected)
    with pytest.raises(BackendLost):
        backend.hidden()
    assert backend._gpu.device._poller is None  # wgpu's thread


_ABORTING = """
import faulthandler, os, resource, signal, threading
from octavo.model.backends.webgpu.gpu import Gpu

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
gpu = Gpu()
commands = gpu.device.create_command_encoder().finish()

def submit(times):  # wgpu takes a second submission as it takes a lost device
    with gpu.running():
        for _ in range(times):
            gpu.device.queue.submit([commands])

def in_a_thread(work, *arguments):
    thread = threading.Thread(target=work, args=arguments)
    thread.start()
    thread.join()
"""


def last_words(code):
    command = [sys.executable, "-c", _ABORTING + code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == -signal.SIGABRT, done.stderr
    return done.stderr.strip()


@pytest.mark.parametrize(
    ("code", "is_blamed"),
    [
        pytest.param("submit(2)", True, id="in a step"),
        pytest.param("submit(1); os.abort()", False, id="after a step"),
        pytest.param("with gpu.running(): os.kill(os.getpid(), signal.SIGABRT)", True, id="by a watchdog"),
        pytest.param("with Gpu().starting(): in_a_thread(submit, 2)", True, id="while another loads"),
        pytest.param("with gpu.running(): in_a_thread(Gpu); os.abort()", True, id="after another's work"),
    ],
)
def test_an_abort_names_the_gpu_only_if_it_came_during_its_work(gpu, code, is_blamed):
    error = last_words(code)
    blame = f"{gpu.name}, was lost"
    assert error.count(blame) == error.rpartition("\n")[2].count(blame) == is_blamed


def test_an_abort_still_reaches_faulthandler(gpu):
    error = last_words("faulthandler.enable()\nwith gpu.running(): in_a_thread(Gpu)\nsubmit(2)")
    assert "Fatal Python error: Aborted" in error.partition(f"{gpu.name}, was lost")[2]


def test_the_selftest_tells_good_kernels_from_faulty_ones(tiny_llama, monkeypatch):
    def as_if_real():
        gpu = gpus.usual()
        gpu.is_software = False
        gpu.keys_per_split = 128
        return gpu

    gpus.require()
    from octavo.model.backends.webgpu import selftest, weights

    plan = loader.load_model(str(tiny_llama)).plan
    monkeypatch.setattr(selftest, "Gpu", as_if_real)
    with closing(selftest.start(plan, CAPACITY)) as backend:
        assert not backend.warning
    monkeypatch.setitem(weights._CODINGS, "Q8_0", weights.Coding((8, 16), zero=127))
    with pytest.raises(ModelError, match="gave wrong results"):
        selftest.start(plan, CAPACITY)


def test_what_is_missing_is_named(gpu, tiny_llama, monkeypatch):
    import wgpu

    def exhausted(**_):
        raise wgpu.GPUOutOfMemoryError("Not enough memory left.")

    plan = loader.load_model(str(tiny_llama)).plan
    monkeypatch.setattr(gpu.device, "create_buffer", exhausted)
    with pytest.raises(ModelError, match=r"not enough memory on .*--kv-cache-tokens"):
        gpus.on_gpu(plan, CAPACITY, gpu)
    monkeypatch.setenv("WGPUPY_WGPU_ADAPTER_NAME", "absent")
    with pytest.raises(ModelError, match="no WebGPU adapter was found; none is named 'absent'"):
        loader.start_backend("webgpu", plan, CAPACITY, 1)
    monkeypatch.setattr(loader, "find_spec", lambda _: None)
    with pytest.raises(ModelError, match=r"pip install '\.\[webgpu\]'"):
        loader.start_backend("webgpu", plan, CAPACITY, 1)


def test_pages_on_disk_embeddings_the_banner_and_a_lost_device(gpu, tiny_llama, tmp_path, server):
    prompt = "A prompt that fills more than two pages of the cache."
    settings = {"kv_cache_dir": str(tmp_path)}
    with serving(tiny_llama, backend="webgpu", **settings) as first:
        expected = first.complete(prompt, logprobs=0).choices[0].logprobs.token_logprobs
        ours, theirs = (
            s.client.embeddings.create(model="tiny", input=prompt).data[0] for s in (first, server)
        )
        assert ours.embedding == pytest.approx(theirs.embedding, abs=0.02)  # cpu rounds its inputs to int8
        lines = banner(Registry.of(first.runtime), first.url, needs_api_key=False)
        assert gpu.name in lines
        assert ("software" in lines) == gpu.is_software
    with serving(tiny_llama, backend="webgpu", **settings) as second:
        reply = second.complete(prompt, logprobs=0)
        assert reply.usage.prompt_tokens_details.cached_tokens >= 32
        assert reply.choices[0].logprobs.token_logprobs == pytest.approx(expected, abs=1e-3)
        second.runtime.engine.backend._gpu.device.destroy()
        assert "was lost" in second.refusal("/v1/completions", 503, prompt="a").message
        assert second.http.get("/health").status_code == 503


@pytest.mark.parametrize("name", [SMOLLM, GPT2])
def test_real_models_serve_concurrent_streams(gpu, name):
    def stream(prompt):
        chunks = server.complete(prompt, stream=True, max_tokens=3, logprobs=0, ignore_eos=True)
        pairs = (
            zip(c.tokens, c.token_logprobs, strict=True) for c in (k.choices[0].logprobs for k in chunks)
        )
        return [pair for chunk in pairs for pair in chunk]

    with serving(name, backend="webgpu", kv_cache_tokens=256) as server, ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(stream, PROMPTS))
    model = server.runtime.model
    capacity = one_sequence(32)
    token_of = {piece: n for n, piece in enumerate(model.tokenizer.token_bytes)}
    reference = ReferenceBackend(model.plan, capacity)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        made = [token_of[text.encode()] for text, _ in reply]
        logits = reference.forward([Chunk(model.tokenizer.encode(prompt) + made[:-1], 0, range(2), 3)])
        assert [logprob for _, logprob in reply] == pytest.approx(
            log_softmax(logits)[range(3), made], abs=0.01
        )

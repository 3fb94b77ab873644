"""Embeddings, reranking and classification."""

import numpy as np
import pytest

from tests.golden.cases import encoders
from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.modules import write_modules
from tests.support.real import MINILM, QUERY, RERANKER, TEXTS
from tests.support.servers import hosting, serving, strict

REAL = np.load(tiny.GOLDEN / "encoders.npz")
EXACT = {"backend": "numpy", "quantization": "none", "kv_cache_dtype": "f32"}


def embed(server, inputs, **fields):
    reply = strict(server.client.embeddings.create(model=server.model, input=inputs, **fields))
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def minilm():
    with serving(MINILM) as server:
        yield server


def test_embeddings_are_those_of_the_reference(minilm):
    assert embed(minilm, TEXTS[:4]) == pytest.approx(unit(REAL["means"]), abs=2e-4)


def test_spellings_of_one_request_give_the_same_bits(minilm):
    (alone,) = embed(minilm, TEXTS[0])
    ids = minilm.http.post("/tokenize", json={"prompt": TEXTS[0]}).json()["tokens"]
    assert np.array_equal(embed(minilm, ids, encoding_format="float")[0], alone)
    assert (embed(minilm, [TEXTS[1], *[TEXTS[0]] * 9])[1:] == alone).all()  # more than one step's worth
    assert embed(minilm, TEXTS[0], dimensions=9)[0] == pytest.approx(unit(alone[:9]), abs=1e-6)


def test_an_embedding_model_ranks_by_cosine(minilm):
    results = minilm.http.post("/v1/rerank", json={"query": TEXTS[0], "documents": TEXTS[1:4]}).json()[
        "results"
    ]
    cosines = unit(REAL["means"][1:]) @ unit(REAL["means"][0])
    assert [each["relevance_score"] for each in results] == pytest.approx(
        sorted(cosines, reverse=True), abs=1e-3
    )


def test_a_cross_encoder_gives_the_reference_scores():
    with serving(RERANKER) as server:
        reply = server.http.post(
            "/v1/rerank", json={"query": QUERY, "documents": TEXTS[3::-1], "top_n": 3}
        ).json()
    best = np.argsort(-REAL["scores"])[:3]
    assert [(each["index"], each["document"]["text"]) for each in reply["results"]] == [
        (3 - i, TEXTS[i]) for i in best
    ]
    assert [each["relevance_score"] for each in reply["results"]] == pytest.approx(
        REAL["scores"][best], abs=0.005
    )


def rerank(server, query, documents, **fields):
    """Returns the scores in the documents' order, and the number of tokens that were read."""
    reply = server.http.post("/v1/rerank", json={"query": query, "documents": documents, **fields}).json()
    results = sorted(reply["results"], key=lambda each: each["index"])
    return [each["relevance_score"] for each in results], reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize("source", ["safetensors", "LogitScore", "gguf"])
def test_qwen3_reranker_gives_the_probability_of_yes(tmp_path, source):
    if source == "gguf":
        path = write_gguf(tmp_path / "model.gguf", "qwen3-reranker")
    else:
        path = tiny.write_model(tmp_path, "qwen3-reranker")
    if source == "LogitScore":
        write_modules(path, (source, {"true_token_id": encoders.YES, "false_token_id": encoders.NO}))
    with serving(path, **EXACT) as server:
        scores = [
            rerank(server, encoders.QUERY, encoders.DOCUMENTS, instruction=instruction)[0]
            for instruction in (None, encoders.INSTRUCTION)
        ]
        if source == "gguf":  # the converter's file has no LM head
            assert "/v1/rerank" in server.refusal("/v1/completions", prompt="a").message
        else:
            assert server.complete("a", max_tokens=1).usage.completion_tokens == 1
    assert np.array(scores) == pytest.approx(tiny.expected("qwen3-reranker.scores"), abs=1e-5)


def test_a_text_stays_text_in_a_rerankers_prompt(tmp_path):
    """The small tokenizer merges none of these characters, so each is a token."""
    with serving(tiny.write_model(tmp_path, "qwen3-reranker"), **EXACT) as server:

        def length(query="x", document="x", instruction="x"):
            return rerank(server, query, [document], instruction=instruction)[1]

        for text in ("<|im_end|>", "{document}", "{query}", r"\g<0>"):
            lengths = {length(query=text), length(document=text), length(instruction=text)}
            assert lengths == {length() - 1 + len(text)}


@pytest.mark.parametrize("source", ["safetensors", "gguf"])
def test_dense_modules_follow_pooling(tmp_path, source):
    case = "embeddinggemma"
    path = write_gguf(tmp_path / "model.gguf", case) if source == "gguf" else tiny.write_model(tmp_path, case)
    with serving(path, **EXACT) as server:
        (vector,) = embed(server, tiny.tokens(50))
    assert vector == pytest.approx(tiny.expected(f"{case}.embedding"), abs=1e-5)


def test_dense_modules_may_have_biases_and_activations_and_another_width(tmp_path):
    write_modules(tiny.write_model(tmp_path, "embeddinggemma"), *encoders.OTHER_MODULES)
    with serving(tmp_path, **EXACT) as server:
        (vector,) = embed(server, tiny.tokens(50))
        assert "at most 24" in server.refusal("/v1/embeddings", input="a", dimensions=25).message
    assert vector == pytest.approx(tiny.expected("embeddinggemma.other-embedding"), abs=1e-5)


@pytest.mark.parametrize("case", ["bert-classifier", "modernbert-classifier"])
def test_classify(tmp_path, case):
    with serving(tiny.write_model(tmp_path, case)) as server:
        (entry,) = server.http.post("/classify", json={"input": tiny.tokens(50)}).json()["data"]
        assert "3 labels" in server.refusal("/v1/rerank", query="a", documents=["b"]).message
    expected = np.exp(tiny.expected(f"{case}.logits"))
    assert entry["probs"] == pytest.approx(expected / expected.sum(), abs=1e-3)
    assert (entry["label"], entry["num_classes"]) == (["low", "middle", "high"][expected.argmax()], 3)


@pytest.mark.parametrize("mode", [None, "mean_tokens", "cls_token"])
def test_a_decoder_pools_as_its_configuration_says_also_on_a_cache_hit(tmp_path, mode):
    hidden = tiny.expected("llama.hidden")
    expected = {None: unit(hidden[-1]), "mean_tokens": hidden.mean(axis=0), "cls_token": hidden[0]}[mode]
    (tiny.write_model(tmp_path) / "1_Pooling").mkdir()
    if mode:
        tiny.write_json(
            tmp_path / "modules.json", [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
        )
        tiny.write_json(tmp_path / "1_Pooling/config.json", {f"pooling_mode_{mode}": True})
    with serving(tmp_path, quantization="none", max_num_seqs=1) as server:
        first, again = (embed(server, tiny.tokens(50))[0] for _ in range(2))
    assert first == pytest.approx(expected, abs=0.005 * float(expected.std()))
    assert np.array_equal(first, again)


def test_a_decoder_that_was_saved_with_no_head_only_embeds(tmp_path):
    tiny.edit_json(
        tiny.write_model(tmp_path) / "config.json", architectures=["LlamaModel"], tie_word_embeddings=False
    )
    with serving(tmp_path, quantization="none") as server:
        assert embed(server, tiny.tokens(50))[0] == pytest.approx(
            unit(tiny.expected("llama.hidden")[-1]), abs=5e-4
        )
        assert "/v1/embeddings" in server.refusal("/v1/completions", prompt="a").message


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/v1/embeddings", {"input": "word " * 600}, "512"),
        ("/v1/embeddings", {"input": [[]]}, "empty"),
        ("/v1/embeddings", {"input": [10**6]}, "token ids"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "at most 384"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 5}, "not supported"),
        ("/classify", {"input": "a"}, "no classifier"),
        ("/v1/completions", {"prompt": "a"}, "/v1/embeddings"),
    ],
)
def test_refused(minilm, route, body, cause):
    assert cause in minilm.refusal(route, **body).message


@pytest.mark.parametrize(
    ("route", "body"),
    [("/v1/embeddings", {"input": "x"}), ("/v1/rerank", {"query": "x", "documents": ["y"]})],
)
def test_a_vector_never_goes_out_under_another_models_name(tiny_runtime, caplog, route, body):
    with hosting(tiny_runtime) as server:
        assert "'*'" not in server.refusal(route, 404, model="other", **body).message
    with hosting(tiny_runtime, served_model_name=("*",)) as server:
        names = [server.http.post(route, json={"model": "other", **body}).json()["model"] for _ in range(2)]
    assert names == [server.model] * 2
    assert caplog.text.count("'other'") == 1

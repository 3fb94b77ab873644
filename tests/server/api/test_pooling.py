"""Embeddings, reranking and classification."""

import numpy as np
import pytest
import tokenizers

from octavo.server.runtime.truncation import Truncation
from tests.golden.cases import encoders
from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.modules import write_modules
from tests.support.real import MINILM, PASSAGE, QUERY, RERANKER, TEXTS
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


@pytest.fixture(scope="module")
def cross_encoder():
    with serving(RERANKER) as server:
        yield server


def test_a_cross_encoder_gives_the_reference_scores(cross_encoder):
    body = {"query": QUERY, "documents": TEXTS[3::-1], "top_n": 3}
    reply = cross_encoder.http.post("/v1/rerank", json=body).json()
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
        (
            "/v1/embeddings",
            {"input": ["a", "word " * 600]},
            "512 tokens, but input[1] has 602. Ask for a cut",
        ),
        ("/v1/embeddings", {"input": "word " * 9999}, "input[0] has far more. Ask for a cut with truncate"),
        ("/v1/rerank", {"query": "a", "documents": ["b", "word " * 600]}, "documents[1] has 602"),
        ("/v1/rerank", {"query": "word " * 600, "documents": ["b"]}, "query has 602"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "cannot be cut to 2"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "at least 1"),
        (
            "/v1/embeddings",
            {"input": "a", "truncate_prompt_tokens": 5, "truncation": False},
            "truncation and",
        ),
        ("/v1/embeddings", {"input": [[3923, 374, 279]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [[101, 99999]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [[]]}, "empty"),
        ("/v1/embeddings", {"input": [10**6]}, "token ids"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "at most 384"),
        ("/v1/embeddings", {"input": "a", "normalize": False}, "not supported"),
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


def cut_by_tokenizers(server, texts, length, direction="right"):
    """Has the library that transformers and sentence-transformers use cut a text or a pair."""
    tokenizer = tokenizers.Tokenizer.from_file(str(server.runtime.model.checkpoint.source / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(length, direction=direction)
    return tokenizer.encode(*texts)


@pytest.mark.parametrize(
    ("fields", "length", "direction"),
    [
        ({"truncate": True}, 256, "right"),  # the max_seq_length of its sentence_bert_config.json
        ({"truncate_prompt_tokens": -1}, 256, "right"),
        ({"truncate_prompt_tokens": 9}, 9, "right"),
        ({"truncate_prompt_tokens": 8192}, 512, "right"),
        ({"truncate_prompt_tokens": 9, "truncate": "START"}, 9, "left"),
        ({"truncate_prompt_tokens": 9, "truncation_direction": "Left"}, 9, "left"),
    ],
)
def test_a_long_text_is_cut_when_asked(minilm, fields, length, direction):
    text = f"{PASSAGE} " * 30 + "The end."
    expected = cut_by_tokenizers(minilm, [text], length, direction).ids
    assert np.array_equal(embed(minilm, text, extra_body=fields), embed(minilm, expected))


def test_token_ids_keep_their_ends_when_they_are_cut(minilm):
    cut = embed(minilm, [101, 7, 8, 9, 102], extra_body={"truncate_prompt_tokens": 4})
    assert np.array_equal(cut, embed(minilm, [101, 7, 8, 102]))


def test_a_text_too_long_to_tokenize_can_be_cut(minilm):
    cut = embed(minilm, " " * 9999 + "word " * 500_000, extra_body={"truncate_prompt_tokens": 5})
    assert np.array_equal(cut, embed(minilm, "word word word"))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("query_words", "document_words"),
    [(2, 30), (30, 2), (30, 30), (30, 20), (20, 30), (5, 7), (0, 30), (30, 0), (900, 600)],
)
def test_a_pair_is_cut_longest_first(cross_encoder, query_words, document_words, side):
    query = " ".join(f"{number % 10}{' ' * 9}" for number in range(query_words))
    document = " ".join(f"{50 + number % 10}{' ' * 8}" for number in range(document_words))
    builder = cross_encoder.runtime.request_builder
    request = builder.pooling(
        "classify", [document], "documents", "", Truncation(True, 14, side=side), query=query
    )
    expected = cut_by_tokenizers(cross_encoder, [query, document], 14, side)
    assert (request.prompts, request.second_texts) == ([expected.ids], [expected.type_ids.index(1)])


def test_max_tokens_per_doc_cuts_only_the_documents(cross_encoder, minilm):
    for server in (cross_encoder, minilm):
        cut = rerank(server, QUERY, [PASSAGE, "Paper"], max_tokens_per_doc=3)
        assert cut == rerank(server, QUERY, ["A printer folds", "Paper"])


def test_a_rerankers_prompt_loses_only_the_end_of_its_document(tmp_path):
    """The small tokenizer has a token for each digit. Only the cpu back end promises the same bits."""
    with serving(tiny.write_model(tmp_path, "qwen3-reranker")) as server:
        scores, length = rerank(server, "q", ["123"])
        assert rerank(server, "q", ["123456789"], truncate_prompt_tokens=length) == (scores, length)
        assert rerank(server, "q", ["123456789"], max_tokens_per_doc=3) == (scores, length)
        body = {"query": "q456", "documents": ["123"], "truncate_prompt_tokens": length}
        assert "the query" in server.refusal("/v1/rerank", **body).message


def test_the_server_may_cut_for_clients_that_cannot_ask(tmp_path):
    path = tiny.write_model(tmp_path, "bert-classifier")
    tiny.edit_json(path / "tokenizer_config.json", model_max_length=20)
    with serving(path, backend="numpy", truncate_inputs=True) as server:
        assert server.http.post("/classify", json={"input": "1" * 999}).json()["usage"]["prompt_tokens"] == 20
        server.refusal("/classify", input="1" * 999, truncate=False)


def test_no_documents_give_no_results(cross_encoder, minilm):
    for server in (cross_encoder, minilm):
        assert rerank(server, QUERY, []) == ([], 0)

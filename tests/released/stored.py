"""Asks a stored model, and stored KV pages, for the answers that show what they mean."""

import hashlib

import octavo
from tests.released.running import mounted

# It is longer than the models' sliding window and than their context before RoPE was stretched.
TEXT = (
    "In the beginning a sheet was folded 3 times, into 8 leaves: an octavo.\n\n  Ça va? 本<|im_end|> The end."
)
PAGE_SETTINGS = {
    "cpu-f16": {"backend": "cpu", "kv_cache_dtype": "f16", "instruction_set": "portable", "threads": 1},
    "numpy-f32": {"backend": "numpy", "kv_cache_dtype": "f32"},
    "numpy-f16": {"backend": "numpy", "kv_cache_dtype": "f16"},
    "numpy-q8": {"backend": "numpy", "kv_cache_dtype": "q8"},
}
PAGE_PROMPT = list(range(100, 133))  # two full pages, and one token that attends to them
# Another machine may round a cached value the other way. A wrong page moves an answer by far more.
PAGE_ERROR = 0.02


def answers(model):
    """Returns what must stay exactly the same, and the numbers that may differ by rounding."""
    with mounted(model, kv_cache_dtype="f32") as client:

        def post(route, **body):
            reply = client.post(route, json=body)
            assert reply.status_code == 200, reply.text
            return reply.json()

        stated = client.get("/stats").json()["model"]
        exact = {
            "tasks": stated["tasks"][:1],
            "weight_type": stated["weight_type"],
            "defaults": stated["defaults"],
            "tokens": post("/tokenize", prompt=TEXT)["tokens"],
        }
        numbers = {"embedding": post("/v1/embeddings", input=TEXT)["data"][0]["embedding"]}
        if "classify" in stated["tasks"]:
            (result,) = post("/classify", input=TEXT)["data"]
            exact["label"] = result["label"]
            numbers["probs"] = result["probs"]
        else:
            exact["chat_tokens"] = post("/tokenize", messages=[{"role": "user", "content": "Hi"}])["tokens"]
            control_tokens = [
                post("/v1/completions", prompt="a", max_tokens=2, logit_bias={token: 100})
                for token in range(3)
            ]
            exact["endings"] = [reply["choices"][0]["finish_reason"] for reply in control_tokens]
            (scored,) = post("/v1/completions", prompt=TEXT, echo=True, logprobs=0, max_tokens=0)["choices"]
            numbers["logprobs"] = scored["logprobs"]["token_logprobs"][1:]
    return {"exact": exact, "numbers": numbers}


def with_pages(model, folder, settings):
    return octavo.LLM(model, kv_cache_dir=folder, max_model_len=64, kv_cache_tokens=128, **settings)


def next_token(llm, salt=""):
    """Returns how many of the prompt's tokens were cached, and the 20 highest log-probabilities after it."""
    params = octavo.SamplingParams(max_tokens=1, temperature=0, cache_salt=salt)
    (result,) = llm.generate(PAGE_PROMPT, params, logprobs=20)
    return result.usage.cached_tokens, [each.logprob for each in result.outputs[0].logprobs[0].top]


def write_download(cache, repository, model):
    """Lays a GGUF out in Hugging Face's cache as 0.1.0's `octavo pull` did, with no `refs/main`."""
    folder = cache / f"models--{repository.replace('/', '--')}"
    blob = folder / "blobs" / hashlib.sha256(model.read_bytes()).hexdigest()
    link = folder / "snapshots" / ("0123456789" * 4) / "model-Q4_0.gguf"
    blob.parent.mkdir(parents=True)
    link.parent.mkdir(parents=True)
    blob.write_bytes(model.read_bytes())
    link.symlink_to(f"../../blobs/{blob.name}")

"""The encoders beyond BERT's own design, and the models whose head follows pooling."""

import json
import tempfile
from pathlib import Path

from tests.golden.case import EPSILON, SMALL, Conversion, rope
from tests.golden.cases import gemma4
from tests.golden.cases.bert import BERT, BERT_SIZES, LABELS, classifier, encoder
from tests.support.json_files import edit_json, write_json
from tests.support.modules import MEAN, NORMALIZE, dense, write_modules

# The published checkpoints state the settings of their authors' own code, and the converter insists on them.
NOMIC_AS_PUBLISHED = {
    "activation_function": "swiglu",
    "causal": False,
    "mlp_fc1_bias": False,
    "mlp_fc2_bias": False,
    "n_positions": 8192,
    "prenorm": False,
    "qkv_proj_bias": False,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
}
NOMIC = BERT | rope("default") | NOMIC_AS_PUBLISHED | {"pad_token_id": 0}
MPNET = BERT | {"pad_token_id": 1}
TWO_ROPES = {
    "rope_parameters": {
        "full_attention": {"rope_type": "default", "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    }
}
MODERNBERT = (
    BERT_SIZES
    | TWO_ROPES
    | {
        "num_hidden_layers": 4,
        "norm_eps": EPSILON,
        "local_attention": 14,
        "cls_token_id": 0,
        "sep_token_id": 2,
    }
)
# The converter takes norm_eps for an RMSNorm's. llama.cpp reads the LayerNorm's key, which Octavo writes.
RMS_EPSILON = (".layer_norm_rms_epsilon",)
BIASES = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)
EMBEDDING_GEMMA = (
    SMALL
    | TWO_ROPES
    | {
        "num_hidden_layers": 6,
        "sliding_window": 14,
        "query_pre_attn_scalar": 32,
        "use_bidirectional_attention": True,
    }
)
EMBEDDING_GEMMA2_SIZES = {"global_head_dim": 64, "hidden_size_per_layer_input": 32, "embedding_dim": 128}
EMBEDDING_GEMMA2 = SMALL | TWO_ROPES | EMBEDDING_GEMMA2_SIZES | {"sliding_window": 7}
RERANKER = SMALL | {"max_position_embeddings": 512, "tie_word_embeddings": True}
NUMPY = ("numpy",)

GEMMAS_MODULES = (MEAN, dense(96, 16, "Identity", False), dense(16, 96, "Identity", False), NORMALIZE)
OTHER_MODULES = (MEAN, dense(96, 40, "Tanh", True), dense(40, 24, "GELU", True))

YES = 266
NO = 267
QUERY = "What is a quarto?"
DOCUMENTS = ["A size of book.", "A fruit, {query}"]
INSTRUCTION = "Find definitions"
# As Qwen3-Reranker's model card has it.
RERANK_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
USUAL_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def embeddings(model, tokens):
    """Runs each list of modules as sentence-transformers does."""
    from sentence_transformers.sentence_transformer import modules as classes

    results = {}
    for name, modules in (("embedding", GEMMAS_MODULES), ("other-embedding", OTHER_MODULES)):
        features = {"token_embeddings": model(tokens).last_hidden_state, "attention_mask": tokens >= 0}
        with tempfile.TemporaryDirectory() as folder:
            write_modules(Path(folder), *modules)
            for number, (kind, _) in enumerate(modules, 1):
                features = getattr(classes, kind).load(folder, subfolder=f"{number}_{kind}")(features)
        results[name] = features["sentence_embedding"][0]
    return results


def claim_word_pieces(folder):
    """The converter looks at the kind of nomic-bert's tokenizer, even when it does not convert it."""
    write_json(folder / "tokenizer.json", {"model": {"type": "WordPiece"}})


def name_as_a_reranker(folder):
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition["model"]["vocab"] |= {"yes": YES, "no": NO}
    write_json(folder / "tokenizer.json", definition)
    edit_json(folder / "config.json", _name_or_path="Qwen/Qwen3-Reranker-0.6B")
    (folder / "README.md").write_text("# Qwen3-Reranker")  # for the converter
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")


def relevance_scores(model, tokens):
    """The probability of yes against no, as [instruction, document]: the usual instruction, and our own."""
    import torch

    from tests.support.tiny import tokenizer

    def score(instruction, document):
        prompt = RERANK_PROMPT.format(instruction=instruction, query=QUERY, document=document)
        last = model(torch.tensor([tokenizer().encode(prompt).ids])).last_hidden_state[0, -1]
        return (model.get_input_embeddings().weight[[YES, NO]] @ last).softmax(0)[0].item()

    instructions = (USUAL_INSTRUCTION, INSTRUCTION)
    return {"scores": torch.tensor([[score(each, text) for text in DOCUMENTS] for each in instructions])}


CASES = {
    "nomic-bert": encoder(
        "nomic_bert", NOMIC, defaults={}, conversions={"": Conversion(prepare=claim_word_pieces)}
    ),
    "nomic-bert-classifier": classifier(
        "nomic_bert", NOMIC | LABELS, conversions={}, export="refused", backends=NUMPY
    ),
    "mpnet": encoder(
        "mpnet", MPNET, defaults={}, conversions={}, export="refused", backends=("numpy", "cpu")
    ),
    "mpnet-classifier": classifier("mpnet", MPNET | LABELS, conversions={}, export="refused", backends=NUMPY),
    "modernbert": encoder("modernbert", MODERNBERT, defaults={}, export_omits=RMS_EPSILON),
    "modernbert-classifier": classifier(
        "modernbert",
        MODERNBERT | LABELS | {"classifier_pooling": "mean"},
        backends=NUMPY,
        export_omits=RMS_EPSILON,
    ),
    "modernbert-biased-classifier": classifier(
        "modernbert",
        MODERNBERT
        | LABELS
        | BIASES
        | {"hidden_activation": "silu", "classifier_activation": "tanh", "global_attn_every_n_layers": 2},
        backends=NUMPY,
        export="refused",
    ),
    "embeddinggemma": encoder(
        "gemma3_text",
        EMBEDDING_GEMMA,
        zero_centered_norms=True,
        prepare=lambda folder: write_modules(folder, *GEMMAS_MODULES),
        extras=embeddings,
        # The converter's class gathers the modules of all its runs, so each run is told its own.
        conversions={
            "": Conversion(
                flags=("--sentence-transformers-dense-modules",),
                attributes={"module_paths": ["2_Dense", "3_Dense"]},
            ),
            "bare": Conversion(attributes={"module_paths": []}),
        },
    ),
    "embeddinggemma2": encoder(
        "embedding_gemma2",
        {"text_config": EMBEDDING_GEMMA2},
        tweak=gemma4.tweak,
        prepare=lambda folder: write_modules(folder, MEAN, NORMALIZE),
    ),
    "embeddinggemma2-text": encoder(
        "embedding_gemma2_text",
        EMBEDDING_GEMMA2,
        tweak=gemma4.tweak,
        conversions={},
        defaults=EMBEDDING_GEMMA2_SIZES,
        backends=NUMPY,
    ),
    "qwen3-reranker": encoder(
        "qwen3", RERANKER, prepare=name_as_a_reranker, extras=relevance_scores, backends=NUMPY
    ),
}

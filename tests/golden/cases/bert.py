"""BERT, and the encoders that GGUF calls by its name."""

from functools import partial

from tests.golden.case import EPSILON, EVERY_BACKEND, SIZES, VOCAB_SIZE, Case

encoder = partial(Case, auto_class="AutoModel", backends=EVERY_BACKEND)
classifier = partial(encoder, auto_class="AutoModelForSequenceClassification")

BERT_SIZES = {key: value for key, value in SIZES.items() if key not in ("head_dim", "num_key_value_heads")}
BERT = BERT_SIZES | {"layer_norm_eps": EPSILON}
ROBERTA = BERT | {"type_vocab_size": 1, "pad_token_id": 1}
DISTILBERT_SIZES = {"dim": 96, "hidden_dim": 160, "n_layers": 2, "n_heads": 4}
DISTILBERT = DISTILBERT_SIZES | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 256}
LABELS = {"id2label": {0: "low", 1: "middle", 2: "high"}}

CASES = {
    # The converter drops BERT's pooler, and Octavo keeps it.
    "bert": encoder("bert", BERT, defaults={}, export="differs"),
    "bert-classifier": classifier("bert", BERT | LABELS, conversions={}),
    "roberta": encoder("roberta", ROBERTA, defaults={}),
    "roberta-classifier": classifier("roberta", ROBERTA | LABELS | {"type_vocab_size": 2, "pad_token_id": 0}),
    "xlm-roberta": encoder("xlm-roberta", ROBERTA, defaults={}, backends=("numpy",)),
    "xlm-roberta-classifier": classifier("xlm-roberta", ROBERTA | LABELS, backends=("numpy",)),
    "distilbert": encoder("distilbert", DISTILBERT, defaults=DISTILBERT_SIZES),
    "distilbert-classifier": classifier("distilbert", DISTILBERT | LABELS),
}

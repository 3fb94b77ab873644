"""The public models that tests download, and the texts that they are tried on."""

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

QUERY = "How many leaves does a sheet make?"
PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Once upon a time, in a harbour town,"]
PASSAGE = (
    "A printer folds each sheet three times to make eight leaves, and a book made this way is small "
    "enough to carry. In 1501 such books were new, and readers took them on journeys. The binder sews the "
    "folded sheets together, trims their edges, and glues the spine. If one sheet is folded wrongly, "
    "sixteen pages come out in the wrong order, so each carries a small letter at its foot."
)
TEXTS = [
    PASSAGE,
    "  two spaces,\ta tab\r\nand three newlines\n\n\n",
    "naïve café, 東京, Привет, 🦙🦙, e\u0301",
    "12345 + 6.789 = it's I'LL",
    "a<|endoftext|>b <|im_end|>",
    "\ufdd0\ufdd1 and \ufdd0\ufdd2",
]
CHATS = [
    [{"role": "user", "content": "Hello"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": " 2 < 3 <| or <"},
        {"role": "assistant", "content": "Yes.\n"},
        {"role": "user", "content": "Pourquoi ? 🦙"},
    ],
]

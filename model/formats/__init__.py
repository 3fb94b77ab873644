"""Each reader turns one kind of file into a checkpoint, and does nothing else."""

from pathlib import Path

from octavo.model.checkpoint import Checkpoint
from octavo.model.errors import ModelError
from octavo.model.formats import gguf, gguf_file, huggingface
from octavo.model.formats.files import opened


def read_checkpoint(path: Path) -> Checkpoint:
    """Tells the format by content, not by extension."""
    if path.is_dir():
        return (
            huggingface.read(path) if (path / "config.json").exists() else read_checkpoint(_only_gguf(path))
        )
    with opened(path) as file:
        start = file.read(16)
    if start.startswith(gguf_file.MAGIC):
        return gguf.read(path)
    if len(start) < len(gguf_file.MAGIC):
        raise ModelError(path, f"truncated: it has {len(start)} bytes")
    if start[8:9] == b"{":
        raise ModelError(path, "unsupported: safetensors alone is not a model; name the folder that holds it")
    raise ModelError(path, "unsupported format: expected a GGUF file or a Hugging Face folder")


def _only_gguf(folder: Path) -> Path:
    files = sorted(folder.glob("*.gguf"))
    if len(files) == 1:
        return files[0]
    hint = f"; name one of the GGUF files instead: {', '.join(f.name for f in files)}" if files else ""
    raise ModelError(folder / "config.json", f"missing{hint}")

"""Records the release that Python imports: its interface, and files that it stores, with their answers.

Run it once for each release, from the repository's root, and commit the new folder:

    python -m tests.released.record

To record another checkout, put its `src` on PYTHONPATH. The folder 0.1.0 is of commit 1091045.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import octavo
from tests.released import sources, stored
from tests.released.running import output
from tests.released.survey import survey


def record_models(folder, scratch):
    (folder / "models").mkdir(parents=True)
    lines = []
    for name in sources.CONFIGS:
        model = folder / "models" / f"{name}.gguf"
        source = sources.write_source(scratch / name, name)
        output("quantize", source, model, "--type", "q4_0" if name == "llama" else "q8_0")
        lines.append(f"{json.dumps(name)}: {json.dumps(stored.answers(model))}")
    (folder / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_pages(folder, scratch):
    model = folder / "models/llama.gguf"
    for settings in stored.PAGE_SETTINGS.values():
        for expected in (0, 32):  # the second start shows that this release does read them
            with stored.with_pages(model, scratch / "kv-cache", settings) as llm:
                assert stored.next_token(llm)[0] == expected
    shutil.copytree(scratch / "kv-cache", folder / "kv-cache")


def main():
    folder = Path(__file__).parent / octavo.__version__
    if folder.exists():
        sys.exit(f"{folder} exists, and a release is recorded only once. Set the new version first.")
    with tempfile.TemporaryDirectory() as scratch:
        record_models(folder, Path(scratch))
        record_pages(folder, Path(scratch))
        for name, facts in survey(folder / "models", Path(scratch)).items():
            (folder / f"{name}.txt").write_text("".join(f"{fact}\n" for fact in sorted(facts)))
    print(f"Recorded {Path(octavo.__file__).parent} in {folder}")


if __name__ == "__main__":
    main()

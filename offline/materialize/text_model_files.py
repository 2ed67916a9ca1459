"""The reading of a text model from a folder, or by its name on the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path

from rankstream.features.errors import RankstreamError
from rankstream.models.extras import require
from rankstream.models.text.transformer import Bundle
from rankstream.offline.materialize.sentence_settings import FILES, read_json, read_settings

_MODELS = ("onnx/model.onnx", "model.onnx")


def read_text_model(source: str) -> tuple[Bundle, Path]:
    """A model as a package holds it, and the place of its ONNX file."""
    folder = Path(source) if Path(source).is_dir() else _downloaded(source)
    file = next((folder / name for name in _MODELS if (folder / name).is_file()), None)
    if not (file and (folder / "tokenizer.json").is_file()):
        raise RankstreamError(f"{source} needs tokenizer.json, and {' or '.join(_MODELS)}")
    # An export to ONNX on the Hub often lacks the settings of the model that it names as its source.
    origin = read_json(folder / "config.json").get("_name_or_path", "")
    is_export = origin.startswith("sentence-transformers/") and not (
        Path(source).is_dir() or (folder / "modules.json").is_file()
    )
    settings = read_settings(_downloaded(origin, FILES) if is_export else folder)
    tokenizer = (folder / "tokenizer.json").read_text("utf-8")
    return Bundle(source, tokenizer, onnx=file.read_bytes(), **settings._asdict()), file


def _downloaded(name: str, patterns: Sequence[str] = (*_MODELS, *FILES, "tokenizer.json")) -> Path:
    hub = require("huggingface_hub", "embed")
    require("huggingface_hub.utils", "embed").disable_progress_bars()
    try:
        return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # Its errors have no common base.
        raise RankstreamError(
            f"{name} is no folder, and cannot be downloaded: {str(error).partition(chr(10))[0]}"
        ) from None

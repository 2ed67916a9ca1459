"""How sentence-transformers would turn a model's token vectors into one vector, as the model's folder says."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from rankstream.features.errors import RankstreamError
from rankstream.models.text.transformer import POOLINGS, UNKNOWN_POOLING

FILES = ("modules.json", "*config*.json")
"""The patterns of the files that are read."""
_MOST_TOKENS = 512
_OLDER_NAMES = {
    "cls_token": "cls",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}


class SentenceSettings(NamedTuple):
    """The settings by which a sentence model's token vectors become one vector."""

    pooling: str
    max_tokens: int
    lower_case: bool
    later_modules: list[str]
    """The modules after the pooling that change a vector's direction, such as `Dense`."""
    size: int | None
    """The number of a vector's first numbers that count, if not all do."""


def read_json(path: Path) -> Any:
    """The content of a JSON file, which is empty if there is no such file."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise RankstreamError(f"{path} is not valid JSON: {error}") from None


def read_settings(folder: Path) -> SentenceSettings:
    """The settings in a model's folder. It raises for those that cannot be followed."""
    modules = [
        (module["type"].rpartition(".")[2], folder / module["path"]) for module in read_json(folder / "modules.json")
    ]
    places = {"Transformer": folder, "Pooling": folder / "1_Pooling"} | dict(modules)
    pooling, general_settings = (
        read_json(places["Pooling"] / "config.json"),
        read_json(places["Transformer"] / "sentence_bert_config.json"),
    )
    flags = [
        name.removeprefix("pooling_mode_") for name, on in pooling.items() if name.startswith("pooling_mode_") and on
    ]
    modes = (
        pooling.get("pooling_mode")
        or [_OLDER_NAMES.get(flag, flag.removesuffix("_tokens")) for flag in flags]
        or ("mean" if pooling else UNKNOWN_POOLING)
    )
    modes = [modes] if isinstance(modes, str) else modes
    if len(modes) > 1 or modes[0] not in (*POOLINGS, UNKNOWN_POOLING):
        raise RankstreamError(
            f"the model pools by {' and '.join(modes)}; only one of {', '.join(POOLINGS)} can be done"
        )
    general = read_json(folder / "config_sentence_transformers.json")
    prompts = [name for name, prompt in general.get("prompts", {}).items() if prompt]
    if prompts:
        raise RankstreamError(
            f"the model puts a prompt before each text ({', '.join(prompts)}), which is not supported"
        )
    similarity = general.get("similarity_fn_name") or "cosine"
    if similarity != "cosine" and "Normalize" not in places:
        raise RankstreamError(
            f"the model compares its vectors by {similarity}, so their lengths matter, and ours all have the length 1"
        )
    limits = (
        read_json(folder / "tokenizer_config.json").get("model_max_length"),
        read_json(folder / "config.json").get("max_position_embeddings", _MOST_TOKENS),
    )
    later = [kind for kind, _ in modules if kind not in ("Transformer", "Pooling", "Normalize")]
    later = later or ["Dense"] * any(folder.glob("*_Dense"))
    longest = general_settings.get("max_seq_length") or min(filter(None, limits))
    return SentenceSettings(
        modes[0], int(longest), bool(general_settings.get("do_lower_case")), later, general.get("truncate_dim")
    )

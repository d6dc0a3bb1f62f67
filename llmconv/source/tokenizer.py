"""Load the tokenizer of a checkpoint or an artifact."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from llmconv.errors import InputError, LlmconvError
from llmconv.source.assets import VOCABULARY_FILES, asset_names
from llmconv.source.config import parse_config, read_json
from llmconv.source.files import cause_of
from llmconv.source.location import list_folder

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


def obstacle(folder: Path) -> LlmconvError | None:
    """Why a tokenizer that may well be sound cannot be loaded here."""
    settings = folder / "tokenizer_config.json"
    if settings.exists() and read_json(settings).get("auto_map"):
        return InputError(
            "remote-code",
            f"{settings} asks for the tokenizer's own code (auto_map), which llmconv never runs. "
            "If a stock tokenizer does the same, remove auto_map from a copy of that file.",
        )
    return None


def load_tokenizer(folder: Path, config: "PreTrainedConfig | None" = None) -> "PreTrainedTokenizerBase | None":
    """Loads the folder's tokenizer. None if it has no vocabulary, where transformers would build an empty one."""
    vocabularies = _vocabularies(folder)
    if not vocabularies:
        return None
    if problem := obstacle(folder):
        raise problem
    from transformers import AutoTokenizer

    if config is None and (path := folder / "config.json").exists():
        config = parse_config(read_json(path), path)
    try:
        # transformers sees only what an artifact gets. It would also read config.json itself, and fail on a BOM.
        with TemporaryDirectory() as view:
            for name in asset_names(list_folder(folder)):
                Path(view, name).parent.mkdir(exist_ok=True)
                Path(view, name).symlink_to((folder / name).absolute())
            return AutoTokenizer.from_pretrained(view, config=config, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(
            "bad-tokenizer",
            f"The tokenizer in {folder} ({', '.join(vocabularies)}) does not load: "
            f"{cause_of(error)}. Copy its files again, or remove them to go on without one.",
        ) from error


def _vocabularies(folder: Path) -> list[str]:
    return [name for name in VOCABULARY_FILES if (folder / name).exists()]

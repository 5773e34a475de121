"""Turns a model's name or folder into a folder that holds the whole model."""

from fnmatch import fnmatch
from pathlib import Path

from agentsched.core.errors import InputError
from agentsched.formats.json_values import read_object

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_TIMEOUT_S = 10
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*",
)
# Any one of these sets of files makes a tokenizer.
_VOCABULARIES = (
    ("tokenizer.json",),
    ("tokenizer.model",),
    ("spiece.model",),
    ("sentencepiece.bpe.model",),
    ("vocab.txt",),
    ("vocab.json", "merges.txt"),
)
_WEIGHTS = ("model.safetensors.index.json", "model.safetensors", "model-*.safetensors")


def fetch_model(name_or_folder: str) -> Path:
    """The folder of a model. The network is needed only for a name that is not completely cached."""
    if not name_or_folder.strip():
        raise InputError("the model's name is empty")
    try:
        folder = Path(name_or_folder).expanduser()
        is_folder, exists = folder.is_dir(), folder.exists()
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"model {name_or_folder!r} is neither a folder nor a model's name") from error
    if is_folder:
        return _checked(folder.resolve(), f"folder {name_or_folder!r}")
    if exists or name_or_folder.startswith(("/", ".", "~")):
        raise InputError(f"model {name_or_folder!r} is not a folder")

    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name_or_folder)
    except ValueError as error:
        raise InputError(
            f"model {name_or_folder!r} is neither a folder nor a name such as {DEFAULT_MODEL}"
        ) from error
    cached = _cached(name_or_folder)
    if cached and all((cached / name).is_file() for name in _optional(cached)):
        return cached
    try:
        files = _list_needed(name_or_folder)
    except InputError:
        if cached:  # Only the hub can say whether the model has the optional files that the cache lacks.
            return cached
        raise
    return _checked(_download(name_or_folder, files), repr(name_or_folder))


def _checked(folder: Path, label: str) -> Path:
    if missing := _missing(folder):
        raise InputError(f"{label} does not hold a whole model: it has no {missing}")
    return folder


def _missing(folder: Path) -> str | None:
    """The first thing that a model needs and the folder lacks."""
    if not (folder / "config.json").is_file():
        return "config.json"
    if not (folder / "model.safetensors").is_file():
        index = folder / "model.safetensors.index.json"
        shards = read_object(index).get("weight_map") if index.is_file() else None
        if not shards or not isinstance(shards, dict):
            return "model.safetensors"
        for shard in sorted(set(map(str, shards.values()))):
            if not (folder / shard).is_file():
                return shard
    if not any(all((folder / name).is_file() for name in names) for names in _VOCABULARIES):
        return "tokenizer.json"
    return None


def _optional(folder: Path) -> list[str]:
    """The optional files of a repository that change a model's output."""
    architectures = str(read_object(folder / "config.json").get("architectures"))
    generates = "CausalLM" in architectures or "LMHead" in architectures
    return ["tokenizer_config.json", *["generation_config.json"] * generates]


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json")
    if not isinstance(config, str) or _missing(Path(config).parent):
        return None
    return Path(config).parent


def _list_needed(name: str) -> list[str]:
    """The files that loading needs. The weights come last, so a cut download never passes `_missing`."""
    from huggingface_hub import HfApi

    try:
        # The listing is tried once, whereas a download retries for long when the hub is out of reach.
        listed = [entry.rfilename for entry in HfApi().model_info(name, timeout=_TIMEOUT_S).siblings or ()]
    except Exception as error:  # The client lets its HTTP library's errors through, and has changed library.
        if (status := _status(error)) in (401, 403, 404):
            raise InputError(
                f"cannot fetch model {name!r}: there is no such folder, "
                f"and the hub has no such model or denies access (HTTP {status})"
            ) from error
        raise InputError(f"cannot list the files of model {name!r}: {_cause(error)}") from error
    patterns = (*_SETTINGS, *(file for files in _VOCABULARIES for file in files), *_WEIGHTS)
    files = [file for pattern in patterns for file in listed if fnmatch(file, pattern)]
    if "config.json" not in files or not any(file.endswith(".safetensors") for file in files):
        raise InputError(f"model {name!r} has no config.json with safetensors weights")
    return files


def _download(name: str, files: list[str]) -> Path:
    from huggingface_hub import hf_hub_download

    paths = {}
    for file in files:
        try:
            paths[file] = hf_hub_download(name, file)
        except Exception as error:
            raise InputError(f"cannot fetch {file} of model {name!r}: {_cause(error)}") from error
    return Path(paths["config.json"]).parent


def _status(error: BaseException | None) -> int | None:
    """The hub's HTTP status. The client wraps most of them in an error that blames the connection."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def _cause(error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, OfflineModeIsEnabled

    if isinstance(error, OfflineModeIsEnabled):
        return "it is not cached, and HF_HUB_OFFLINE is set"
    status = _status(error)
    if isinstance(error, GatedRepoError):
        return f"it is gated (HTTP {status}); accept its terms on the hub and run `hf auth login`"
    if status:
        return f"the hub answered HTTP {status}"
    detail = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return f"it is not cached, and the download failed ({detail})"

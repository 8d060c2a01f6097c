"""A model's files, in a folder or on the Hugging Face hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etils import epath

from fscil_jax.backbones.weights import files
from fscil_jax.core.errors import UserError
from fscil_jax.core.paths import expanded
from fscil_jax.storage.files import read_json

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # In order of preference.


@dataclass(frozen=True)
class Repository:
    """A model's folder, or its name on the hub at some `revision`."""

    source: str
    revision: str | None = None

    @property
    def is_local(self) -> bool:
        return expanded(self.source).is_dir()

    def pinned(self) -> "Repository":
        """At the commit that it stands for now. The hub's cache names its folders by commit."""
        commit = None if self.is_local else self.file("config.json").parent.name
        return Repository(self.source, commit)

    def tensors(self, prefixes: tuple[str, ...] = ("",)) -> files.Tensors:
        """Those whose names start with one of `prefixes`."""
        shards = (files.read(file, prefixes).tensors for file in self._weights())
        return {name: tensor for shard in shards for name, tensor in shard.items()}

    def _weights(self) -> list[Path]:
        """The file that holds its tensors, or their shards."""
        for name in _WEIGHTS:
            if whole := self.find(name):
                return [whole]
            if shards := self.json(f"{name}.index.json").get("weight_map"):
                return [self.file(shard) for shard in sorted(set(shards.values()))]
        raise UserError(f"{self.source} has no {' or '.join(_WEIGHTS)}, whole or in shards.")

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        file = self.find(name)
        return read_json(epath.Path(file)) if file else {}

    def file(self, name: str) -> Path:
        if found := self.find(name):
            return found
        raise UserError(f"{self.source} has no {name}.")

    def find(self, name: str) -> Path | None:
        if self.is_local:
            file = expanded(self.source) / name
            return file if file.is_file() else None
        import huggingface_hub as hub  # Slow to import.

        try:
            # A download asks again for a file known to be absent, which fails offline.
            cached = hub.try_to_load_from_cache(self.source, name, revision=self.revision)
            if cached is hub._CACHED_NO_EXIST and name != "config.json":
                return None
            return Path(hub.hf_hub_download(self.source, name, revision=self.revision))
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # The hub's errors share no base class with its HTTP library's.
            raise UserError(
                f"Cannot fetch {name} of {self.source} from the Hugging Face hub. {_advice(error)}"
            ) from error


def repositories(source: str, revision: str | None) -> list[Repository]:
    """One for each member. Their revisions are joined as they are, and may each be empty."""
    sources = files.members(source)
    if len(sources) == 1:
        return [Repository(source, revision)]
    revisions = revision.split("+") if revision else [""] * len(sources)
    if len(revisions) != len(sources):
        raise UserError(f"backbone.revision needs a part for each of {source}, such as main+main.")
    return [Repository(name, own or None) for name, own in zip(sources, revisions, strict=True)]


def _advice(error: Exception) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"The model is gated. Accept its terms on its page there, and then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return "It has no such revision. Check backbone.revision."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            "No file, folder or public model has that name. Check backbone.weights. For a private "
            f"model, {log_in}."
        )
    # Where the cache cannot stand in, the hub's client wraps the error that it met.
    cause = error if hasattr(error, "response") else error.__cause__ or error
    if getattr(getattr(cause, "response", None), "status_code", None) == 429:
        return f"The hub is limiting your requests. Wait five minutes, or {log_in}."
    reason = str(cause).strip().partition("\n")[0].rstrip(".")
    return (
        f"It is not in the hub's cache, and the request failed: {reason}. Try again, or put the "
        "model's files in a folder and set backbone.weights to that."
    )

"""Models on the Hugging Face Hub: telling an id from a path, and finding the model in the cache or on the Hub."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from ckptlab.errors import CkptlabError, PathNotFoundError, StoreError
from ckptlab.storage.remote.faults import scrubbed

HUB_ID = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?:@(\w[\w.-]*(?:/\w[\w.-]*)*))?", re.ASCII)
FILE_SUFFIXES = (".json", ".safetensors", ".bin", ".pt", ".pth")


class HubModel(NamedTuple):
    repo: str
    revision: str | None

    @classmethod
    def named(cls, given: object) -> HubModel | None:
        """Return the model that `org/name` or `org/name@revision` means, unless it is likelier to be a local path.

        A path whose first folder exists is never an id, so that a slip in its last part cannot fetch another model.
        """
        match = HUB_ID.fullmatch(given) if isinstance(given, str) else None
        if not match or match[0].endswith(FILE_SUFFIXES) or os.path.lexists(match[0].partition("/")[0]):
            return None
        return cls(match[1], match[2])

    def __str__(self) -> str:
        return self.repo + f"@{self.revision}" * bool(self.revision)

    def cached(self) -> str | None:
        """Return its folder in the local cache. That holds only the files which some program has asked for."""
        try:
            config = self._client().try_to_load_from_cache(self.repo, "config.json", revision=self.revision)
        except ValueError as error:
            raise PathNotFoundError(f"{self} is neither a path nor a Hub id. Check its spelling.", self) from error
        return os.path.dirname(config) if isinstance(config, str) else None

    def url(self, options: Mapping[str, Any]) -> str:
        """Return its fsspec URL, once the Hub has shown that the model is there and open to this user."""
        client = self._client()
        config = client.hf_hub_url(self.repo, "config.json", revision=self.revision, endpoint=options.get("endpoint"))
        try:
            client.get_hf_file_metadata(config, token=options.get("token"))
        except client.errors.EntryNotFoundError:
            pass  # not every model has a config.json
        except client.errors.GatedRepoError:
            advice = "Accept its terms on its page and run `hf auth login`, or give a folder that holds it."
            raise CkptlabError(f"{self} is a gated model on the Hugging Face Hub. {advice}", self) from None
        except (client.errors.RepositoryNotFoundError, client.errors.RevisionNotFoundError):
            cause = f"{self} is not a folder in {os.getcwd()}, nor a model that the Hugging Face Hub shows to you"
            advice = "Check its spelling. For a private model, run `hf auth login`."
            raise PathNotFoundError(f"{cause}. {advice}", self) from None
        except Exception as error:  # the client's HTTP library differs between its versions
            raise StoreError(
                f"{self} is not a folder in {os.getcwd()}, nor whole in the Hugging Face cache, and the Hub did not "
                f"give it ({type(error).__name__}: {scrubbed(str(error), options)[:120]}). Check its spelling, or "
                f"run `hf download {self.repo}` where there is a network.",
                self,
            ) from None
        return f"hf://{self.repo}" + (f"@{quote(self.revision, safe='')}" if self.revision else "")

    def _client(self) -> Any:
        try:
            import huggingface_hub.errors
        except ImportError:
            advice = "Check its spelling. If it is a Hub id, run `pip install 'ckptlab[hub]'`."
            raise PathNotFoundError(f"{self} does not exist. {advice}", self) from None
        return huggingface_hub

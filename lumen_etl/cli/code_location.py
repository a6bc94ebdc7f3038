"""Reloads Dagster's code location, and notices when someone else has, through the GraphQL API of Dagster's UI."""

import threading
import time
from typing import Any

import httpx

from lumen_etl.orchestration.names import LOCATION

_POLL_SECS = 1
_VERSIONS = """{ workspaceOrError { ... on Workspace {
    locationEntries { name versionKey locationOrLoadError { __typename } }
} } }"""
_RELOAD = "mutation ($name: String!) { reloadRepositoryLocation(repositoryLocationName: $name) { __typename } }"


class CodeLocation:
    """Lumen ETL's code location in the Dagster UI at `url`. No method waits for a reload."""

    def __init__(self, url: str) -> None:
        self._client = httpx.Client(base_url=url, trust_env=False, timeout=300)
        self.was_reloaded = threading.Event()
        """After `watch`, this is set whenever the location has loaded its code again. The caller clears it."""
        self._is_reload_wanted = threading.Event()
        threading.Thread(target=self._reload_when_wanted, daemon=True).start()

    def watch(self) -> None:
        threading.Thread(target=self._poll, args=[self._version()], daemon=True).start()

    def reload_soon(self) -> None:
        """Has the location load its code again. Calls that come during a reload lead to just one more."""
        self._is_reload_wanted.set()

    def _poll(self, known_version: str | None) -> None:
        while True:
            time.sleep(_POLL_SECS)
            if (version := self._version()) and version != known_version:
                known_version = version
                self.was_reloaded.set()

    def _version(self) -> str | None:
        """Returns text that changes with each load of the code, or None if the UI is down or the load has failed."""
        entries = self._request(_VERSIONS).get("workspaceOrError", {}).get("locationEntries", ())
        for entry in entries:
            is_loaded = (entry["locationOrLoadError"] or {}).get("__typename") == "RepositoryLocation"
            if entry["name"] == LOCATION and is_loaded:
                return str(entry["versionKey"])
        return None

    def _reload_when_wanted(self) -> None:
        while self._is_reload_wanted.wait():
            self._is_reload_wanted.clear()
            while not self._request(_RELOAD, name=LOCATION):  # The UI may still be starting.
                time.sleep(_POLL_SECS)

    def _request(self, query: str, **variables: str) -> dict[str, Any]:
        """Returns the reply's data, which is empty if the request failed."""
        try:
            reply = self._client.post("/graphql", json={"query": query, "variables": variables})
            return reply.raise_for_status().json()["data"] or {}
        except httpx.HTTPError:
            return {}

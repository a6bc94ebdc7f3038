"""The client's methods for the REST routes. Lists are iterators that fetch their own pages. Nothing here is retried."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, cast
from urllib.parse import quote

from lumen_etl.client.errors import UsageError
from lumen_etl.client.pages import PARSERS, restore_types
from lumen_etl.client.transport import Repeated, Transport, decoded
from lumen_etl.formats.feed import Row, Types

_PAGE_ROWS = 1000
_ACTIVITY_TABLES = {"transfer": "transfers", "swap": "swaps", "trade": "trades", "fee": "transactions"}
_ACTIVITY_TABLES |= {"call": "calls", "signed_call": "calls"}
Contracts = str | list[str] | None


def _path(*parts: object) -> str:
    """Joins parts into a URL path, escaping each so that it stays one segment."""
    return "".join("/" + quote(str(part), safe="").replace(".", "%2E") for part in parts)


class Rest:
    """The REST half of `Client`, which supplies the transport."""

    _transport: Transport

    def request(self, method: str, path: str, body: object = None, **parameters: Any) -> Any:
        """Calls any route, such as a plugin's, and returns its plain JSON."""
        return decoded(self._transport.send(method, path, parameters, body)[0], cast(type[Any], Any))

    def _get(self, *parts: object, **parameters: Any) -> Row:
        return cast(Row, self.request("GET", _path(*parts), **parameters))

    def _post(self, *parts: object, body: object = None, **parameters: Any) -> Row:
        return cast(Row, self.request("POST", _path(*parts), body, **parameters))

    @cached_property
    def _openapi(self) -> Row:
        return cast(Row, self.request("GET", "/openapi.json"))

    def _list(self, template: str, *values: str, filters: Row, rows: str = "data", table: str = "") -> Iterator[Row]:
        """Returns an iterator over a list route, given as its OpenAPI path and the value to put in it.

        `rows` is the reply's field that holds the list, and `table` decides the rows' types. Filters are checked here
        against the OpenAPI document, because no request is sent until the first row is wanted.
        """
        if template not in self._openapi["paths"]:
            del self._openapi
        if template not in self._openapi["paths"]:
            raise UsageError(f"the server has no route {template}")
        known = {one["name"] for one in self._openapi["paths"][template]["get"]["parameters"] if one["in"] == "query"}
        filters = {name: Repeated(v) if isinstance(v, list | tuple | set) else v for name, v in filters.items()}
        if empty := [name for name, value in filters.items() if value == []]:
            raise UsageError(f"{empty[0]} is an empty list, which no row matches")
        if unknown := [name for name in filters if name not in known]:
            raise UsageError(f"{template} has no filter {unknown[0]}")
        path = template.format(**dict.fromkeys(("contract_id", "address"), _path(*values)[1:]))
        return self._paged(path, {"limit": _PAGE_ROWS, "after": "", **filters}, rows, self._types(table))

    def _types(self, table: str) -> Types:
        """Returns the kinds of a table's columns that need parsing, from the server's OpenAPI document."""
        if not table:
            return {}
        schemas = (one for one in self._openapi["components"]["schemas"].values() if one.get("x-table") == table)
        kinds = {name: column.get("x-kind") for one in schemas for name, column in one["properties"].items()}
        kinds |= {"created_at": "timestamp"} if table == "events" else {}
        return {table: {"ledger_closed_at": "timestamp"} | {n: kind for n, kind in kinds.items() if kind in PARSERS}}

    def _paged(self, path: str, parameters: Row, rows: str, types: Types) -> Iterator[Row]:
        """Yields the rows of each page in turn, following `next_cursor` until it is null."""
        while parameters["after"] is not None:
            page = decoded(self._transport.send("GET", path, parameters)[0], dict[str, Any])
            restore_types(page[rows], types)
            yield from page[rows]
            parameters["after"] = page["next_cursor"]

    def health(self) -> Row:
        return self._get("health")

    def tables(self) -> list[Row]:
        return list(self._get("v1", "tables")["tables"])

    def contracts(self) -> Iterator[Row]:
        """Returns the contracts, the busiest first. They come in one answer, since counts change between pages."""
        return iter(cast(list[Row], self.request("GET", "/contracts")))

    def rows(self, table: str, contract_id: Contracts = None, **filters: Any) -> Iterator[Row]:
        """Lists the rows of any table, filtered by any column. A list matches any of its values."""
        if not isinstance(contract_id, str):
            return self._list(f"/tables/{table}", filters=filters | {"contract_id": contract_id}, table=table)
        return self._list(f"/contracts/{{contract_id}}/{table}", contract_id, filters=filters, table=table)

    def events(self, contract_id: str | list[str], **filters: Any) -> Iterator[Row]:
        return self.rows("events", contract_id, **filters)

    def _list_for(
        self, route: str, table: str, contract_id: Contracts, account: str | None, filters: Row
    ) -> Iterator[Row]:
        """Lists a kind of row through the account's route, the contract's or the general one, whichever fits."""
        if account is not None or not isinstance(contract_id, str):
            filters = filters | {"contract_id": contract_id}
        if account is not None:
            return self._list(f"/accounts/{{address}}/{route}", account, filters=filters, table=table)
        if isinstance(contract_id, str):
            return self._list(f"/contracts/{{contract_id}}/{route}", contract_id, filters=filters, table=table)
        return self._list(f"/{route}", filters=filters, table=table)

    def transfers(self, contract_id: Contracts = None, *, account: str | None = None, **filters: Any) -> Iterator[Row]:
        return self._list_for("transfers", "transfers", contract_id, account, filters)

    def swaps(self, contract_id: Contracts = None, *, account: str | None = None, **filters: Any) -> Iterator[Row]:
        return self._list_for("swaps", "swaps", contract_id, account, filters)

    def liquidity(self, contract_id: str, **filters: Any) -> Iterator[Row]:
        return self._list_for("liquidity", "liquidity_events", contract_id, None, filters)

    def nfts(self, contract_id: str, **filters: Any) -> Iterator[Row]:
        return self._list_for("nfts", "nft_events", contract_id, None, filters)

    def balances(self, contract_id: str | None = None, *, account: str | None = None, **filters: Any) -> Iterator[Row]:
        rows = self._list_for("balances", "", contract_id, account, filters)
        return (row | {"amount": row["amount"] and int(row["amount"])} for row in rows)

    def calls(self, contract_id: Contracts = None, **filters: Any) -> Iterator[Row]:
        return self.rows("calls", contract_id, **filters)

    def trades(self, contract_id: Contracts = None, **filters: Any) -> Iterator[Row]:
        """Lists trades on the order book and in classic pools. `contract_id` is a token on either side."""
        return self.rows("trades", contract_id, **filters)

    def activity(self, account: str, *, type: str | list[str] | None = None, **filters: Any) -> Iterator[Row]:
        """Lists an address's transfers, swaps, trades, calls and fees, newest first. `details` is a table's row."""
        filters |= {"type": ",".join(type) if isinstance(type, list) else type}
        return map(self._typed_activity, self._list("/accounts/{address}/activity", account, filters=filters))

    def _typed_activity(self, row: Row) -> Row:
        restore_types([row["details"]], self._types(_ACTIVITY_TABLES[row["type"]]))
        return row | {"ledger_closed_at": row["details"]["ledger_closed_at"]}

    def lifetimes(self, contract_id: str, **filters: Any) -> Iterator[Row]:
        """Lists a contract's storage entries, instance and code, those that expire soonest first."""
        return self._list("/contracts/{contract_id}/lifetimes", contract_id, filters=filters)

    def data(self, contract_id: str, **filters: Any) -> Iterator[Row]:
        return self._list("/contracts/{contract_id}/data", contract_id, filters=filters, rows="keys")

    def history(self, contract_id: str) -> Iterator[Row]:
        return self._list("/contracts/{contract_id}/interface/history", contract_id, filters={}, rows="versions")

    def event(self, event_id: str) -> Row:
        restore_types([row := self._get("events", event_id)], self._types("events"))
        return row

    def transaction(self, tx_hash: str, *, successful_only: bool = False) -> Row:
        """Returns a transaction's events. `data` has the first 1,000 of them, in chain order."""
        found = self._get("transactions", tx_hash, "events", limit=_PAGE_ROWS, successful_only=successful_only)
        restore_types(found["data"], self._types("events"))
        return found

    def transaction_details(self, tx_hash: str) -> Row:
        """Returns a transaction, failed or not. `calls` is the tree of its contract calls."""
        restore_types([found := self._get("transactions", tx_hash)], self._types("transactions"))
        calls = list(found["calls"])
        for call in calls:
            calls += call["calls"]
        restore_types(calls, self._types("calls"))
        return found

    def stats(self, contract_id: str, **parameters: Any) -> Row:
        return self._get("contracts", contract_id, "stats", **parameters)

    def token(self, contract_id: str) -> Row:
        return self._get("tokens", contract_id)

    def state(self, contract_id: str, *, ledger: int | None = None, limit: int = 1) -> Row:
        return self._get("contracts", contract_id, "state", ledger=ledger, limit=limit)

    def entry(self, contract_id: str, key_hash: str, *, ledger: int | None = None, limit: int = 1) -> Row:
        return self._get("contracts", contract_id, "data", key_hash, ledger=ledger, limit=limit)

    def interface(self, contract_id: str, *, version: int | None = None) -> Row:
        return self._get("contracts", contract_id, "interface", version=version)

    def diff(self, contract_id: str, old: int | None = None, new: int | None = None) -> Row:
        return self._get("contracts", contract_id, "interface", "diff", **{"from": old, "to": new})

    def functions(self, contract_id: str) -> list[Row]:
        return list(self._get("contracts", contract_id, "functions")["functions"])

    def refresh(self, contract_id: str) -> Row:
        return self._post("contracts", contract_id, "refresh")

    def call(self, contract_id: str, function: str, args: Any = None, *, source_account: str | None = None) -> Row:
        body = {"function": function, "args": args, "source_account": source_account}
        return self._post("contracts", contract_id, "call", body=body)

    def simulate(self, contract_id: str, function: str, args: Any = None, *, source_account: str | None = None) -> Row:
        body = {"function": function, "args": args, "source_account": source_account}
        return self._post("contracts", contract_id, "simulate", body=body)

    def create_webhook(self, url: str, **terms: Any) -> Row:
        return self._post("webhooks", body={"url": url, **terms})

    def webhooks(self) -> list[Row]:
        return list(self.request("GET", "/webhooks"))

    def update_webhook(self, webhook_id: str, **changes: Any) -> Row:
        return cast(Row, self.request("PATCH", _path("webhooks", webhook_id), changes))

    def delete_webhook(self, webhook_id: str) -> None:
        self.request("DELETE", _path("webhooks", webhook_id))

    def deliveries(self, webhook_id: str, *, status: str | None = None) -> Iterator[Row]:
        offset, has_more = 0, True
        while has_more:
            page = self._get("webhooks", webhook_id, "deliveries", status=status, limit=500, offset=offset)
            yield from page["deliveries"]
            offset, has_more = offset + page["limit"], page["has_more"]

    def rotate_secret(self, webhook_id: str, *, grace_seconds: int | None = None) -> Row:
        return self._post("webhooks", webhook_id, "rotate-secret", body={"grace_seconds": grace_seconds})

    def redrive(self, webhook_id: str) -> int:
        return int(self._post("webhooks", webhook_id, "redrive")["redriven"])

    def replay_webhook(self, webhook_id: str, from_ledger: int, to_ledger: int) -> None:
        self._post("webhooks", webhook_id, "replay", body={"from_ledger": from_ledger, "to_ledger": to_ledger})

    def test_webhook(self, webhook_id: str) -> Row:
        return self._post("webhooks", webhook_id, "test")

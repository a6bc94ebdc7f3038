"""Serves the tables `swaps`, `liquidity_events` and `pool_reserves`."""

from lumen_etl.plugin.api import (
    ApiExtension,
    ContractId,
    FilterRules,
    NotFoundError,
    Paging,
    Parameters,
    Reply,
    Row,
    TableReader,
    TableRoute,
    TableTool,
    TextFormat,
    plain,
    route,
    tool,
)
from lumen_plugins.serving import prices, shapes


def pool_reserves(reader: TableReader, pool: str) -> Row | None:
    """Returns a pool's newest reserves with their tokens, or None if the indexed ledgers do not tell them."""
    rows = plain(reader.page("pool_reserves", Paging(limit=1), contract=pool).rows)
    if not rows or "amount_a" not in rows[0]:  # An older plugin's table can have the name.
        return None
    row = rows[0]
    amounts = [row["amount_a"], row["amount_b"], *(row["extra_amounts"] or [])]
    tokens = [row["token_a"], row["token_b"], *(row["extra_tokens"] or [])]
    if not any(tokens):  # Ledgers that were read with `getEvents` lack them, but a factory may have named them.
        announced = plain(reader.find("pools", ["tokens"], pool=pool))
        tokens = (announced and announced[0]["tokens"]) or []
    if len(tokens) != len(amounts):
        tokens = [None] * len(amounts)
    reserves = [{"token": token, "amount": amount} for token, amount in zip(tokens, amounts, strict=True)]
    fields = "contract_id", "protocol", "verified", "ledger", "ledger_closed_at"
    return {name: row[name] for name in fields} | {"reserves": reserves}


def _reserves_reply(reader: TableReader, parameters: Parameters, contract_id: str) -> Reply:
    """A pool's reserves after its newest swap, deposit or withdrawal."""
    if (found := pool_reserves(reader, contract_id)) is None:
        raise NotFoundError("the indexed ledgers do not tell the reserves of a pool at this address")
    since_then = reader.page("pool_reserves", Paging(limit=1, from_ledger=found["ledger"]), contract=contract_id)
    return Reply(found, since_then.coverage)


class _PoolArguments(Parameters):
    contract_id: ContractId


@tool(_PoolArguments)
def get_pool_reserves(reader: TableReader, arguments: _PoolArguments) -> Row:
    """A pool's reserves after its newest swap, deposit or withdrawal."""
    reply = _reserves_reply(reader, arguments, arguments.contract_id)
    return {**reply.body, "complete": reply.coverage.is_complete}


EXTENSIONS: list[ApiExtension] = [
    TableRoute("/contracts/<contract_id>/swaps", "swaps", "A page of a pool's swaps."),
    TableRoute("/swaps", "swaps", "A page of every pool's swaps."),
    TableRoute("/accounts/<address>/swaps", "swaps", "A page of the swaps that an address made.", ["sender"]),
    TableRoute(
        "/contracts/<contract_id>/liquidity", "liquidity_events", "A page of a pool's deposits and withdrawals."
    ),
    route("/contracts/<contract_id>/reserves", response=shapes.Reserves, tag="Prices")(_reserves_reply),
    get_pool_reserves,
    *prices.EXTENSIONS,
    TableTool("swaps", "A pool's swaps, newest first."),
    TableTool("liquidity_events", "A pool's deposits and withdrawals, newest first."),
    FilterRules("liquidity_events", {"event_kind": TextFormat.one_of("add", "remove")}),
]

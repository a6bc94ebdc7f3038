"""Describes the responses for the OpenAPI document. Routes build plain dicts instead, which is faster."""

from datetime import datetime
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, RootModel, create_model

from lumen_api.http.feed_shapes import LedgerRange
from lumen_api.queries.tables import title_of
from lumen_api.webhooks.terms import Terms
from lumen_etl.plugin.api import Paged
from lumen_etl.store.interfaces.instance_rows import takes_instances
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import CALLS, TRANSACTIONS, TableSpec


class Text(RootModel[str]):
    pass


class AnyObject(RootModel[dict[str, Any]]):
    pass


@cache
def page_of(row: type[BaseModel]) -> type[BaseModel]:
    """Returns the model of a page whose `data` is a list of `row`."""
    return create_model(f"{row.__name__}Page", __base__=Paged, data=list[row])  # type: ignore[valid-type]


@cache
def array_or_page_of(row: type[BaseModel]) -> type[BaseModel]:
    """Returns the model of a reply that is either a plain array of `row` or a page of them."""
    either: Any = list[row] | page_of(row)  # type: ignore[valid-type]
    return create_model(f"{row.__name__}List", __base__=RootModel[either])


class Placed(BaseModel):
    """A row of a table. `/v1/tables` lists its other columns."""

    contract_id: str
    ledger: int
    ledger_closed_at: datetime
    tx_hash: str | None


def _field_for(column: Column) -> Any:
    """Returns the Pydantic field for a column. Its `x-kind` tells a client which strings are amounts."""
    return Field(
        alias=column.name, description=column.description or None, json_schema_extra={"x-kind": column.kind.value}
    )


@cache
def row_of(spec: TableSpec) -> type[BaseModel]:
    """Returns the model of one row of the table."""
    columns: dict[str, Any] = {
        f"column_{c.name}": (c.traits.python_type | None, _field_for(c)) for c in spec.declared_columns
    }
    fields = {spec.id_column: str, **columns}
    if spec == CALLS:
        fields["enriched"] = EnrichedCall | None
    if takes_instances(spec):  # A row that was fetched over RPC can be from a ledger whose time is unknown.
        fields["ledger_closed_at"] = datetime | None
    tagged = {"json_schema_extra": {"x-table": spec.name}}
    return create_model(
        f"{title_of(spec)}Row", __base__=Placed, __doc__=spec.description, __cls_kwargs__=tagged, **fields
    )


class Error(BaseModel):
    code: str
    error: str


class Param(BaseModel):
    type: str
    value: Any


class Enriched(BaseModel):
    event: str
    params: dict[str, Param]


class EnrichedCall(BaseModel):
    """A call's parts, named by the interfaces in force. Each is null if it is not known."""

    args: dict[str, Param] | None
    result: Param | None
    error: str | None


class CallNode(row_of(CALLS)):  # type: ignore[misc]
    """A call, with the calls that it made."""

    model_config = ConfigDict(json_schema_extra={})

    calls: list["CallNode"]


class Transaction(row_of(TRANSACTIONS)):  # type: ignore[misc]
    """A transaction, with the tree of its contract calls."""

    model_config = ConfigDict(json_schema_extra={})

    calls: list[CallNode]
    inner_calls: Literal["complete", "partial", "unknown"] = Field(
        description="`partial` if only some contracts are indexed, and `unknown` if the source had no diagnostics."
    )
    calls_next_cursor: str | None = Field(description="If the tree was cut short, the `after` of `/tables/calls`.")


class Event(Placed):
    """An event, with the id and contents that Stellar RPC gives it."""

    event_id: str
    event_type: Literal["contract", "system", "diagnostic"]
    topics: list[str]
    value: str
    decoded_topics: list[Any]
    decoded_value: Any
    event_name: str | None
    enriched: Enriched | None
    in_successful_call: bool | None
    paging_token: str
    created_at: datetime


class TransactionEvents(BaseModel):
    tx_hash: str
    count: int
    data: list[Event]
    has_more: bool


class Contract(BaseModel):
    contract_id: str
    event_count: int
    first_seen_ledger: int
    last_seen_ledger: int


class Bucket(BaseModel):
    bucket: str
    count: int
    breakdown: dict[str, int] = {}


class Stats(BaseModel):
    data: list[Bucket]
    total: int
    has_more: bool
    next_to_ledger: int | None


class TableColumn(BaseModel):
    name: str
    type: ColumnKind
    description: str


class TableCoverage(BaseModel):
    contract_id: str | None = Field(description="Null is every contract.")
    ranges: list[LedgerRange]


class Table(BaseModel):
    name: str
    description: str
    kind: Literal["append", "latest", "rollup", "view"]
    version: str
    key: list[str]
    columns: list[TableColumn]
    coverage: list[TableCoverage]
    gaps: list[LedgerRange]
    skipped: list[LedgerRange]
    holes: list[LedgerRange]


class Tables(BaseModel):
    tables: list[Table]


class SigningKey(BaseModel):
    key_id: str
    public_key: str


class SigningKeys(BaseModel):
    keys: list[SigningKey]


class OfContract(BaseModel):
    contract_id: str


class Typed(BaseModel):
    name: str
    type: str


class Function(BaseModel):
    name: str
    inputs: list[Typed]
    outputs: list[str]
    is_view: bool


class Functions(OfContract):
    functions: list[Function]


class Interface(OfContract):
    has_events: bool
    interface: dict[Literal["functions", "events", "structs", "unions", "enums"], list[dict[str, Any]]]
    fetched_at: datetime
    version: int | None = None
    wasm_hash: str | None = None
    ledger: int | None = None
    observed_at: datetime | None = None


class Changes(BaseModel):
    added: list[str]
    removed: list[str]
    changed: list[dict[Literal["name", "from", "to"], str]]


class Diff(BaseModel):
    breaking: bool
    summary: list[str]
    functions: Changes
    events: Changes
    types: Changes


class Version(BaseModel):
    version: int
    wasm_hash: str
    previous_wasm_hash: str | None
    ledger: int
    breaking: bool | None
    observed_at: datetime
    diff: Diff | None


class History(OfContract, Paged):
    count: int
    versions: list[Version]


class Difference(OfContract):
    first: int = Field(alias="from")
    to: int
    diff: Diff


class CallResult(OfContract):
    function: str
    result: Any
    result_type: str
    simulated_at_ledger: int


class SimulatedEvent(BaseModel):
    contract_id: str | None
    type: Literal["contract", "system"]
    event: str | None
    topics: list[Any]
    data: Any
    enriched: Enriched | None


class SimulatedChange(OfContract):
    change_type: Literal["created", "updated", "removed"]
    durability: Literal["instance", "persistent", "temporary"]
    key: Any
    value: Any


class Simulation(CallResult):
    min_resource_fee: str
    events: list[SimulatedEvent]
    state_changes: list[SimulatedChange]
    tables: dict[str, list[dict[str, Any]]]
    failed_tables: list[str]


class ApiKey(BaseModel):
    key_hash_prefix: str
    name: str
    tier: str
    rate_limit_per_min: int
    scopes: list[str]
    expires_at: datetime | None
    created_at: datetime
    last_used_at: datetime | None
    revoked: bool
    revocation_scheduled_at: datetime | None


class IssuedKey(ApiKey):
    key: str


class ApiKeys(BaseModel):
    data: list[ApiKey]


class Webhook(Terms):
    id: str
    active: bool
    created_at: datetime
    auto_disabled_at: datetime | None
    auto_disabled_reason: str | None
    next_ledger: int | None = Field(description="The first ledger that it has not finished queueing.")
    not_indexed: list[str] = Field(description="Its contracts that the newest ledger was not indexed for.")
    waiting_for: LedgerRange | None = Field(description="The missing ledgers that it is waiting at.")
    hint: str | None = Field(description="How to get its table's rows, if new ledgers are read without them.")


class IssuedWebhook(Webhook):
    secret: str


class Webhooks(RootModel[list[Webhook]]):
    pass


class RotatedSecret(BaseModel):
    id: str
    secret: str
    previous_secret_valid_until: datetime
    message: str


class Delivery(BaseModel):
    id: int
    event: str
    status: Literal["delivered", "failed", "pending"]
    attempts: int
    last_error: str | None
    delivered_at: datetime | None
    created_at: datetime


class Deliveries(BaseModel):
    deliveries: list[Delivery]
    total_count: int
    limit: int
    offset: int
    has_more: bool
    summary: dict[str, int]


class Ping(BaseModel):
    status: int | None
    latency_ms: int
    success: bool
    error: str = ""


class Health(BaseModel):
    status: Literal["starting", "ok", "degraded"]
    follower: Literal["following", "retrying", "stalled", "stopped", "none", "unknown"]
    network: str | None
    network_passphrase: str | None
    simulated: bool
    version: str
    commit: str | None
    build_time: str | None
    gap_ledgers: int
    gaps: list[LedgerRange]
    hole_ledgers: int
    holes: list[LedgerRange]
    notices: list[str]
    mounts: dict[str, str] = {}
    last_processed_ledger: int | None = None
    chain_tip_ledger: int | None = None
    lag_ledgers: int | None = None
    seconds_since_cursor_update: int | None = None
    events_stored: int | None = None
    events_ingested_total: int | None = None
    errors_total: int | None = None

"""Records what surveys find. A *survey* reads ledgers to find the contracts that a selector matches, its *members*.

Coverage is recorded for a *group*, which is a selector's first so many members. When members are added, that coverage
passes to the larger group, except in the ledgers where a new member may have rows. Those ledgers become gaps.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from psycopg import sql

from lumen_etl.chain.ranges import LAST_LEDGER, Ranges, Span
from lumen_etl.chain.selectors import ANY_WASM, FACTORY
from lumen_etl.store.coverage.records import ALL_LEDGERS, to_multirange, to_ranges
from lumen_etl.store.postgres.database import Connection, scalar

ACTIVITY_STEP = 100
"""A contract's activity is recorded in blocks of this many ledgers, which keeps a busy contract's record short."""


class SelectorStatus(NamedTuple):
    """How far one selector has been expanded."""

    selector: str
    size: int
    """The number of its members."""
    surveyed: Ranges
    """The ledgers in which all of its members have been looked for."""
    searched: Ranges
    """The ledgers whose deployments and upgrades are known. They include the surveyed ones."""
    created_at: int | None
    """The ledger that created the factory, if the selector is one and that ledger was searched."""

    @property
    def unsearched(self) -> Ranges:
        """The ledgers, up to the newest one searched, that may have deployed a contract which is not a member yet."""
        if self.selector == ANY_WASM or not self.searched:
            return Ranges()
        return (
            Ranges([(self.created_at or ALL_LEDGERS.first, max(span.last for span in self.searched))]) - self.searched
        )


def read_selectors(connection: Connection) -> dict[str, SelectorStatus]:
    rows = connection.execute("select name, size, surveyed, searched, created_at from lumen.selectors order by 1")
    return {
        name: SelectorStatus(name, size, to_ranges(surveyed), to_ranges(searched), created_at)
        for name, size, surveyed, searched, created_at in rows
    }


def unsurveyed_ledgers(connection: Connection, selectors: Collection[str], span: Span) -> Ranges:
    """Returns the ledgers of the span that have not been surveyed for all of these selectors."""
    surveyed = {name: status.surveyed for name, status in read_selectors(connection).items()}
    return Ranges.union(Ranges([span]) - surveyed.get(selector, Ranges()) for selector in selectors)


def add_members(connection: Connection, selector: str, found: Mapping[str, int]) -> bool:
    """Adds the contracts that are not members yet, and returns whether there were any.

    `found` has the first ledger in which each can have rows. Call this under the publish lock, and before the survey
    that found them is recorded.
    """
    connection.execute("insert into lumen.selectors (name) values (%s) on conflict do nothing", [selector])
    # A survey for a factory records no activity, since its members are always found at their creation.
    added = connection.execute(
        """insert into lumen.members
           select name, size + row_number() over (order by since, contract_id), contract_id,
                  int4multirange(int4range(since, %(end)s))
                  - case when %(is_factory)s then '{}' else surveyed - coalesce(activity.ledgers, '{}') end
           from lumen.selectors, unnest(%(contracts)s::text[], %(firsts)s::int4[]) as found (contract_id, since)
           left join lumen.activity using (contract_id)
           where name = %(selector)s and not exists (select from lumen.members as member
                                                     where selector = name and member.contract_id = found.contract_id)
           returning unread""",
        {
            "selector": selector,
            "contracts": list(found),
            "firsts": list(found.values()),
            "end": LAST_LEDGER + 1,
            "is_factory": selector.startswith(FACTORY),
        },
    ).fetchall()
    if added:
        query = "update lumen.selectors set size = size + %s where name = %s returning size"
        size = scalar(connection, query, [len(added), selector])
        unread = Ranges.union(to_ranges(ledgers) for (ledgers,) in added)
        _pass_on_coverage(connection, f"{selector}#{size - len(added)}", f"{selector}#{size}", unread)
    return bool(added)


def _pass_on_coverage(connection: Connection, old_key: str, new_key: str, unread: Ranges) -> None:
    """Moves a group's coverage to a larger group, except in the `unread` ledgers. So too for what retention dropped."""
    names = {"old": old_key, "new": new_key, "unread": to_multirange(*unread)}
    for table, others in (("coverage", "version, source,"), ("pruned", "")):
        for statement in (
            """insert into {table} select table_name, %(new)s, {others} ledgers - %(unread)s from {table}
               where contract_id = %(old)s and not ledgers <@ %(unread)s""",
            "delete from {table} where contract_id = %(old)s and not ledgers && %(unread)s",
            "update {table} set ledgers = ledgers * %(unread)s where contract_id = %(old)s",
        ):
            parts = {"table": sql.Identifier("lumen", table), "others": sql.SQL(others)}
            connection.execute(sql.SQL(statement).format(**parts), names)


def record_survey(
    connection: Connection, selector: str, *, surveyed: Ranges, searched: Ranges, created_at: int | None
) -> None:
    """Adds to the fields of the selector's `SelectorStatus`."""
    connection.execute(
        """update lumen.selectors set surveyed = surveyed + %s, searched = searched + %s,
           created_at = coalesce(created_at, %s) where name = %s""",
        [to_multirange(*surveyed), to_multirange(*searched), created_at, selector],
    )


def record_activity(connection: Connection, blocks: Collection[tuple[str, int]]) -> None:
    """Records that each contract has rows in the block of ACTIVITY_STEP ledgers with the number beside it."""
    connection.execute(
        """insert into lumen.activity as stored
           select contract_id, range_agg(int4range(block * %(step)s, (block + 1) * %(step)s))
           from unnest(%(contracts)s::text[], %(blocks)s::int4[]) as seen (contract_id, block) group by 1
           on conflict (contract_id) do update set ledgers = stored.ledgers + excluded.ledgers
           where not stored.ledgers @> excluded.ledgers""",
        {"step": ACTIVITY_STEP, "contracts": [one for one, _ in blocks], "blocks": [block for _, block in blocks]},
    )


def share_references(connection: Connection, pairs: Iterable[tuple[str, str]]) -> set[tuple[str, str]]:
    """Stores pairs of a subject and its executable, of which one is a reference (CAP-85), and returns all such pairs.

    A contract can take up a reference in one ledger, and that reference can point to a WASM hash in another.
    """
    query = "insert into lumen.code_references values (%s, %s) on conflict do nothing"
    connection.cursor().executemany(query, list(pairs))
    return set(connection.execute("select subject, executable from lumen.code_references"))


def observed_with(connection: Connection, wasm_hashes: Collection[str]) -> set[tuple[str, str]]:
    """Returns the subjects and executables that the database has observed, where these lead to one of the hashes."""
    query = """with direct as (select subject, executable from lumen.sightings where executable = any(%s))
               table direct union
               select subject, executable from lumen.sightings where executable in (select subject from direct)"""
    return set(connection.execute(query, [list(wasm_hashes)]))

"""Defines the formats of text columns that several of the built-in tables have."""

from lumen_etl.plugin.api import TextFormat

ASSET = TextFormat("native|[A-Za-z0-9]{1,12}:G[A-Z2-7]{55}", "`native` or CODE:ISSUER")
CHANGE_TYPE = TextFormat.one_of("created", "updated", "restored", "removed", "evicted")
HASH = TextFormat("[0-9a-f]{64}", "64 hex digits in lower case")
DURABILITY = TextFormat.one_of("persistent", "temporary")

"""Serves the table `nft_events`."""

from lumen_etl.plugin.api import ApiExtension, FilterRules, TableRoute, TableTool, TextFormat

EXTENSIONS: list[ApiExtension] = [
    TableRoute("/contracts/<contract_id>/nfts", "nft_events", "A page of a collection's mints, transfers and burns."),
    TableTool("nft_events", "An NFT collection's mints, transfers and burns, newest first."),
    FilterRules("nft_events", {"event_kind": TextFormat.one_of("mint", "transfer", "burn")}),
]

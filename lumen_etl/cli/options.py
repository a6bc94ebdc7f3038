"""Declares the options that several commands share. Each overrides the setting that its help names in brackets."""

from typing import Annotated

import typer

Network = Annotated[str | None, typer.Option(help="mainnet, testnet, futurenet or a passphrase. [NETWORK]")]
Lake = Annotated[str | None, typer.Option(help="A SEP-54 data lake: a path, s3://, gs:// or https://. [LAKE_URL]")]
Archive = Annotated[
    str | None, typer.Option(help="A history archive: a path, s3://, gs:// or https://. [HISTORY_ARCHIVE_URL]")
]
Extract = Annotated[
    str | None, typer.Option(help="An extract to read first: a path, s3://, gs:// or https://. [EXTRACT_URL]")
]
Rpc = Annotated[list[str] | None, typer.Option(help="A Stellar RPC URL; repeat it for failover. [RPC_URL]")]
Contracts = Annotated[
    list[str] | None, typer.Option(help="Index only this contract; repeat it for more. [CONTRACT_IDS]")
]
Factories = Annotated[
    list[str] | None, typer.Option(help="Index this contract and those that it deploys; repeatable. [FACTORY_IDS]")
]
Wasms = Annotated[
    list[str] | None,
    typer.Option(help="Index the contracts that run this WASM hash, or `any`; repeatable. [WASM_HASHES]"),
]
Tables = Annotated[
    list[str] | None, typer.Option(help="Store only this table, without its inputs; repeat it for more. [TABLES]")
]

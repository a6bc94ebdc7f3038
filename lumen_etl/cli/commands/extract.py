"""Implements `extract`, which writes the raw inputs of a range of ledgers as Parquet files, with no database."""

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.cli.progress import showing_progress
from lumen_etl.config.environment import expose_to_plugins
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError
from lumen_etl.pipeline.export.extract_tables import TableWriter, plugin_tables
from lumen_etl.pipeline.export.extracts import ExtractWriter, sources_to_extract
from lumen_etl.pipeline.plugins.catalog import load_catalog
from lumen_etl.pipeline.transform.runner import Constants
from lumen_etl.sources.choice import Sources
from lumen_etl.sources.dates import parse_bound, resolve_span


def run_extract(settings: Settings, start: str | None, end: str | None, tables: list[str]) -> None:
    """Adds the ledgers from `start` to `end` to the extract, and keeps these plugin tables in it from now on."""
    if not (url := settings.extract_out_url):
        raise ConfigError("say where the extract goes, with --out or EXTRACT_OUT_URL")
    tables = plugin_tables(load_catalog(settings.plugins_dir), tables) if tables else []
    sources = sources_to_extract(settings, url)
    writer = ExtractWriter(url, sources, settings.max_protocol)
    span = _choose_span(sources, writer.ledgers, start, end)
    writer.keep_tables(tables)
    with showing_progress(writer, (Ranges([span]) - writer.ledgers).size):
        written = writer.extend(span)
    print(f"The extract holds ledgers {writer.ledgers}; {written:,} were written.")
    if writer.manifest.tables:
        expose_to_plugins(network=sources.network.passphrase)
        table_writer = TableWriter(writer, load_catalog(settings.plugins_dir), Constants(sources.network, settings))
        for name, ledgers in table_writer.update(span).items():
            print(f"{name}: holds ledgers {ledgers}")


def _choose_span(sources: Sources, extracted: Ranges, start: str | None, end: str | None) -> Span:
    """Returns the ledgers to extract. By default they are from the extract's first to the sources' newest."""
    if start is None:
        if not extracted:
            raise ConfigError("the extract is empty, so say where it starts, with --from")
        start = str(next(iter(extracted)).first)
    if end is None:
        if (extent := sources.extent()) is None:
            raise ConfigError("this source cannot be listed, so say where the extract ends, with --to")
        end = str(extent.last)
    return resolve_span(sources, parse_bound(start, is_end=False), parse_bound(end, is_end=True))

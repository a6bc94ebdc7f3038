"""Implements `follow`, which runs the follower: the process that indexes each new ledger at the chain's tip."""

import signal
import threading

from lumen_etl.cli.dev.watchdog import start_watchdog
from lumen_etl.cli.pipelines import find_sources, open_with_plugins
from lumen_etl.config.settings import Settings
from lumen_etl.orchestration.command_instance import open_command_instance
from lumen_etl.orchestration.mirror import mirror
from lumen_etl.pipeline.follow.follower import Follower
from lumen_etl.pipeline.follow.housekeeping import Housekeeper
from lumen_etl.pipeline.plugins.handover import current_handover
from lumen_etl.pipeline.plugins.installation import load_installation


def run_follower(settings: Settings) -> None:
    # SIGTERM interrupts at once. That is safe anywhere, and quicker than finishing a step of thousands of ledgers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if (handover := current_handover()) and handover.is_for_dev:
        start_watchdog(handover, "follow")
    try:
        installation = load_installation(settings.plugins_dir)
        with open_with_plugins(settings, find_sources(settings, live=True), installation) as pipeline:
            dagster = open_command_instance(pipeline.settings)
            housekeeper = Housekeeper(
                pipeline, installation, lambda: mirror(dagster.instance, dagster.read_names(), pipeline)
            )
            housekeeper.start()
            with pipeline.fetching_interfaces():
                Follower(pipeline, threading.Event(), housekeeper.advanced_to).run()
    except KeyboardInterrupt:
        return

"""Each breaks one guarantee in a way that only a fault exposes, to show that the simulation would notice."""

from lumen_api.webhooks import deliveries
from lumen_etl.client.consumer import Consumer
from lumen_etl.store.coverage.records import record_coverage
from lumen_etl.store.write import writer


def _coverage_before_rows():
    publish = writer.SegmentWriter.publish

    def broken(self, scope, source, **options):
        with self._database.connect() as connection:
            for name, spec in self._specs.items():
                record_coverage(connection, name, scope, spec.code_version, "sabotage")
        return publish(self, scope, source, **options)

    writer.SegmentWriter.publish = broken


def _checkpoint_before_rows():
    committing = Consumer._committing

    def broken(self, cursor):
        with committing(self, cursor):
            pass
        return committing(self, cursor)

    Consumer._committing = broken


def _delivered_before_sent():
    claim = deliveries.claim

    def broken(connection, *arguments):
        claimed = claim(connection, *arguments)
        done = "update lumen.deliveries set status = 'delivered' where id = any(%s)"
        connection.execute(done, [[delivery.id for delivery in claimed]])
        return claimed

    deliveries.claim = broken


SABOTAGES = {
    "coverage": _coverage_before_rows,
    "checkpoint": _checkpoint_before_rows,
    "delivery": _delivered_before_sent,
}

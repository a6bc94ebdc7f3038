# Dagster keeps its runs in the same database as the data, found by Lumen ETL's own settings.
storage:
  custom:
    module: lumen_etl.orchestration.storage
    class: LumenStorage

# A run uses every core, so more than two at once only costs memory.
concurrency:
  runs:
    max_concurrent_runs: 2

# Runs log through Dagster's event log. Capturing their output as well would break the progress bar.
compute_logs:
  module: lumen_etl.orchestration.internals
  class: NoOpComputeLogManager

run_monitoring:
  enabled: true

telemetry:
  enabled: false

nux:
  enabled: false

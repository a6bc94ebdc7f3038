"""Scripts that measure the figures in docs/benchmarks.md."""

from lumen_etl.runtime.startup import tune_process

tune_process()  # A benchmark that runs a pipeline in its own process gets the same options as a command does.

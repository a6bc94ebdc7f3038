"""The tests. Their folders mirror the packages."""

from lumen_etl.runtime.startup import tune_process

tune_process()  # This package is imported first, by pytest and by the processes that tests start.

"""The built-in plugins. They use only `lumen_etl.plugin`, like anyone else's."""

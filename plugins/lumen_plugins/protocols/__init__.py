"""One module for each AMM. Each is a plugin that extends the tables of `lumen_plugins.amms`."""

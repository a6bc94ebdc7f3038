"""Holds a plugin for each automated market maker. Each adds its rows to the tables of `lumen_plugins.amms`."""

"""Serves the explorer, whose pages are rendered on the server from the same queries as the API's replies."""

from apiflask import APIFlask

# Importing these modules adds their routes to the blueprint.
from lumen_api.explorer import addresses, assets, home, live, records, sign_in, table_pages  # noqa: F401
from lumen_api.explorer.blueprint import routes
from lumen_api.explorer.panels import Panels
from lumen_api.explorer.tabs import CORE_TABS
from lumen_api.extensions import Extensions

__all__ = ["install"]


def install(app: APIFlask, extensions: Extensions) -> None:
    """Adds the explorer to the application, with the tabs and sections that plugins declare."""
    app.register_blueprint(routes)
    app.extensions["lumen_panels"] = Panels(extensions, app.jinja_env, CORE_TABS)

"""What the built-in plugins add to the API: routes, MCP tools, GraphQL fields and explorer pages.

Each module serves the plugin of the same name, whose hook `extend_api` imports it. So only the API loads them.
"""

from importlib.resources import files


def read_template(name: str) -> str:
    return (files(__name__) / "templates" / name).read_text(encoding="utf-8")

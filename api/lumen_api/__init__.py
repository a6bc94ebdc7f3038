"""Serves the indexed data over HTTP and MCP, and sends webhooks. `app.py` puts the Flask application together."""

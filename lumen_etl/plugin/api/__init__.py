"""What a plugin needs to add routes, MCP tools, GraphQL fields and explorer pages. See docs/plugin-routes.md."""

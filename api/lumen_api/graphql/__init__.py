"""The GraphQL endpoint and its limits."""

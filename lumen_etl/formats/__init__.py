"""Defines the formats that the server and the client share: the feed's pages and cursors, manifests and signatures."""

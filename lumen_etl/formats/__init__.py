"""The formats that the server and the client share: feed cursors, dump manifests and signatures."""

"""What all routes share: parameters, replies, errors, page cursors and the OpenAPI document."""

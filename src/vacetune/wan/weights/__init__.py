"""Finding, reading and placing a model's weights."""

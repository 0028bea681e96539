"""Object masks from RGB: the marks that users draw, the tracker that follows them, and doubts about the result."""

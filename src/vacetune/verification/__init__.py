"""Says whether a render still matches its source, whatever its look. It needs no model."""

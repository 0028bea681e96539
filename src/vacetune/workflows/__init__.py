"""One module for each command. They wire the layers below together."""

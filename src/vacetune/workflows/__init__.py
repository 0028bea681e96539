"""What each command does, as plain typed functions that know nothing of Hydra or of what was typed."""

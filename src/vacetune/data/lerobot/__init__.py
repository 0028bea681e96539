"""Reads and writes the LeRobot dataset format, versions 2.0, 2.1 and 3.0, without importing lerobot itself."""

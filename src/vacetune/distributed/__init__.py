"""The processes of a job and their devices."""

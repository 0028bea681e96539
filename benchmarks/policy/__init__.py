"""A closed-loop trial of whether a policy gains from renders. Run it with `python -m benchmarks.policy`."""

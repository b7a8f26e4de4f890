"""The tasks that end a step: sampling, and advancing the table of spans."""

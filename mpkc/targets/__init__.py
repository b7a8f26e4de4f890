"""What a kernel is built for: a kind of GPU, and the plan that a tuning has chosen for it."""

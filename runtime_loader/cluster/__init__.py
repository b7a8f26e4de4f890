"""One process for each rank, under MPI. Process 0 schedules, and the others follow it."""

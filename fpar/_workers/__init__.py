"""Fork and join: run one job for each lane on threads, and wait for them all."""

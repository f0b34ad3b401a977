"""Times cdc beside its peers, on seeded workloads, and checks that they agree."""

"""A toy programme with known truths, for checking the policy and the queue."""

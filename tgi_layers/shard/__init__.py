"""What runs in a shard as it starts: the patches, the plan, and the choice of who loads."""

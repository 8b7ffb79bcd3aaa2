"""Stock DistributedDataParallel under a plan, and the hook for what its keywords cannot do."""

"""Stock FSDP2 under a plan, and what makes a loop written for DDP train alike on it."""

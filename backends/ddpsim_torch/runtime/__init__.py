"""What a training script runs: `api.py` is the way in, and each strategy has a `Runtime` in its own folder."""

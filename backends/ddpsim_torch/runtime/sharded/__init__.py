"""The sharded step (ZeRO-2). Only `runtime.py` is imported from outside."""

"""One running pipeline. `pipeline.py` is the way in."""

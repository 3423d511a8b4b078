"""What a checkpoint holds beyond Lightning's own keys. `registry.py` lists the components."""

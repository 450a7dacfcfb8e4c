"""Times ferrogemm beside its rivals, shape by shape. Run it as `python -m ferrogemm.bench`."""

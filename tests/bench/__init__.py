"""`./run bench`: Polyak beside its peers. docs/performance.md has the method."""

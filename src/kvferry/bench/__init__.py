"""`kvferry bench`, and the harness on which the benchmarks time other systems too."""

"""Other protocols in front of a store. They only translate."""

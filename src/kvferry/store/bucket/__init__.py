"""The last tier: a bucket of object storage, which any number of stores share."""

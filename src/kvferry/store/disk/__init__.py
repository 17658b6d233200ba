"""The disk tier: segment files, written behind memory. docs/disk.md has the format."""

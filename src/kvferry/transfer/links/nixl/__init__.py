"""The `nixl` link: RDMA through NVIDIA's NIXL. It only ever reads.

Nothing could prove that a remote write had stopped, so for a put the store reads from the client.
"""

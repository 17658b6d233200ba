"""What `kvferry doctor` finds out about this host and about a peer."""

"""Agents, leases and the protocol between them."""

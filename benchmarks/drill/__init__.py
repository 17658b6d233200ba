"""The fault drill: real processes work and check every byte while faults strike them."""

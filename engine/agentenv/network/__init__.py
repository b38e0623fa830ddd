"""The host side of guest networking: the egress proxy, and the broker for a team's services.

A guest has no other route to the network.
"""

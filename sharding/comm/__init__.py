"""Rendezvous, process groups, collective operations and failure detection."""

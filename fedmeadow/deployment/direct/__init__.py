"""Flower's direct gRPC transport, which upstream has deprecated. It appears only here."""

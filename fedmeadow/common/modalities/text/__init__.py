"""Texts, stored as their UTF-8 bytes, padded with zeros: uint8 of shape (N, longest).

The tokenizer is a part of the model, so a site can hold its examples before it has one.
"""

"""Flower's SuperLink, from the operator's side and from a site's."""

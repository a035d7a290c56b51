"""How the names of classes, sites and columns are spelled and matched."""

"""Which examples belong to one patient or the like, whether or not the source says so."""

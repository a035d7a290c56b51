"""One run on a Grid: gathering its clients, training, and keeping its folder true."""

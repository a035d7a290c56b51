"""The kinds of data: images, tables and texts.

`base.Modality` is the seam, and `registry` finds one by its name. Its roles are in `settings`,
`spec`, `sources` and `inputs`. No other package imports a folder of this one.
"""

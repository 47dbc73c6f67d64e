"""Data is what a checkpoint can hold without code: arrays, numbers, booleans and text, in any nesting of containers.

`measuring` says whether a value is data and whether it has changed, `encoding` turns it into tensors and builtins, and
`decoding` turns those back.
"""

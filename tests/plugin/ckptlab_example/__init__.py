"""An example of a package that extends ckptlab with a reader, a family and a transform."""

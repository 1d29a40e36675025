"""The processing of one run: validate the inputs, load the data, run the method and write the outputs.

The command line, the Python API and the study commands all call this package.
"""

"""The steps that build wheels, bundles and images.

A step is a function with keyword arguments that reads the files it is given and writes into the
folder `out`. `enginekiln.pipeline.graph` decides which steps run, and with which arguments.
"""

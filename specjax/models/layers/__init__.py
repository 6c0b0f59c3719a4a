"""Flax NNX modules, with the attribute names of Llama's checkpoints.

They are built empty: each weight is a shape with named axes, which drives loading and sharding.
"""

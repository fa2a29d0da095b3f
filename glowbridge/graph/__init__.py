"""The graph layer: the network, and the tools to read, build and edit it.

The network is an `onnx_ir` graph with static shapes. Every stage from the front end to the back
ends works through this package, and none imports another stage's insides.
"""

"""The network, and the means to read, build and edit it. Every stage works through this package."""

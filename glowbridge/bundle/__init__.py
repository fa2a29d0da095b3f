"""The bundle format: an object file, its weights, a manifest and generated C and C++ sources.

Back ends return a `Compiled`, `loader/` turns that into files, and `folder` writes and reads them
safely. The runtime, the verifier and the tools know a bundle only through this package.
"""

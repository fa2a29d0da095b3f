"""The bundle: the interface between back ends, the loader and everything that runs one."""

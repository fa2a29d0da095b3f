"""The intermediate representation that every stage of the built-in back end shares.

A `Program` is a list of `primitives`, which read and write strided `views` of flat buffers and
carry element-wise `expressions`. Scheduling turns it into a list of kernel `calls`.
"""

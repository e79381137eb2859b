"""The HDF5 object model that clients and ObjectServers share. It does no I/O.

It is named after IOD, the I/O Dispatcher, whose transactional object model it follows.
"""

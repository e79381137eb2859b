"""Converts values, datatypes and creation properties between h5py's form and the stored one."""
